"""Real workers with unequal pools and context lengths behind one balancer."""

import json

import pytest

from router.workers.capacity import MinCapacity, min_capacity_from_refusal
from router.workers.load import WorkerLoad
from tests.support.agent_apis import MESSAGES, RESPONSES, ask, essence
from tests.support.cluster import answer, at_once, body, events, http, wait_for
from tests.support.models import prompt

SMALL, LARGE = 128, 320


@pytest.fixture(scope="module")
def workers(module_servers, tiny):
    """The small decode worker has a small pool, and the small prefill worker a short context."""
    sizes = [
        ("prefill", {"context_length": SMALL}),
        ("decode", {"context_length": LARGE, "max_total_tokens": SMALL}),
        ("decode", {"context_length": LARGE}),
    ]
    started = [module_servers.start(role, model=tiny, threads=1, **flags) for role, flags in sizes]
    return [worker.wait() for worker in started]


@pytest.fixture(scope="module")
def lb(module_servers, workers):
    prefill, *decodes = (worker.url for worker in workers)
    return module_servers.start("lb", "--prefill", prefill, "--decode", *decodes, policy="round_robin").wait()


@pytest.mark.parametrize(
    "request_body",
    [body(prompt(20), 200), body(prompt(200)), body("a" * 100, 60), body("a" * 200)],
    ids=["a long answer", "a long prompt", "text that seems to fit", "text that no prefill worker holds"],
)
def test_a_request_that_some_worker_can_hold_is_served_every_time(lb, colocated, request_body):
    expected = answer(colocated.generate(request_body))
    assert [answer(lb.generate(request_body)) for _ in range(3)] == [expected] * 3


@pytest.mark.parametrize("request_body", [body(prompt(400)), body("a", 400), body("a" * 100_000), body("a", top_p=9)])
def test_a_request_that_no_worker_can_serve_gets_its_400(lb, request_body):
    assert [lb.post("/generate", request_body).status_code for _ in range(2)] == [400, 400]


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_without_a_limit_is_not_cut_short_by_a_small_worker(lb, workers, stream):
    def text_and_usage():
        if not stream:
            whole = lb.post("/v1/chat/completions", content).json()
            return whole["choices"][0]["message"]["content"], whole["usage"]["total_tokens"]
        with lb.stream("/v1/chat/completions", content | {"stream_options": {"include_usage": True}}) as response:
            *chunks, last, _ = events(response)
        assert json.dumps(chunks).count('"finish_reason": "length"') == 1
        return "".join(c["choices"][0]["delta"].get("content") or "" for c in chunks), last["usage"]["total_tokens"]

    content = {"messages": [{"role": "user", "content": "hi"}], "ignore_eos": True, "seed": 1, "stream": stream}
    before = lb.metric("lb_requeues_total")
    results = {text_and_usage() for _ in range(3)}
    assert [total for _, total in results] == [LARGE]
    assert lb.metric("lb_requeues_total") > before  # so the small worker had its turn


@pytest.mark.parametrize(("path", "stream"), [(MESSAGES, True), (RESPONSES, False)])
def test_a_limit_that_workers_cut_to_fit_is_reached_on_a_larger_one(lb, path, stream):
    turns = [{"role": "user", "content": "a" * 60}]  # which the balancer takes for a quarter of its tokens
    content = {"messages": turns, "max_tokens": 90} if path == MESSAGES else {"input": turns, "max_output_tokens": 90}
    before = lb.metric("lb_requeues_total")
    answers = [ask(lb, path, content | {"ignore_eos": True, "seed": 1, "stream": stream}) for _ in range(2)]
    assert [each["usage"]["output_tokens"] for each in answers] == [90, 90]
    assert essence(answers[0]) == essence(answers[1])
    assert lb.metric("lb_requeues_total") > before


def test_what_only_an_absent_worker_can_hold_gets_a_503_and_what_none_can_a_400(servers, workers):
    """This holds the balancer to the words in which real workers refuse a request for its size."""
    prefill, small, large = (worker.url for worker in workers)
    lb = servers.start("lb", "--prefill", prefill, "--decode", small, large, strict_roles=True).wait()
    wait_for(lambda: all(entry["is_healthy"] for entry in lb.get("/workers").json()["workers"]))
    (entry,) = (entry for entry in lb.get("/workers").json()["workers"] if entry["url"] == large)
    assert http.delete(f"{lb.url}/workers/{entry['id']}").status_code == 202
    bodies = [body(prompt(20), 200), body("a" * 100, 60), body(prompt(20), 400), body("a" * 100_000), body("a")]
    statuses = at_once(lambda content: lb.post("/generate", content).status_code, bodies)
    assert statuses == [503, 503, 400, 400, 200]


@pytest.mark.parametrize("too_long", ["a" * 100_000, [1] * 100_000], ids=["text", "ids"])
def test_the_balancer_understands_a_refusal_that_counts_no_tokens(lb, too_long):
    message = lb.post("/generate", body(too_long)).json()["error"]["message"]
    assert min_capacity_from_refusal(message, None, WorkerLoad()) == MinCapacity(LARGE + 1, LARGE + 1)
