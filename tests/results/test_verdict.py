from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

from openllm.results.scores import Evaluation, Score, Scorecard
from openllm.results.verdict import compare, judge
from openllm.settings import Settings
from tests.support import fixtures
from tests.support.commands import read


def score(losses):
    ones = [100] * len(losses)
    return Score(sums=[100 * loss for loss in losses], counts=ones, bytes=ones, unknown_bytes=[0] * len(losses))


def test_the_interval_is_students_for_paired_passages():
    differences = np.array([0.1, -0.2, 0.3, 0.0, 0.4, 0.2, -0.1, 0.1, 0.3, 0.2])
    change = compare(score([4] * 10), score(4 + differences))
    assert change.margin == pytest.approx(2.262 * differences.std(ddof=1) / 10**0.5, rel=0.005)


def test_noise_is_called_a_change_about_one_time_in_twenty():
    generator = np.random.default_rng(0)
    called = [compare(score([4] * 12), score(generator.normal(4, 0.3, 12))).direction != "unclear" for _ in range(2000)]
    assert 0.035 < np.mean(called) < 0.065


@pytest.mark.parametrize(
    ("best", "last", "earlier", "count", "expected"),
    [
        (3, 3, 4, 20, "The model got better on the new text.\n"),
        (5, 5, 4, 20, "got worse"),
        (4, 4, 4, 20, "within the noise"),
        (3, 3, 5, 20, "--replay-data"),
        (3, 3.5, 4, 20, "overfitted"),
        (3, 3, 4, 2, "Too few passages"),
    ],
)
def test_the_verdict_says_what_happened(best, last, earlier, count, expected):
    scorecard, noise = Scorecard(), np.resize([0.05, -0.05], count)
    for step, (new, old) in enumerate(
        [(4 - noise, 4 - noise), (best + noise, earlier + noise), (last + noise, earlier + noise)]
    ):
        evaluation = Evaluation(step=step, scores={"eval_loss": score(new), "retain_loss": score(old)})
        scorecard.add(evaluation, lambda it: it.scores["eval_loss"].mean)
    verdict = judge(scorecard, Settings())
    assert expected in str(verdict) and (verdict.forgot, verdict.overfitted) == (earlier > 4, last > best)


def test_a_card_shows_names_as_text_and_never_quotes_private_text(cli, base, tmp_path):
    secret = "the password of the object is a string value"
    name = "<img src=x> **[a](b)** | x.jsonl"
    fixtures.write_rows(
        tmp_path / name,
        [f"{start} {secret} {at}" for at in range(100) for start in ("The most important", "In the first")],
    )
    cli("train", "--base", base, "--data", name, "--steps", 120, "--learning-rate", 1e-2, "--output", "run")
    assert all(secret in sample["after"] for sample in read("run/result.json")["samples"])
    card = Path("run/model/README.md").read_text()
    assert "password" not in card and "Withheld" in card and str(tmp_path) not in card
    assert "&lt;img src=x&gt; **[a](b)** | x.jsonl" in MarkdownIt().render(card)
    assert Path("run/model/loss.png").read_bytes().startswith(b"\x89PNG")


def test_the_cards_snippet_runs(cli, job, capfd):
    cli("train", *job, "--output", "run")
    snippet = Path("run/model/README.md").read_text().split("```python")[1].split("```")[0]
    exec(snippet.replace("path/to/this/folder", "run/model"), {})
    assert capfd.readouterr().out.startswith("The")
