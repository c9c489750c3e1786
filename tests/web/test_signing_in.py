"""The page in a Space, and behind a password."""

import re
import threading
import time
import zipfile

import httpx2
import pytest
from playwright.sync_api import expect

from openllm.runs.folder import READY
from openllm.web import access
from openllm.web.server import credentials
from tests.support.browsing import button, click, control, entry, go_to, reaches, runs, unfold, upload
from tests.support.commands import wait_for, wait_for_step
from tests.web.test_hosting import connect, progress

# The server, with the Hub asked who a caller is every second in place of every ten minutes.
FORGETFUL = (
    "-c",
    "from openllm.hub import client; from openllm.web.server import serve; client.IDENTITY_SECONDS = 1; serve()",
)


def sign_in(page, user):
    page.get_by_role("link", name="Sign in with Hugging Face").click()
    control(page, "Username").fill(user)
    click(page, "Authorize")
    expect(page.get_by_role("link", name=f"Sign out ({user})")).to_be_visible()


def test_a_visitor_sees_figures_and_a_user_who_signs_in_gets_their_run_back(
    serve, open_page, space, cli, hub, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "write-bob")
    hub.fail("/commit/main", 403)
    cli.fails("train", "--steps", 5, "--push-to", "bob/model", "--output", "elsewhere")
    url, server = serve(**space, OPENLLM_ALLOWED_USERS="bob")
    page = open_page(url)
    assert "Traceback" not in server.log.read_text()
    expect(page.get_by_role("link", name="Duplicate this Space")).to_be_visible()
    expect(button(page, "Start")).to_be_disabled()
    assert "Client(" not in page.locator("#page").inner_text()
    control(page, "Steps").fill("77")
    page.get_by_role("link", name="Sign in with Hugging Face").click()
    click(page, "Deny")
    expect(page.get_by_text("You were not signed in")).to_be_visible()
    page.get_by_role("link", name="Sign in with Hugging Face").click()
    control(page, "Username").fill("bob")
    hub.fail("/oauth/token", 503, 10**6)
    click(page, "Authorize")
    expect(page.get_by_text("because the Hub did not answer")).to_be_visible()
    hub.faults.clear()

    sign_in(page, "bob")
    expect(control(page, "Steps")).to_have_value("77")
    [cookie] = (cookie for cookie in page.context.cookies() if cookie["name"] == "session")
    assert (cookie["expires"] - time.time()) / (24 * 3600) == pytest.approx(14, abs=0.1)  # as docs/hosting.md says
    hub.revoked.add("write-bob")  # from here on, only the token that the sign-in gave can act for bob
    expect(page.locator("#outlook")).to_contain_text("sleeps after 48 hours")
    expect(page.locator("#outlook")).to_contain_text("will not resume by itself, because only the owner's runs do")
    hub.fail("/config.json", 403, 10**6)
    click(page, "Resume from the Hub")
    reaches(page, "Failed")
    assert "1,000" not in page.locator("#run").inner_text()
    hub.faults.clear()
    click(page.locator("#run"), "Try again")
    expect(page.get_by_role("link", name="bob/model")).to_be_visible()

    def view_with(cookie):
        question, headers = {"state": {}, "moment": {"page": "a"}}, {"Cookie": f"session={cookie['value']}"}
        return httpx2.post(f"{url}/page/view", json=question, headers=headers).json()["html"]

    signed_in_view = view_with(cookie)
    page.get_by_role("link", name="Sign out (bob)").click()
    expect(page.locator("#run")).to_contain_text("If this run is yours, sign in")
    assert "bob" not in page.locator("#page").inner_html()
    assert "Sign out" not in view_with(cookie) and "Sign out (bob)" in signed_in_view
    [run] = runs()
    assert "Only the user who started" in httpx2.get(f"{url}/page/download", params={"run": run.name}).text
    assert httpx2.put(f"{url}/page/upload", params={"path": f"{'0' * 16}/a.txt"}, content=b"a").status_code == 400
    sign_in(page, "alice")
    go_to(page, "History")
    expect(entry(page, "bob/model")).to_contain_text("Started by bob")
    expect(button(page, "Publish…")).to_have_count(0)


