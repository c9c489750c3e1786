"""The job against the real Hub, for a person with a write token. It makes one private repo, and deletes it.

    OPENLLM_REAL_HUB_TOKEN=hf_... pytest tests/hub/test_real_hub.py

The same steps always run against the loopback Hub.
"""

import json
import os
import shutil
import uuid
from pathlib import Path

import pytest
from huggingface_hub import HfApi

TOKEN_VARIABLE = "OPENLLM_REAL_HUB_TOKEN"
needs_token = pytest.mark.skipif(not os.environ.get(TOKEN_VARIABLE), reason=f"{TOKEN_VARIABLE} is not set")


@pytest.fixture(params=["loopback", pytest.param("real", marks=needs_token)])
def api(request, hub, monkeypatch):
    """A client of that Hub. Processes that the test starts use it too."""
    endpoint, token = hub.url, "write-alice"
    if request.param == "real":
        endpoint, token = "https://huggingface.co", os.environ[TOKEN_VARIABLE]
        monkeypatch.delenv("HF_HUB_DISABLE_XET")
        monkeypatch.delenv("OPENLLM_HUB_PATIENCE_SECONDS")
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setenv("HF_TOKEN", token)
    return HfApi(endpoint, token)


@pytest.fixture
def repo_id(api):
    repo_id = f"{api.whoami()['name']}/openllm-test-{uuid.uuid4().hex[:12]}"
    yield repo_id
    api.delete_repo(repo_id, missing_ok=True)
    assert not api.repo_exists(repo_id)


def test_a_run_is_published_and_goes_on_from_the_hub_alone(cli, job, api, repo_id):
    def run(*arguments):
        process = cli.spawn(*arguments, "--output", "run", HF_HOME=str(Path("home").resolve()), HF_ASSETS_CACHE="home")
        assert process.wait(600) == 0, process.log.read_text()
        assert "did not reach the Hub" not in process.log.read_text()
        published = Path(api.hf_hub_download(repo_id, "model.safetensors", force_download=True))
        assert published.read_bytes() == Path("run/model/model.safetensors").read_bytes()
        return process.log.read_text()

    run("train", *job, "--push-to", repo_id)
    shutil.rmtree("run")
    shutil.rmtree("home")
    assert "Resuming from step 12" in run("resume", repo_id, "--steps", 18)

    assert api.model_info(repo_id).private
    on_branch = api.list_repo_files(repo_id, revision="checkpoints")
    assert {name.split("/")[0] for name in on_branch if "/" in name} == {"step-00000018"}
    assert len(api.list_repo_commits(repo_id, revision="checkpoints")) <= 2
    marker = Path(api.hf_hub_download(repo_id, "run.json", revision="checkpoints"))
    assert json.loads(marker.read_text())["state"] == "completed"
