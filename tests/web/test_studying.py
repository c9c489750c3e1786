"""From a folder to a model that is asked, corrected and updated, in a real browser."""

import shutil
from pathlib import Path

from playwright.sync_api import expect

from openllm.runs.folder import Run
from openllm.study import store
from openllm.study.corrections import as_corrected
from tests.support.browsing import (
    button,
    choose_files,
    click,
    control,
    entry,
    go_to,
    overflows,
    reaches,
    runs,
    shown_command,
    unfold,
    upload,
)
from tests.support.commands import read, wait_for

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACT = "The sign at the gate reads <img src=x onerror='window.ran=1'> in 12 letters."
RULES = f"""# <i>Harbour</i> rules

{FACT} Boats pay a fee of 40 crowns for each night.

Dogs on the pier must wear a red collar. The keeper of the lighthouse is called Oda.
"""
QUIZ = "question,answer\nHow many <b>letters</b> has the sign?,12\nWho is the keeper?,Oda\n"


def studied(run):
    """The questions that a run's own files give it."""
    files = [Path(name) for name in Run(run).settings().data[1:]] + [Run(run).study_path]
    return as_corrected(it for file in files for group in store.read(file).values() for it in group)


def test_a_folder_is_studied_as_corrected_and_a_wrong_reply_makes_an_update(serve, open_page, hub, families):
    hub.add("model", CHAT, families("llama-long"))
    Path("papers").mkdir()
    Path("papers/rules.md").write_text(RULES)
    Path("quiz.csv").write_text(QUIZ)
    page = open_page(serve()[0])
    upload(page, "papers")
    expect(page.locator("#sentence")).to_contain_text("Writes questions on papers, and trains SmolLM2-135M-Instruct")
    expect(control(page, "Answer questions about it")).to_be_checked()
    expect(button(page, "Start")).to_be_in_viewport(ratio=1)
    unfold(page, "Expert settings")
    for label, value in {"Teacher": "none", "Steps": "3", "Anchor": "0"}.items():
        control(page, label).fill(value)

    unfold(page, "Questions and quiz")
    choose_files(page, "Add a quiz", "quiz.csv")
    expect(page.locator("#own-quiz")).to_contain_text("2 questions")
    click(page, "Write some now")
    expect(control(page, "Answer")).to_have_count(2)
    control(page, "Answer").nth(1).fill("Boats pay nothing.")
    control(page, "Question").first.fill("What does the sign say?")
    expect(page.get_by_role("button", name="Questions and quiz")).to_contain_text("2 changed")
    expect(page.get_by_text("Answers 1–2 of 4", exact=True)).to_be_visible()  # noqa: RUF001
    button(page, "Next").press("Enter")
    button(page, "Remove Dogs on the pier must wear a red collar.").press("Enter")
    expect(button(page, "Restore Dogs on the pier must wear a red collar.")).to_be_focused()
    assert {"questions.jsonl", "quiz.csv"} <= set(shown_command(page))

    button(page, "Start").dblclick(delay=200)  # which must not queue a second run
    reaches(page, "Completed")
    [run] = runs()
    questions = studied(run)
    assert {it.answers[0] for it in questions} == {
        FACT,
        "Boats pay nothing.",
        "The keeper of the lighthouse is called Oda.",
    }
    assert "What does the sign say?" in [it.text for it in questions]
    shown = page.locator("#run")
    expect(shown.locator(".verdict h3")).to_have_text("It answers 0 of 2, as its base did.")
    expect(shown).to_contain_text(f"Likely from papers/rules.md: {FACT}")
    expect(shown.get_by_text("after · wrong")).to_have_count(2)
    assert page.evaluate("window.ran") is None and not shown.locator("img").count() and not overflows(page)
    assert str(run.resolve()) not in shown.inner_text()

    button(page, "Who is the keeper?").press("Enter")
    expect(page.locator("#composer")).to_be_focused()
    button(page, "Correct this reply").press("Enter")
    expect(control(page, "The right answer")).to_have_value("Oda")
    control(page, "The right answer").fill("The keeper is Oda.")
    page.keyboard.press("Enter")
    expect(button(page, "Correct this reply")).to_be_focused()
    page.reload()
    expect(page.locator(".said")).to_have_text("Who is the keeper?")
    expect(page.locator("#corrections")).to_contain_text("1 corrected question leaves the quiz.")
    click(page, "Update with my changes")
    [update] = wait_for(lambda: set(runs()) - {run})
    wait_for(lambda: Run(update).record().resolved or Run(update).stored_status().get("status") == "Failed")
    click(page, "Stop")
    reaches(page, "Stopped")
    settings = Run(update).settings()
    assert settings.base == str(Run(run).model) and "The keeper is Oda." in [it.answers[0] for it in studied(update)]
    assert read(settings.quiz[0])["question"] == "How many <b>letters</b> has the sign?"

    shutil.rmtree(update)
    shutil.copytree(run, "runs/twin", ignore=shutil.ignore_patterns(".title", ".children"))
    go_to(page, "History")
    expect(entry(page, "twin")).to_contain_text("0% → 0%")
    click(page, "Score the ticked models on the same text")
    expect(page.locator("#same-text th")).to_have_text(["Run", "Quiz"])
    expect(page.get_by_role("row").filter(has_text="twin")).to_contain_text("0%")
    shutil.rmtree("runs/twin")
    expect(page.locator("#same-text")).to_have_count(0)
