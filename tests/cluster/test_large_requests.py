"""Large requests, and their neighbours, on one worker and through a pair."""

import json

import pytest

from pdserve.api.routes.response import SLICE_BYTES
from tests.support.cluster import answer, body, events, wait_for
from tests.support.models import VOCAB
from tests.support.needs import cases

SCORED = {"top_logprobs_num": 128, "token_ids_logprob": [token % VOCAB for token in range(1024)]}
PLACES = 8


@pytest.fixture(scope="module")
def cluster(module_servers, tiny):
    return module_servers.cluster(tiny, max_running_requests=PLACES, max_queued_requests=100)


@pytest.fixture(params=["one worker", "a pair"])
def entry(request, cluster, colocated):
    """The server that takes requests, and the worker that decodes them."""
    yield (colocated, colocated) if request.param == "one worker" else (cluster.lb, cluster.decode)
    colocated.wait_idle()
    cluster.wait_idle()


def test_a_product_past_the_bound_is_refused_before_any_work(entry):
    server, worker = entry
    before = worker.metric("generated_tokens_total")
    response = server.post("/generate", body("a", 150, n=64) | SCORED)
    assert (response.status_code, worker.metric("generated_tokens_total")) == (400, before)
    assert "choices times new tokens times the logprobs of each token" in response.json()["message"]


def test_an_answer_that_is_sent_in_parts_equals_its_choices_asked_for_alone(entry):
    server, _ = entry
    response = server.post("/generate", body([[1], [2], [3]], 30) | SCORED)
    assert len(response.content) > 2 * SLICE_BYTES
    for token, result in enumerate(response.json(), 1):
        alone = server.generate(body([token], 30) | SCORED)
        assert answer(result) == answer(alone)
        for name in ("output_top_logprobs", "output_token_ids_logprobs"):
            assert result["meta_info"][name] == alone["meta_info"][name]


def test_a_stream_that_repeats_its_past_is_linear_in_its_tokens(colocated):
    request = body("a", 100) | SCORED
    whole = colocated.post("/generate", request)
    with colocated.stream("/generate", request | {"stream": True}) as response:
        *updates, _ = events(response)
    assert updates[-1]["meta_info"]["output_top_logprobs"] == whole.json()["meta_info"]["output_top_logprobs"]
    assert sum(len(json.dumps(update)) for update in updates) < 5 * len(whole.content)


@pytest.mark.parametrize(
    "large", cases(body("a", 8000, n=128), rest=[body([[1]] * 200, 8000)]), ids=["choices", "prompts"]
)
def test_a_newcomer_is_answered_while_one_request_would_fill_the_batch(entry, large):
    server, worker = entry
    small = body("hello", 4)
    alone = server.generate(small)
    with server.stream("/generate", large | {"stream": True}) as response:
        updates = events(response)
        next(updates)
        before = worker.metric("generated_tokens_total")
        wait_for(lambda: worker.metric("generated_tokens_total") > before + 1000)
        assert answer(server.generate(small)) == answer(alone)
        assert worker.metric("generated_tokens_total") < before + 8000 * PLACES, "it waited for a choice to end"


def test_choices_that_gave_way_to_newcomers_answer_as_they_do_alone(cluster):
    large = body("a", 200, n=PLACES + 2, temperature=1, sampling_seed=3)
    alone = [answer(result) for result in cluster.generate(large)]
    before = cluster.decode.metric("preemptions_total")
    with cluster.lb.stream("/generate", large | {"stream": True}) as response:
        updates = events(response)
        first = next(updates)
        for _ in range(3):
            cluster.generate(body("hello", 4))
        last = {update["index"]: update for update in [first, *updates][:-1]}
    assert [answer(last[index]) for index in range(PLACES + 2)] == alone
    assert cluster.decode.metric("preemptions_total") > before
