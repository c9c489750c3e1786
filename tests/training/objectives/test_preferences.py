"""DPO, KTO, the reward model and PPO: against TRL or the papers' formulas, and on a preference that a rule decides."""

import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

from openllm.data.passages import Passage
from openllm.data.schemas.reading import Reading
from openllm.data.sources.source import open_source
from openllm.models.classifier import Scorer
from openllm.pipeline.setup import set_up
from openllm.settings import Settings
from openllm.training.objectives import ppo
from openllm.training.objectives.preferences import is_length_alone
from tests.support import fixtures
from tests.support.commands import die_at, last_weights, losses, metrics, read
from tests.support.phases import prepared_with, ready_for_step_1

GOOD, BAD = (" the value", " the object", " a class"), (" not this", " with no", " is it")


def pair(at):
    chance = random.Random(at)
    prompt = f"Tell me about number {at}:"
    return {
        "prompt": prompt,
        "chosen": "".join(chance.choices(GOOD, k=2)),
        "rejected": "".join(chance.choices(BAD, k=2)),
    }


def labelled(at, good_every=2):
    is_good = at % good_every == 0
    label = ["no", "Yes"][is_good] if at % 3 else int(is_good)
    return {"prompt": pair(at)["prompt"], "completion": pair(at)["chosen" if is_good else "rejected"], "label": label}


@pytest.fixture
def flags(families):
    fixtures.write_rows(Path("pairs.jsonl"), list(map(pair, range(400))))
    fixtures.write_rows(Path("labels.jsonl"), [labelled(at, good_every=4) for at in range(400)])
    return ["--base", families("llama"), "--batch-size", 8, "--accumulation", 1, "--eval-fraction", 0.1]


def ready(base, data, **values):
    """A run's objective, after its model has moved away from the base; and both in plain transformers."""
    prepared = ready_for_step_1(
        **{"base": str(base), "data": data, "steps": 1, "accumulation": 1, "batch_size": 4} | values
    )
    torch.manual_seed(0)
    for weight in prepared.trainer.weights.values():
        weight.data += 0.01 * torch.randn_like(weight)
    Path("moved").mkdir()
    prepared.trainer.model.save(Path("moved"), 0)
    return prepared, fixtures.plain_model(Path("moved")), fixtures.plain_model(base)


def loss_and_gradient(prepared):
    """With the step's examples."""
    [update] = prepared.trainer.objective.updates(step := prepared.batches.next_step(), 0)
    (loss := update.terms[0].share(step.packs)).backward()
    return (
        loss.item(),
        prepared.trainer.weights["model.layers.0.self_attn.k_proj.weight"].grad,
        [it for [it] in step.packs],
    )


def assert_agree(loss, gradient, expected, model):
    expected.backward()
    theirs = model.model.layers[0].self_attn.k_proj.weight.grad
    assert loss == pytest.approx(expected.item(), rel=1e-4) and (gradient - theirs).norm() < 1e-3 * theirs.norm()


def ids_of(window):
    prompt = int(np.argmax(window.targets >= 0)) + 1
    return window.inputs[:prompt].tolist(), window.targets[prompt - 1 :].tolist()


def log_prob(model, prompt, response):
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return -functional.cross_entropy(logits, torch.tensor(response), reduction="sum")


def trl_trainer(kind, model, reference, rows, **options):
    import datasets
    import trl

    tokenizer = fixtures.byte_tokenizer(bos_token="<s>", eos_token="</s>")
    config = getattr(trl, f"{kind}Config")(
        "trl", use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False, **options
    )
    return getattr(trl, f"{kind}Trainer")(
        model, reference, args=config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )


@pytest.mark.parametrize("kind", ["sigmoid", "hinge", "ipo"])
def test_dpo_has_trls_loss_and_gradient(flags, kind):
    prepared, model, reference = ready(flags[1], "pairs.jsonl", pref_loss=kind, pref_beta=0.3)
    loss, gradient, examples = loss_and_gradient(prepared)
    trainer = trl_trainer("DPO", model, reference, [pair(0)], loss_type=[kind], beta=0.3)
    rows = [[ids_of(window) for window in example.windows] for example in examples]
    batch = trainer.data_collator([{"prompt_ids": p, "chosen_ids": c, "rejected_ids": r} for (p, c), (_, r) in rows])
    assert_agree(loss, gradient, trainer.compute_loss(model, batch), model)


