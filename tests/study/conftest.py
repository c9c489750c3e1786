import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from openllm.study.teachers import remote

HARBOUR = """# Harbour rules

The gate of the harbour opens at 6 in the morning. Boats pay a fee of 12 crowns for each night.

Dogs on the pier must wear a red collar. The keeper of the lighthouse is called Oda.

## Fuel

Diesel is sold on Tuesday behind the old mill. A spill of 5 litres must be told to the warden.
"""


@pytest.fixture
def documents():
    Path("zebra-papers").mkdir()
    Path("zebra-papers/walrus-rules.md").write_text(HARBOUR)
    return Path("zebra-papers").resolve()


@pytest.fixture(scope="session")
def chat_base(families):
    return families("llama-long")


@pytest.fixture
def address(monkeypatch):
    """An OpenAI-style server whose `script` gives a request's status and body, or None for a plain question."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(request | {"key": self.headers["Authorization"], "path": self.path})
            fields = dict(line.split(": ", 1) for line in request["messages"][-1]["content"].splitlines())
            words = fields.get("Text", f"{fields.get('Word')} matter in {fields['Topic']}").replace(
                fields.get("Answer", "~"), ""
            )
            reply = {"choices": [{"message": {"content": f"Tell me: {words.rstrip('.')}?"}}]}
            status, body = server.script(request) or (200, json.dumps(reply))
            self.send_response(status)
            self.send_header("Location", f"{server.url}/elsewhere")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    monkeypatch.setattr(remote, "PAUSES", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.script, server.url = [], lambda _: None, f"http://127.0.0.1:{server.server_port}/v1"
        server.handle_error = lambda *_: None  # a client that has given up closes its other connections
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
