"""openai-agents, LangChain and LiteLLM, from the environment that `make test-all` sets up for them, against a cluster.

The programs are in `agents/`. The model is small, so each makes it call the tool, and leaves the second step to it.
"""

import functools
import json
import subprocess
from pathlib import Path

import pytest

from tests.support.cluster import DEFAULT
from tests.support.needs import need

pytestmark = pytest.mark.matrix

PYTHON = Path(__file__).parents[2] / ".venv/agents/bin/python"
MAIN = Path(__file__).parent / "agents/main.py"
KEY = "a-secret-key"
# The whole environment, so that no key, proxy or tracing of the developer's reaches the clients.
OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_MODE": "PRODUCTION",  # or it reads the nearest .env file
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "HF_HUB_OFFLINE": "1",
}
WAYS = {
    "openai_agents": ["chat", "responses", "previous_response_id"],
    "langchain": ["chat", "responses", "previous_response_id", "messages"],
    "litellm": ["openai", "hosted_vllm", "anthropic", "responses"],
}


@pytest.fixture(scope="module")
def outcomes(module_servers, smol, tmp_path_factory):
    """Gives the outcomes of one way, whole and streamed. Imports are slow, so a client runs all its ways at once."""
    need(PYTHON.exists(), "the agents' environment, which `make test-all` sets up")
    cluster = module_servers.cluster(smol, api_key=KEY, max_total_tokens=16384, speculative_algorithm=DEFAULT)
    variables = OFFLINE | {"HOME": tmp_path_factory.mktemp("home"), "SERVER_URL": cluster.lb.url, "SERVER_KEY": KEY}

    @functools.cache
    def run(client):
        command = [PYTHON, MAIN, f"with_{client}"]
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=400)

    def of_way(client, way):
        done = run(client)
        assert done.returncode == 0, done.stdout + done.stderr
        report = json.loads(done.stdout.splitlines()[-1])
        assert report["other_hosts"] == []
        for outcome in report["outcomes"][way]:
            assert "error" not in outcome, outcome["error"]
        cluster.wait_idle()
        return report["outcomes"][way]

    return of_way


@pytest.mark.parametrize(("client", "way"), [(client, way) for client, ways in WAYS.items() for way in ways])
def test_a_client_runs_the_called_tool_and_the_model_answers_with_its_result(outcomes, client, way):
    whole, streamed = outcomes(client, way)
    assert whole["cities"] == ["Paris"]
    assert "17 degrees" in whole["answer"]  # which only the tool's result says
    assert streamed == whole


@pytest.mark.parametrize("way", WAYS["litellm"])
def test_litellm_recognizes_a_prompt_beyond_the_context(outcomes, way):
    whole, streamed = outcomes("litellm", f"{way} overflow")
    assert whole["answer"] == streamed["answer"] == ["ContextWindowExceededError"] * 2
