import os
import shutil
import socket

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.commands import wait_for
from tests.support.loopback_hub.sign_in import CLIENT_ID, CLIENT_SECRET

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=90_000)


@pytest.fixture
def serve(cli):
    """Starts the page with these variables, and returns its address and its process."""

    def serve(**environment):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        listening = {"GRADIO_SERVER_NAME": "127.0.0.1", "GRADIO_SERVER_PORT": str(port)} | environment
        process, url = cli.spawn("serve", **listening, PYTHONUNBUFFERED="1"), f"http://127.0.0.1:{port}"

        def is_up():
            assert process.poll() is None, process.log.read_text()
            return "Running on" in process.log.read_text() and httpx2.get(url).status_code == 200

        wait_for(is_up)
        return url, process

    return serve


@pytest.fixture
def space(hub, sign_in_scopes):
    """The variables of a Space that alice owns."""
    oauth = {
        "OAUTH_CLIENT_ID": CLIENT_ID,
        "OAUTH_CLIENT_SECRET": CLIENT_SECRET,
        "OAUTH_SCOPES": " ".join(sign_in_scopes),
        "OPENID_PROVIDER_URL": hub.url,
    }
    return {"SPACE_ID": "alice/trainer", "SPACE_AUTHOR_NAME": "alice", "HF_TOKEN": "write-alice", **oauth}


@pytest.fixture
def browser():
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=shutil.which(os.environ.get("CHROMIUM", "chromium")), args=QUIET
        )
        context = chromium.new_context(viewport={"width": 1280, "height": 1000})
        context.set_default_timeout(90_000)
        context.route(
            lambda url: not url.startswith(("http://127.0.0.1", "blob:", "data:")), lambda route: route.abort()
        )
        yield context
        chromium.close()