@pytest.mark.parametrize("kind", ["orpo", "simpo"])
def test_the_reference_free_losses_and_the_supervised_term_are_the_papers(flags, kind):
    prepared, model, _ = ready(flags[1], "pairs.jsonl", pref_loss=kind, pref_beta=2, pref_ftx=0.3)
    loss, gradient, examples = loss_and_gradient(prepared)
    means = [[log_prob(model, *ids_of(it)) / it.scored for it in example.windows] for example in examples]
    chosen, rejected = (torch.stack(side) for side in zip(*means, strict=True))
    odds = [side.exp() / (1 - side.exp()) for side in (chosen, rejected)]
    orpo = -chosen - 2 * torch.sigmoid((odds[0] / odds[1]).log()).log()
    simpo = -torch.sigmoid(2 * chosen - 2 * rejected - 0.5).log()
    assert_agree(loss, gradient, ({"orpo": orpo, "simpo": simpo}[kind] - 0.3 * chosen).mean(), model)


def test_kto_is_the_papers_with_its_kl_estimate_and_weights_for_unbalanced_labels(flags):
    prepared, model, reference = ready(flags[1], "labels.jsonl", batch_size=12)
    for key, known in prepared.trainer.objective.reference.known["training"].items():
        prepared.trainer.objective.reference.known["training"][key] = [known[0] - 2]  # so that the KL is above zero
    loss, gradient, examples = loss_and_gradient(prepared)
    prompts, responses = zip(*(ids_of(example.windows[0]) for example in examples), strict=True)

    def ratios(responses):
        pairs = zip(prompts, responses, strict=True)
        return torch.stack([log_prob(model, *ids) - log_prob(reference, *ids).item() + 2 for ids in pairs])

    kl, good = ratios([responses[-1], *responses[:-1]]).mean().item(), torch.tensor([it.label for it in examples])
    values = torch.where(
        good, 2 * torch.sigmoid(0.1 * (ratios(responses) - kl)), torch.sigmoid(0.1 * (kl - ratios(responses))) / 1.5
    )
    assert kl > 0.5 and 0 < good.sum() < len(good)
    assert_agree(loss, gradient, (torch.where(good, 2, 1 / 1.5) - values).mean(), model)


def test_advantages_and_the_clipped_loss_are_the_papers():
    rewards, values = np.random.default_rng(0).normal(size=(2, 6))
    errors = [rewards[at] + (values[at + 1] if at < 5 else 0) - values[at] for at in range(6)]
    expected = [sum(0.95**later * error for later, error in enumerate(errors[at:])) for at in range(6)]
    assert ppo.advantages_of(rewards, values) == pytest.approx(expected)
    log_probs = torch.tensor([1.5, 0.5, 1.5, 0.5]).log().requires_grad_()
    old = torch.tensor([[0.0] * 4, [0.0] * 4, [1, 1, -1, -1], [1.0] * 4])
    (found := ppo.clipped_losses(log_probs, torch.full((4,), 0.5), old)).sum().backward()
    assert found.tolist() == pytest.approx(np.array([-1.2, -0.5, 1.5, 0.8]) + 0.1 * 0.8**2 / 2)
    assert log_probs.grad.tolist() == pytest.approx([0, -0.5, 1.5, 0])


@pytest.mark.parametrize(
    ("data", "more"),
    [
        ("pairs", []),
        ("pairs", ["--method", "lora", "--quantize", "4bit"]),
        ("labels", []),
        ("pairs", ["--stage", "reward"]),
    ],
)
def test_a_rule_is_learned_at_the_default_rate_whatever_the_split_and_through_a_kill(
    cli, flags, monkeypatch, data, more
):
    flags += ["--data", f"{data}.jsonl", "--steps", 30, "--save-every", 7, *more]
    done = cli("train", *flags, "--output", "unbroken")
    assert done["base_eval_accuracy"] == 0.5 and done["eval_accuracy"] > 0.9 and "got better" in done["verdict"]
    assert ("retain_loss" in done) == ("reward" not in more)
    assert data == "labels" or metrics("unbroken")[1]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    die_at(cli, monkeypatch, 17, "train", *flags, "--output", "run")
    cli("resume", "run")
    assert losses("run") == losses("unbroken") and last_weights("run") == last_weights("unbroken")
    cli("train", *flags, "--batch-size", 1, "--accumulation", 8, "--output", "split")
    assert [it.get("loss") for it in metrics("split")] == pytest.approx(
        [it.get("loss") for it in metrics("run")], abs=1e-4
    )
    assert cli("resume", "run", "--steps", 60)["current_step"] == 60


