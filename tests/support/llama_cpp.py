"""llama.cpp's real programs. A test that calls one skips if they are not installed."""

import json
import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import gguf
import httpx2
import pytest
import torch

from tests.support.commands import wait_for

FOLDER = Path(os.environ.get("LLAMA_CPP_BIN") or Path(__file__).parents[2] / ".llama-cpp/bin").resolve()
ON_ONE_CORE = ("-t", "1", "--device", "none", "--offline")


def program(name):
    if not (FOLDER / name).exists():
        pytest.skip("llama.cpp is not installed; `make llama-cpp` installs it")
    return FOLDER / name


def run(name, *arguments, text=""):
    done = subprocess.run([program(name), *map(str, arguments)], input=text.encode(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout


def tokenize(model, text, *flags):
    return json.loads(run("llama-tokenize", "-m", model, "--stdin", "--ids", "--no-escape", *flags, text=text))


def logits(model, text):
    """The text's ids, and the logits after each."""
    run("llama-results", "-m", model, "-p", text, "--no-escape", "-o", "logits.gguf", *ON_ONE_CORE)
    found = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader("logits.gguf").tensors}
    return found["tokens"].long(), found["logits"].view(len(found["tokens"]), -1)


@contextmanager
def chat(model):
    """A function from a request for a reply to the server's answer."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program("llama-server"), "-m", model, "--host", "127.0.0.1", "--port", str(port), *ON_ONE_CORE]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):

        def is_ready():
            assert server.poll() is None
            try:
                return client.get("/health").status_code == 200
            except httpx2.ConnectError:
                return False

        try:
            wait_for(is_ready)
            yield lambda **request: client.post("/v1/chat/completions", json=request).raise_for_status().json()
        finally:
            server.kill()