def test_with_the_hub_down_the_owner_still_stops_a_run_and_saves_its_model(serve, open_page, space, hub, notes):
    page = open_page(serve(FORGETFUL, **space)[0])
    sign_in(page, "alice")
    control(page, "Base model").select_option("small")
    upload(page, notes)
    expect(page.get_by_label("Back up the text")).to_be_checked()
    control(page, "Steps").fill("100000")
    expect(button(page, "Start")).to_be_in_viewport(ratio=1)
    unfold(page, "Expert settings")
    control(page, "Anchor").fill("0")  # or the base would first write text for all those steps
    click(page, "Start")
    expect(page.locator("#run")).to_contain_text("Time left")
    wait_for_step(runs()[-1], 1)  # the time left shows before that, when a stop would leave no model
    hub.fail("/", 503, 10**6)
    expect(page.get_by_text("The Hub cannot be reached. You are still signed in")).to_be_visible()
    page.reload()
    click(page, "Stop")
    go_to(page, "History")
    with page.expect_download() as download:
        entry(page, "notes.jsonl · small").get_by_role("link", name="Download").click()
    assert "model.safetensors" in zipfile.ZipFile(download.value.path()).namelist()
    hub.faults.clear()
    expect(page.get_by_text("You are still signed in")).to_have_count(0)
    expect(entry(page, "notes.jsonl · small").get_by_role("status")).to_have_text("Stopped")


def test_an_outage_lets_no_new_token_in_and_a_revoked_one_is_out_after_it(hub, monkeypatch):
    monkeypatch.setenv("SPACE_ID", "dora/trainer")
    monkeypatch.setenv("OPENLLM_HUB_PATIENCE_SECONDS", "0")
    monkeypatch.setattr("openllm.hub.client.IDENTITY_SECONDS", 1e-6)
    assert access.identify("write-dora").is_owner
    hub.fail("/", 503, 10**6)
    known, new = access.identify("write-dora"), access.identify("read-dora")
    assert known.is_owner and known.hub_is_down and new.name is None and "cannot be reached" in new.refusal
    hub.revoked.add("write-dora")
    hub.faults.clear()
    wait_for(lambda: access.identify("write-dora").name is None, 10)


def test_a_view_does_not_wait_out_an_outage_to_learn_who_asks(hub, monkeypatch):
    has_ended = threading.Event()
    monkeypatch.setenv("SPACE_ID", "erik/trainer")
    monkeypatch.setattr(access, "KNOWN_WAIT_SECONDS", 0)
    monkeypatch.setattr(access, "UNKNOWN_WAIT_SECONDS", None)
    monkeypatch.setattr(access, "whoami", lambda _: has_ended.wait(60) and {"name": "erik"})
    assert "cannot be reached" in access.identify("write-erik", is_patient=False).refusal
    has_ended.set()
    assert access.identify("write-erik").is_owner


def test_a_password_that_is_set_holds_on_loopback_too(monkeypatch):
    assert credentials("127.0.0.1") is None
    monkeypatch.setenv("OPENLLM_PASSWORD", "open sesame")
    assert credentials("127.0.0.1") == credentials("0.0.0.0") == ("openllm", "open sesame")


def test_beyond_loopback_a_password_guards_the_page_and_the_form_takes_no_path(serve, open_page, hub, notes):
    url, server = serve(GRADIO_SERVER_NAME="0.0.0.0")
    password = re.search(r"password (\S+)", server.log.read_text())[1]
    with pytest.raises(ValueError, match=r"(?i)credentials|login"):
        connect(url)
    assert progress(connect(url, auth=("openllm", password))) == READY
    question = {"state": {}, "moment": {"page": "a"}}
    assert httpx2.post(f"{url}/page/view", json=question).status_code == 401
    page = open_page(url)
    expect(page.get_by_text(re.compile("OpenLLM Space.*The user is openllm", re.DOTALL))).to_be_visible()
    page.get_by_label("username").fill("openllm")
    page.get_by_label("password").fill(password)
    page.keyboard.press("Enter")
    expect(button(page, "Start")).to_be_visible()
    control(page, "Hub dataset").check()
    control(page, "Datasets").fill(str(notes))
    expect(page.locator("#sentence")).to_contain_text("A hosted page takes no path or URL for “Text”")
    assert page.request.post(f"{url}/page/view", data=question).ok
    assert not page.request.post(f"{url}/page/view", data=question, headers={"Sec-Fetch-Site": "cross-site"}).ok
    assert page.request.put(f"{url}/page/upload?path={'0' * 16}/../a.txt", data="a").status == 400