@pytest.mark.parametrize(("family", "method"), [("llama", "full"), ("llama", "lora"), ("openllm", "full")])
def test_a_reward_model_gives_our_scores_in_transformers(cli, flags, base, capfd, family, method):
    fixtures.write_rows(Path("held.jsonl"), held := list(map(pair, range(500, 510))))
    flags += ["--base", base] if family == "openllm" else []
    done = cli(
        "train",
        *flags,
        "--data",
        "pairs.jsonl",
        "--eval-data",
        "held.jsonl",
        "--stage",
        "reward",
        "--steps",
        4,
        "--method",
        method,
        "--output",
        "run",
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained("run/model", num_labels=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")

    def score(*texts):
        prompt, response = tokenizer(list(texts), add_special_tokens=False)["input_ids"]
        return model(torch.tensor([[tokenizer.bos_token_id, *prompt, *response, tokenizer.eos_token_id]])).logits.item()

    margins = np.array([score(it["prompt"], it["chosen"]) - score(it["prompt"], it["rejected"]) for it in held])
    assert done["eval_loss"] == pytest.approx(np.logaddexp(0, -margins).mean(), abs=1e-5) and done["eval_loss"] < 0.69
    passages = [Passage(it["chosen"], prompt=it["prompt"]) for it in held]
    expected = [score(it["prompt"], it["chosen"]) for it in held]
    assert Scorer("run", torch.device("cpu")).scores(passages) == pytest.approx(expected, abs=1e-5)
    exec(read_snippet("run/model"), {})
    assert float(capfd.readouterr().out) == pytest.approx(score("A prompt", " and its response"), abs=1e-5)
    assert "--reward-model" in cli.fails("generate", "--base", "run", "--prompt", "The")


def read_snippet(folder):
    return (
        Path(folder, "README.md")
        .read_text()
        .split("```python")[1]
        .split("```")[0]
        .replace("path/to/this/folder", folder)
    )


def test_ppo_raises_its_held_out_reward_resumes_exactly_and_the_card_names_the_chain(cli, flags, monkeypatch):
    rows = [
        {"prompt": it["prompt"], "completion": it[side]}
        for it in map(pair, range(200))
        for side in ("chosen", "rejected")
    ]
    fixtures.write_rows(Path("both.jsonl"), rows)
    cli(
        "train",
        *flags,
        "--data",
        "both.jsonl",
        "--steps",
        30,
        "--batch-size",
        2,
        "--learning-rate",
        1e-2,
        "--anchor",
        0,
        "--output",
        "sft",
    )
    flags += ["--base", "sft", "--data", "pairs.jsonl"]
    cli("train", *flags, "--stage", "reward", "--steps", 30, "--output", "reward")
    flags += ["--stage", "ppo", "--reward-model", "reward", "--max-new-tokens", 10, "--steps", 20, "--save-every", 6]
    flags += ["--batch-size", 16, "--ppo-score-norm"]
    done = cli("train", *flags, "--output", "unbroken")
    assert "got better" in done["verdict"] and done["eval_reward"] > done["base_eval_reward"] + 1 and done["kl"] > 0.1
    die_at(cli, monkeypatch, 15, "train", *flags, "--output", "run")
    cli("resume", "run")
    assert losses("run") == losses("unbroken") and last_weights("run") == last_weights("unbroken")
    assert [run["stage"] for run in read("run/model/openllm.json")["chain"]] == ["sft", "ppo"]
    assert "| sft | local | local | 30 |" in Path("run/model/README.md").read_text()
    firsts = [["--no-ppo-score-norm"], ["--ppo-whiten-rewards"], ["--ppo-epochs", 1], ["--ppo-kl", 5], []]
    assert len({metrics(cli("train", *flags, "--steps", 2, *it)["output"])[2]["loss"] for it in firsts}) == len(firsts)


USER, YES, NO = (
    {"role": role, "content": text} for role, text in [("user", "Well?"), ("assistant", "Yes."), ("assistant", "No.")]
)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [USER], "chosen": [YES], "rejected": [NO]},
        {"chosen": [USER, YES], "rejected": [USER, NO]},
        {"prompt": "Well?", "Chosen": [USER, YES], "Rejected": [USER, NO]},
        {
            "conversations": [{"from": "human", "value": "Well?"}],
            "chosen": {"from": "gpt", "value": "Yes."},
            "rejected": {"from": "gpt", "value": "No."},
        },
    ],
)
def test_each_shape_of_a_pair_reads_the_same(cli, families, row):
    fixtures.write_rows(Path("a.jsonl"), [row])
    [passage] = open_source(["a.jsonl"], Reading(Settings())).in_order()
    assert (passage.prompt, passage.details["reply"], passage.details["rejected"]) == ([USER], [YES], [NO])
    report = cli("inspect", "--data", "a.jsonl", "--base", families("llama"))
    assert (report["stage"], report["scored"]) == ("dpo", [{"chosen": "Yes.", "rejected": "No."}])


