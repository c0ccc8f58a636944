"""Requests that Schemathesis draws from the OpenAPI document, valid or not, get no 5xx and log no traceback.

None can make a worker contact a host: `pdserve serve` ignores bootstrap fields, and the balancer drops them.
The balancer's own routes, which take URLs, are not in the document.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support.cluster import with_variables
from tests.support.needs import cases

GENERATING = ("/generate", "/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses")
RELAYED = "^/(generate|(de)?tokenize|v1/.*|health.*|readiness|.*_info|get_load|metrics|flush_cache|abort_request)$"
SMALL = {"context_length": 128, "max_total_tokens": 4096, "tool_call_parser": "hermes"}

LONG_RUN_SECONDS = 1800  # 300 examples take ten minutes when other tests share two cores

pytestmark = pytest.mark.parametrize(
    "extent", cases(("fuzzing", 8), rest=[("coverage,fuzzing", 300)]), ids=lambda extent: str(extent[1])
)


def fuzz(server, folder, phases, examples, *words):
    answers = folder / "answers"
    variables = {
        "SCHEMATHESIS_HOOKS": Path(__file__).with_name("fuzzing_hooks.py"),
        "ANSWERS": answers,
        "no_proxy": "*",
    }
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", *words]
    command += [f"--phases={phases}", f"--max-examples={examples}", "--seed=1", "--checks=not_a_server_error"]
    command += ["--suppress-health-check=all", "--generation-database=none", "--no-shrink", "--request-timeout=120"]
    run = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    counts = Counter(tuple(json.loads(line)) for line in answers.read_text().splitlines())
    print(sorted(counts.items()))
    assert max(status for _, status in counts) < 500
    for path in GENERATING:
        assert counts[path, 200] > counts[path, 400] / 4 > 0


@pytest.mark.matrix
@pytest.mark.timeout(LONG_RUN_SECONDS)
def test_a_worker_survives_generated_requests(servers, tiny, tmp_path, extent):
    launcher = with_variables(SGLANG_TORCH_PROFILER_DIR=tmp_path)
    worker = servers.start("serve", model=tiny, threads=1, launcher=launcher, **SMALL).wait()
    fuzz(worker, tmp_path, *extent)
    worker.wait_idle()
    assert worker.metric("generated_tokens_total") > extent[1]


@pytest.mark.timeout(LONG_RUN_SECONDS)
def test_a_cluster_survives_generated_requests(servers, tiny, tmp_path, extent):
    cluster = servers.cluster(tiny, **SMALL)
    fuzz(cluster.lb, tmp_path, *extent, f"--include-path-regex={RELAYED}")
    cluster.wait_idle()
    assert cluster.decode.metric("generated_tokens_total") > extent[1]
