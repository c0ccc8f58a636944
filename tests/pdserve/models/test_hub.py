"""Fetching, by the real client from a mirror on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

HELD, NEWER = "a" * 40, "b" * 40
FILES = {"config.json": b'{"model_type": "llama"}', "model.safetensors": b"weights", "tokenizer.json": b"{}"}


class Mirror(BaseHTTPRequestHandler):
    """It names a newer commit than the one that it holds."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        files, path = self.server.files, self.path.partition("?")[0].replace("/resolve/main/", f"/resolve/{HELD}/")
        listing = [{"type": "file", "path": name, "size": len(data), "oid": HELD} for name, data in files.items()]
        routes = {f"/someone/model/resolve/{HELD}/{name}": data for name, data in files.items()}
        routes[f"/api/models/someone/model/tree/{HELD}"] = json.dumps(listing).encode()
        routes["/api/models/someone/model/revision/main"] = json.dumps({"id": "someone/model", "sha": NEWER}).encode()
        body = routes.get(path, b"")
        self.send_response(200 if path in routes else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", HELD)
        self.end_headers()
        return body


@pytest.fixture
def mirror():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files = dict(FILES)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def fetch(mirror, cache, function="locate_model", **variables):
    variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}", "HF_HOME": str(cache), "no_proxy": "*"}
    code = f"from pdserve.models.loading import hub; print(hub.{function}('someone/model'))"
    return subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        ("locate_model", "model.safetensors"),
        pytest.param("locate_tokenizer", "tokenizer.json", marks=pytest.mark.matrix),
    ],
)
def test_files_come_from_the_commit_that_is_served_and_then_from_the_cache(mirror, tmp_path, function, wanted):
    online = fetch(mirror, tmp_path, function)
    assert online.returncode == 0, online.stderr
    assert Path(online.stdout.strip(), wanted).read_bytes() == FILES[wanted]
    assert fetch(mirror, tmp_path, function, HF_HUB_OFFLINE="1").stdout == online.stdout


def test_an_unsupported_format_is_refused_before_its_weights_are_fetched(mirror, tmp_path):
    mirror.files["hf_quant_config.json"] = json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}).encode()
    assert "'W4A8_AWQ'" in fetch(mirror, tmp_path).stderr
    assert not list(tmp_path.rglob("*.safetensors"))
