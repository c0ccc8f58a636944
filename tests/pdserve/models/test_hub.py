"""Fetching, by the real client from a mirror on loopback."""

import hashlib
import itertools
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

HELD, NEWER = "a" * 40, "b" * 40
FILES = {"config.json": b'{"model_type": "llama"}', "model.safetensors": b"weights", "tokenizer.json": b"{}"}


class Mirror(BaseHTTPRequestHandler):
    """It names a newer commit than the one that it holds. The given statuses answer one request each."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        files = self.server.files
        path = unquote(self.path.partition("?")[0]).replace("/resolve/main/", f"/resolve/{HELD}/")
        listing = [{"type": "file", "path": name, "size": len(data), "oid": HELD} for name, data in files.items()]
        routes = {f"/someone/model/resolve/{HELD}/{name}": data for name, data in files.items()}
        routes[f"/api/models/someone/model/tree/{HELD}"] = json.dumps(listing).encode()
        routes["/api/models/someone/model/revision/main"] = json.dumps({"id": "someone/model", "sha": NEWER}).encode()
        status = 200 if path in routes else 404
        if "/tree/" in path:
            status = next(self.server.listing_statuses, status)
        elif path.endswith("/config.json"):
            status = next(self.server.config_statuses, status)
        body = routes[path] if status == 200 else b""
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound" if HELD in path else "RevisionNotFound")
        if status == 429:
            self.send_header("Retry-After", "3")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", HELD)
        self.end_headers()
        return body


@pytest.fixture
def mirror():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files = dict(FILES)
        server.listing_statuses = iter(())
        server.config_statuses = iter(())
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def fetch(mirror, cache, function="locate_model", arguments="", **variables):
    variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}", "HF_HOME": str(cache), "no_proxy": "*"}
    variables |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
    code = f"""
import time
from pdserve.models.loading import hub
pauses = []
time.sleep, time.monotonic = pauses.append, lambda: sum(pauses)
print(hub.{function}('someone/model', {arguments}))"""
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


def fetched(result):
    assert result.returncode == 0, result.stderr
    folder = Path(result.stdout.strip())
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def error_of(result):
    assert result.returncode
    return result.stderr.splitlines()[-1]


def test_weights_are_fetched_by_the_index_and_no_unused_file_is(mirror, tmp_path):
    shards = ["layers-0.safetensors", "part[1].safetensors", "experts/0.safetensors"]
    index = json.dumps({"weight_map": dict(zip("abc", shards, strict=True))}).encode()
    del mirror.files["model.safetensors"]
    mirror.files |= {"model.safetensors.index.json": index, "tiktoken.model": b"YQ== 0", "tekken.json": b"{}"}
    wanted = {*mirror.files, *shards}
    unused = ["consolidated.safetensors", "model-old.safetensors", "tokenization_kimi.py", "onnx/config.json"]
    mirror.files |= dict.fromkeys([*shards, *unused], b"data")
    assert fetched(fetch(mirror, tmp_path)) == wanted


@pytest.mark.matrix
def test_one_file_of_weights_comes_before_an_index_that_is_out_of_date(mirror, tmp_path):
    mirror.files["model.safetensors.index.json"] = json.dumps({"weight_map": {"a": "gone.safetensors"}}).encode()
    assert "model.safetensors" in fetched(fetch(mirror, tmp_path))


@pytest.mark.parametrize("has_safetensors", [False, pytest.param(True, marks=pytest.mark.matrix)])
def test_a_heads_pickled_weights_are_fetched_only_if_it_has_no_others(mirror, tmp_path, has_safetensors):
    mirror.files["pytorch_model.bin"] = b"pickled"
    if not has_safetensors:
        del mirror.files["model.safetensors"]
    wanted = {"config.json", "model.safetensors" if has_safetensors else "pytorch_model.bin"}
    assert fetched(fetch(mirror, tmp_path, "locate_head", "None, str")) == wanted
    assert fetched(fetch(mirror, tmp_path, "locate_head", "None, str", HF_HUB_OFFLINE="1")) == wanted


def test_a_busy_hub_is_asked_again(mirror, tmp_path):
    mirror.listing_statuses = iter([429, 503])
    mirror.config_statuses = iter([429, 502])
    result = fetch(mirror, tmp_path)
    assert fetched(result) == FILES.keys()
    assert "again in 3 s, since the hub answered 429" in result.stderr


@pytest.mark.matrix
@pytest.mark.parametrize(("status", "arguments"), [(429, ""), (503, "weights=False")])
def test_a_hub_that_stays_busy_is_named(mirror, tmp_path, status, arguments):
    mirror.listing_statuses = itertools.repeat(status)
    assert f"the hub answered {status}, and the cache lacks" in error_of(fetch(mirror, tmp_path, arguments=arguments))


@pytest.mark.matrix
def test_a_listing_that_fails_inside_the_client_gives_no_partial_folder(mirror, tmp_path):
    mirror.listing_statuses = itertools.chain([200], itertools.repeat(503))
    assert "the hub did not send all of its files" in error_of(fetch(mirror, tmp_path, arguments="weights=False"))


@pytest.mark.matrix
def test_a_whole_cache_stands_in_for_a_busy_hub_at_once(mirror, tmp_path):
    online = fetch(mirror, tmp_path)
    mirror.config_statuses = itertools.repeat(503)
    cached = fetch(mirror, tmp_path)
    assert (cached.stdout, "again" in cached.stderr) == (online.stdout, False)


@pytest.mark.matrix
def test_a_bad_revision_is_named(mirror, tmp_path):
    error = error_of(fetch(mirror, tmp_path, arguments="'v9'"))
    assert "has no branch, tag or commit 'v9'" in error
    assert "HF_TOKEN" not in error


@pytest.mark.matrix
def test_offline_the_cache_may_lack_only_files_that_change_nothing(mirror, tmp_path):
    mirror.files |= dict.fromkeys(["all_results.json", "vocab.json", "generation_config.json"], b"{}")
    folder = Path(fetch(mirror, tmp_path).stdout.strip())
    (folder / "vocab.json").unlink()
    (folder / "all_results.json").unlink(missing_ok=True)
    assert fetched(fetch(mirror, tmp_path, HF_HUB_OFFLINE="1")) == {*FILES, "generation_config.json"}
    for name in ("model.safetensors", "generation_config.json"):
        (folder / name).unlink()
        error = error_of(fetch(mirror, tmp_path, HF_HUB_OFFLINE="1"))
        assert name in error
        assert "HF_HUB_OFFLINE is set" in error


@pytest.mark.matrix
@pytest.mark.parametrize(("family", "is_served"), [("bloom", False), ("olmo2", True)])
def test_weights_are_fetched_only_if_the_layers_of_transformers_can_serve_them(mirror, tmp_path, family, is_served):
    mirror.files["config.json"] = json.dumps({"model_type": family, "num_hidden_layers": 2}).encode()
    done = fetch(mirror, tmp_path)
    assert ("attention be replaced" in done.stderr, done.returncode == 0) == (not is_served, is_served), done.stderr
    assert bool(list(tmp_path.rglob("model.safetensors"))) == is_served
