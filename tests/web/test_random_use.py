"""Whatever is clicked and typed, what the user set stays, and the form, the command and the run agree."""

import os
import random
from pathlib import Path

from playwright.sync_api import expect

from openllm.cli.parser import make_parser
from openllm.runs.folder import Run
from openllm.settings import Settings, make_settings
from tests.support.browsing import click, control, go_to, runs, shown_command, unfold, upload
from tests.support.commands import wait_for

# By label: the setting, and what may be given to it.
TYPED = {
    "Steps": ("steps", ["7", "50", "2000"]),
    "Learning rate": ("learning_rate", ["0.002", "0.0005", "auto"]),
    "Batch size": ("batch_size", ["1", "3", "24"]),
    "Accumulation": ("accumulation", ["2", "5"]),
    "Evaluate every": ("eval_every", ["9", "300"]),
    "Seed": ("seed", ["1", "42"]),
    "LoRA rank": ("lora_rank", ["2", "8"]),
    "Repo": ("push_to", ["alice/one", "alice/two"]),
}
PICKED = {
    "Base model": ("base", ["small", "demo", "distilbert/distilgpt2"]),
    "Method": ("method", ["full", "lora", "freeze"]),
    "Preset": ("preset", ["plain", "fast"]),
    "Schedule": ("schedule", ["cosine", "wsd"]),
}
TICKED = {"Publish to the Hub": "push_to", "Public": "public", "Remove repeats": "dedupe"}
SOURCES = {"Wikipedia": "lemms/openllm-training-data", "Sample": "sample", "My files": "notes.jsonl"}


class Person:
    """Acts without waiting for the page, and remembers what they set."""

    def __init__(self, page, seed):
        self.page, self.chance, self.set, self.source = page, random.Random(seed), {}, "My files"

    def applies(self, label):
        if label == "LoRA rank":
            return self.set.get("Method") == "lora"
        return label not in ("Repo", "Public") or self.set.get("Publish to the Hub", False)

    def one_of(self, labels):
        return self.chance.choice([label for label in labels if self.applies(label)])

    def type(self):
        label = self.one_of(TYPED)
        self.set[label] = self.chance.choice(TYPED[label][1])
        control(self.page, label).fill("")
        self.page.keyboard.type(self.set[label], delay=self.chance.choice([0, 30]))

    def pick(self):
        label = self.one_of(PICKED)
        self.set[label] = self.chance.choice(PICKED[label][1])
        control(self.page, label).select_option(self.set[label])

    def tick(self):
        label = self.one_of(TICKED)
        for is_ticked in (self.chance.random() < 0.5, self.chance.random() < 0.5):
            control(self.page, label).set_checked(is_ticked)
            if label not in self.set:  # it counts as set only once it has been clicked
                control(self.page, label).set_checked(not is_ticked)
                control(self.page, label).set_checked(is_ticked)
            self.set[label] = is_ticked

    def switch_text(self):
        self.source = self.chance.choice(list(SOURCES))
        control(self.page, self.source).check()

    def wander(self):
        go_to(self.page, self.chance.choice(["Playground", "Evaluate", "History"]))
        if self.chance.random() < 0.1:
            self.page.reload()
        go_to(self.page, "Train")

    def check_values_stayed(self):
        for label in filter(self.applies, self.set):
            if label in TICKED:
                expect(control(self.page, label)).to_be_checked(checked=self.set[label], timeout=5000)
            else:
                expect(control(self.page, label)).to_have_value(self.set[label], timeout=5000)


def settings_of_command(page):
    for shown in (0, 1):  # folded and unfolded, so that the view is of the state as it is now
        page.get_by_role("button", name="Command and settings file").click()
        expect(page.locator("#settings-file")).to_have_count(shown)
    flags = vars(make_parser().parse_args(shown_command(page)[1:]))
    return make_settings({}, {name: value for name, value in flags.items() if name in Settings.model_fields})


def check_form_agrees(person, settings):
    page = person.page
    assert settings.data == (SOURCES[person.source],)
    for label, (name, _) in (TYPED | PICKED).items():
        if control(page, label).count():
            shown = control(page, label).input_value() or {"push_to": "auto"}.get(name, "None")
            assert shown == str(getattr(settings, name)), label
    for label, name in TICKED.items():
        is_ticked = control(page, label).count() > 0 and control(page, label).is_checked()
        assert is_ticked == bool(getattr(settings, name)), label


def test_random_use(serve, open_page, alice, notes):
    page = open_page(serve()[0])
    upload(page, notes)
    unfold(page, "Expert settings")
    unfold(page, "Command and settings file")
    person = Person(page, seed=int(os.environ.get("OPENLLM_TEST_SEED", "1")))
    for _ in range(5):
        for _ in range(8):
            person.chance.choice(
                [person.type, person.type, person.pick, person.tick, person.switch_text, person.wander]
            )()
        settings = settings_of_command(page)
        person.check_values_stayed()
        check_form_agrees(person, settings)
    click(page, "Start")
    [run] = wait_for(runs)
    started = make_settings(wait_for(lambda: Run(run).record().asked))
    names = [Path(name).name if Path(name).is_absolute() else name for name in started.data]
    assert started.but(data=names) == settings
