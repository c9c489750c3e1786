"""Using the page as a person does: by what it shows."""

import shlex
from pathlib import Path

from playwright.sync_api import expect


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def click(within, name):
    button(within, name).click()


def control(within, label):
    return within.get_by_label(label, exact=True)


def go_to(page, tab):
    page.get_by_role("tab", name=tab).click()
    expect(page.get_by_role("tabpanel", name=tab)).to_be_visible()


def unfold(within, title):
    fold = within.get_by_role("button", name=title)
    if fold.get_attribute("aria-expanded") == "false":
        fold.click()
    expect(fold).to_have_attribute("aria-expanded", "true")


def choose_files(page, label, *paths):
    with page.expect_file_chooser() as chooser:
        click(page, label)
    chooser.value.set_files(paths)


def upload(page, *paths):
    control(page, "My files").check()
    choose_files(page, "Choose a folder" if Path(paths[0]).is_dir() else "Choose files", *paths)
    expect(button(page, f"Remove {Path(paths[0]).name}")).to_be_visible()


def reaches(page, phase):
    expect(page.locator("#run .phase")).to_have_text(phase, timeout=240_000)


def entry(page, title):
    """A run in History."""
    return page.get_by_role("region", name=title, exact=True)


def shown_command(page):
    unfold(page, "Command and settings file")
    return shlex.split(page.locator("#command").inner_text())


def overflows(page):
    return page.evaluate(
        "[...document.querySelectorAll('#page *')].some(it => it.getBoundingClientRect().right > innerWidth + 1)"
    )


def runs():
    return sorted(path.parent for path in Path("runs").glob("*/run.json"))