def test_a_prompt_that_two_texts_share_is_found():
    fixtures.write_rows(Path("a.jsonl"), [{"chosen": "The sky is blue.", "rejected": "The sky is black."}])
    [passage] = open_source(["a.jsonl"], Reading(Settings())).in_order()
    assert (passage.prompt, passage.text, passage.details) == ("The sky is", " blue.", {"rejected": " black."})


@pytest.mark.parametrize(
    ("rows", "more", "reason"),
    [
        ([{"prompt": "a", "answer": "b"}], ["--stage", "dpo"], "needs prompt, chosen, rejected"),
        ([pair(at) | {"rejected": pair(at)["chosen"]} for at in range(9)], [], "responses are identical"),
        ([labelled(at, good_every=1) for at in range(50)], [], "Every label"),
        ([labelled(0) | {"label": "maybe"}], [], "line 1: its label is 'maybe'"),
        ([pair(0)], ["--stage", "ppo"], "needs a --reward-model"),
        (
            list(map(pair, range(9))),
            ["--stage", "ppo", "--reward-model", "demo-less", "--max-new-tokens", 9],
            "no model",
        ),
        (["Plain text.", "More of it."], ["--pref-beta", 0.5], "--pref-beta needs --stage"),
    ],
)
def test_what_cannot_work_gets_a_sentence_before_step_1(cli, flags, rows, more, reason):
    fixtures.write_rows(Path("a.jsonl"), rows)
    assert cli.run("train", *flags, "--data", "a.jsonl", *more, "--output", "run") and reason in cli.err
    assert not Path("run/metrics.jsonl").exists()


@pytest.mark.parametrize(("good_every", "batch_size", "reason"), [(1, 2, "Every label"), (2, 1, "Raise --batch-size")])
def test_plan_refuses_the_kto_run_that_train_would(cli, flags, good_every, batch_size, reason):
    fixtures.write_rows(Path("a.jsonl"), [labelled(at, good_every=good_every) for at in range(50)])
    step = ["--batch-size", batch_size, "--accumulation", 1]
    assert cli.run("plan", *flags, "--data", "a.jsonl", *step) and reason in cli.err


def test_a_gain_from_length_and_a_fall_of_the_preferred_responses_are_named(cli, flags):
    assert not is_length_alone([1, 1, 1, -1, -1], [1, 1, 1, 1, 1]) and is_length_alone(
        [1, 1, 1, -1, -1], [1, 1, 1, 0, 0]
    )
    rows = [{"prompt": pair(at)["prompt"], "chosen": " a b", "rejected": " a b a b a b a"} for at in range(200)]
    fixtures.write_rows(Path("a.jsonl"), rows)
    cli("train", *flags, "--data", "a.jsonl", "--steps", 20, "--learning-rate", 1e-3)
    assert "Length alone explains" in cli.err and "became less likely" in cli.err


