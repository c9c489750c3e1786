import json
import re
import shlex
import time
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import fixtures
from tests.support.commands import losses, read, status, wait_for

MARKUP = "<img src=x onerror='window.ran=1'> **bold** [link](http://127.0.0.1/) ${window.ran=1} {{value}}"


def open_page(browser, url):
    page = browser.new_page()
    page.goto(url)
    expect(page.locator("#notes")).to_contain_text("Base:")
    return page


def click(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def set_number(page, label, value):
    page.get_by_label(f"number input for {label}").fill(str(value))
    page.keyboard.press("Tab")


def upload(page, *paths):
    page.get_by_role("radio", name="Upload files").check()
    page.locator("#files input[type=file]").set_input_files(paths)


def step_shown(page):
    expect(page.locator("#status strong")).to_have_text("Training")
    expect(page.locator("#status")).to_contain_text("tokens/s")
    return int(page.locator("progress").get_attribute("value"))


def only_run():
    [run] = Path("runs").iterdir()
    return run


def test_a_first_run_on_the_sample_needs_no_network_and_ends_in_a_model_to_try(serve, browser, hub):
    page = open_page(browser, serve()[0])
    page.get_by_role("radio", name="Built-in sample").check()
    expect(page.locator("#notes")).to_contain_text("Base: demo")
    page.get_by_role("button", name="Start", exact=True).focus()
    page.keyboard.press("Enter")
    expect(page.locator("#verdict")).to_contain_text("The model got better", timeout=240_000)
    expect(page.locator("#panel")).to_contain_text("Completed")
    assert not hub.log
    click(page, "Download the model")
    with page.expect_download() as download:
        page.locator("a[download$='.zip']").click()
    assert "model.safetensors" in zipfile.ZipFile(download.value.path()).namelist()

    page.get_by_role("tab", name="Playground").click()
    expect(page.get_by_label("Run", exact=True)).to_have_value(only_run().name)
    click(page, "Generate")
    for label in ("Base", "New model"):
        expect(page.get_by_role("textbox", name=label, exact=True)).to_have_value(
            re.compile("^The most important.", re.DOTALL)
        )
    page.get_by_role("tab", name="Evaluate").click()
    expect(page.get_by_label("Model", exact=True)).to_have_value(f"Run {only_run().name}")
    click(page, "Score the model")
    expect(page.locator("#score")).to_contain_text("Perplexity")

    page.get_by_role("tab", name="History").click()
    expect(page.locator("#history")).to_contain_text("200 of 200")
    page.get_by_label("Yes, delete").check()
    click(page, "Delete run")
    wait_for(lambda: not list(Path("runs").iterdir()))


def test_start_with_the_defaults_publishes_8k_through_a_refresh_a_stop_and_a_resume(serve, browser, alice):
    url, _ = serve()
    page = open_page(browser, url)
    set_number(page, "Batch size", 3)
    click(page, "Start")
    step = step_shown(page)
    page.reload()
    assert step_shown(page) >= step
    click(page, "Start")
    expect(page.locator("#answer")).to_contain_text("already in progress")
    click(page, "Stop")
    expect(page.locator("#status strong")).to_have_text("Stopped")
    expect(page.get_by_role("button", name="Publish", exact=True)).to_be_visible()
    click(page, "Resume")
    expect(page.locator("#status strong")).to_have_text(re.compile("Preparing|Training"))
    page.close()
    wait_for(lambda: status(only_run())["status"] == "Completed", 240)
    assert [line["step"] for line in losses(only_run()) if "loss" in line] == list(range(1, 1001))
    page = open_page(browser, url)
    expect(page.get_by_role("link", name="alice/openllm-small-extended-8k")).to_be_visible()
    assert "model.safetensors" in alice.files("alice/openllm-small-extended-8k")
    click(page, "Continue from this model")
    expect(page.locator("#notes")).to_contain_text("Base: alice/openllm-small-extended-8k")


def test_an_upload_with_markup_shows_as_text_and_becomes_a_published_model(serve, browser, alice, notes_text, tmp_path):
    page = open_page(browser, serve()[0])
    Path("broken.jsonl").write_text('{"text": "fine"}\n{oops\n')
    upload(page, "broken.jsonl")
    expect(page.locator("#answer .error")).to_contain_text("broken.jsonl, line 2")
    page.locator("#files").get_by_label("Clear").click()
    upload(page, fixtures.write_rows(tmp_path / "my notes.jsonl", [MARKUP, *notes_text]))
    expect(page.locator("#answer .example").first).to_have_text(MARKUP)
    assert page.evaluate("window.ran") is None and page.locator("#answer img, #answer a, #answer strong").count() == 0
    expect(page.get_by_label("number input for Steps")).not_to_have_value("1000")
    expect(page.get_by_label("Replay the base's original text")).to_be_checked()

    page.get_by_role("textbox", name="Repo").fill("<b>not a name</b>")
    click(page, "Start")
    expect(page.locator("#answer .error")).to_contain_text("'<b>not a name</b>' is not a repo name")
    page.get_by_role("textbox", name="Repo").fill("bob/model")
    click(page, "Start")
    expect(page.locator("#status")).to_contain_text("write access to bob/model")
    page.get_by_role("textbox", name="Repo").fill("alice/notes")
    click(page, "Estimate")
    expect(page.locator("#answer")).to_contain_text("Passes over the data")
    click(page, "Start")
    expect(page.locator("#verdict")).to_contain_text("On earlier text")
    assert b"25% replay" in alice.files("alice/notes")["README.md"]


def test_settings_load_save_and_show_as_a_command_and_every_control_has_a_name(serve, browser, hub):
    page = open_page(browser, serve()[0])
    chosen = {
        "data": ["it's $here.txt"],
        "steps": 20,
        "method": "lora",
        "lora_targets": ["c_attn", "c_fc"],
        "learning_rate": "auto",
    }
    Path("in.json").write_text(json.dumps(chosen))
    for group in page.locator("button.label-wrap:visible").all()[::-1]:
        group.click()
    expect(page.get_by_label("LoRA rank")).to_be_hidden()
    with page.expect_file_chooser() as chooser:
        click(page, "Load settings")
    chooser.value.set_files("in.json")
    expect(page.get_by_label("LoRA rank")).to_be_visible()
    command = page.get_by_label("The same run from the command line")
    expect(command).to_have_value(re.compile("--steps 20"))
    expected = [
        "--data",
        "it's $here.txt",
        "--method",
        "lora",
        "--lora-targets",
        "c_attn",
        "c_fc",
        "--steps",
        "20",
        "--learning-rate",
        "auto",
    ]
    assert shlex.split(command.input_value()) == ["openllm-space", "train", *expected]
    click(page, "Save settings")
    with page.expect_download() as download:
        page.locator("a[download='settings.json']").click()
    assert read(download.value.path()).items() >= chosen.items()
    controls = re.findall(
        r"- (?:textbox|checkbox|radio|slider|spinbutton|combobox|listbox|button)\b(.*)",
        page.locator("body").aria_snapshot(),
    )
    assert len(controls) > 70 and all(rest.lstrip().startswith('"') for rest in controls)


def test_in_a_space_a_visitor_is_offered_a_copy_and_a_signed_in_user_their_run(
    serve, browser, space, cli, hub, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "write-bob")
    hub.fail("/commit/main", 403)
    cli.fails("train", "--steps", 5, "--push-to", "bob/model", "--output", "elsewhere")
    url, _ = serve(**space, OPENLLM_ALLOWED_USERS="bob")
    page = open_page(browser, url)
    expect(page.get_by_role("link", name="Duplicate this Space")).to_be_visible()
    expect(page.locator("#notice")).to_contain_text("On a paid plan")
    click(page, "Start")
    expect(page.locator("#answer")).to_contain_text("Sign in")

    page.locator("#sign-in").click()
    page.get_by_label("Username").fill("bob")
    click(page, "Authorize")
    expect(page.locator("#sign-in")).to_have_text("Logout (bob)")
    [cookie] = (cookie for cookie in browser.cookies() if cookie["name"] == "session")
    assert (cookie["expires"] - time.time()) / (24 * 3600) == pytest.approx(14, abs=0.1)  # as docs/hosting.md says
    hub.revoked.add("write-bob")  # from here on, only the token that the sign-in gave can act for bob
    expect(page.locator("#notes")).to_contain_text("sleeps after 48 hours")
    expect(page.locator("#notes")).to_contain_text("will not resume by itself, because only the owner's runs do")
    click(page, "Resume from the Hub")
    expect(page.get_by_role("link", name="bob/model")).to_be_visible()
    page.locator("#sign-in").click()
    expect(page.locator("#notice")).to_contain_text("Sign in to start a run")