def test_all_the_responses_to_a_prompt_are_held_out_together(families):
    rows = [pair(at) | {"prompt": f"Number {at // 4}:", "rejected": f" no {at}"} for at in range(200)]
    settings = {"base": str(families("llama")), "data": str(fixtures.write_rows(Path("ranked.jsonl"), rows))}
    prepared = prepared_with(**settings, eval_fraction=0.2, batch_size=50, accumulation=4)
    held = [passage.prompt for passage in prepared.held_out.new.passages]
    decode = prepared.model.tokenizer.decode
    trained = {
        decode(it.windows[0].inputs.tolist()).partition(":")[0] + ":"
        for [it] in set_up(prepared).batches.next_step().packs
    }
    assert len(held) == 4 * len(set(held)) > 0 and len(trained) + len(set(held)) == 50 and not trained & set(held)


@pytest.mark.parametrize("stage", ["dpo", "reward"])
def test_runs_of_a_stage_are_compared_by_their_accuracy(cli, flags, stage):
    for name, rate in (("idle", 1e-12), ("trained", 1e-3)):
        cli(
            "train",
            *flags,
            "--data",
            "pairs.jsonl",
            "--stage",
            stage,
            "--steps",
            10,
            "--learning-rate",
            rate,
            "--output",
            name,
        )
    idle, trained = cli("compare", "idle", "trained")
    assert idle["is_really_worse"] and trained["above_best"] == 0 and trained["accuracy"] > 0.9


def test_a_reward_model_reads_plain_text_in_the_format_that_it_learned(cli, flags):
    cli(
        "train",
        *flags,
        "--data",
        "pairs.jsonl",
        "--stage",
        "reward",
        "--chat-template",
        "--steps",
        1,
        "--output",
        "run",
    )
    ids = Scorer("run", torch.device("cpu")).ids_of(Passage("Yes", prompt="Is it?"))
    assert (
        transformers.AutoTokenizer.from_pretrained("run/model").decode(ids)
        == "<|user|>Is it?</s>\n<|assistant|>Yes</s>\n"
    )


CALL = {"role": "assistant", "content": "Let me look."}


@pytest.mark.parametrize(
    ("row", "options", "prompt"),
    [
        ({"input": "Is it?", "chosen": 0, "rejected": 1}, {}, "Is it?"),
        (
            {"q": "Is it?", "chosen": "a", "rejected": "b"},
            {"prompt_column": "q", "response_column": "chosen"},
            "Is it?",
        ),
        ({"chosen": "Is it? Yes", "rejected": "Is it? No"}, {"chat_template": True}, ["Is it?"]),
        (
            {"prompt": "Is it?", "chosen": [CALL, CALL], "rejected": [CALL, CALL | {"content": "No"}]},
            {},
            ["Is it?", "Let me look."],
        ),
        ({"prompt": str([{"role": "user", "content": "Is it?"}]), "chosen": "a", "rejected": "b"}, {}, ["Is it?"]),
    ],
)
def test_no_prompt_is_lost(row, options, prompt):
    data = fixtures.write_rows(Path("row.jsonl"), [row])
    [found] = (it.prompt for it in open_source([str(data)], Reading(Settings(stage="dpo", **options))).in_order())
    assert (found if isinstance(found, str) else [turn["content"] for turn in found]) == prompt


def test_ppos_kl_is_the_same_under_autocast(cli, flags, families, brief_samples, monkeypatch):
    monkeypatch.setattr("openllm.system.device.has_bf16", lambda _: True)
    cli("train", *flags, "--data", "pairs.jsonl", "--stage", "reward", "--steps", 1, "--output", "reward")
    values = {"stage": "ppo", "reward_model": "reward", "max_new_tokens": 8, "precision": "bf16"}
    setup = ready(families("llama"), "pairs.jsonl", **values)[0]
    objective, model = setup.objective, setup.trainer.model
    with model.autocast():
        rollouts = objective.roll_out([example for [example] in setup.batches.next_step().packs], seed=0)
    moved, base = fixtures.plain_model(Path("moved")), fixtures.plain_model(families("llama"))

    def log_probs(plain, window):
        found = plain(torch.tensor(window.inputs)[None]).logits[0, -window.scored :].log_softmax(-1)
        return found.gather(1, torch.tensor(window.targets[-window.scored :, None]))[:, 0].detach().numpy()

    wanted = np.concatenate([log_probs(moved, it.window) - log_probs(base, it.window) for it in rollouts])
    assert abs(np.concatenate([it.kl for it in rollouts]) - wanted).mean() < abs(wanted).mean() / 4
