"""SGLang's two routers drive our workers, and answer as `pdserve serve` does."""

import json
import sys

import jsonschema
import numpy as np
import openai
import pytest

from pdserve.api.routes.response import BACKLOG_STEPS
from tests.support import answers
from tests.support.cluster import at_once, body, events, free_port, wait_for
from tests.support.models import prompt
from tests.support.needs import cases

KINDS = ("rust", "mini")
SEEDED = {"temperature": 0.75, "top_p": 0.875}  # the Rust router rounds these to float32
SCORED = {"logprob_start_len": 3, "top_logprobs_num": 2, "token_ids_logprob": [5, 7], "return_text_in_logprobs": True}
SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["celsius", "kelvin"]}, "exact": {"type": "boolean"}},
    "required": ["unit", "exact"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "measure", "parameters": SCHEMA, "strict": True}}]
VARYING = answers.VARYING | answers.PER_ANSWER
NO_BLANK_LINES = dict.fromkeys(("197", "198", "201"), -50)  # tabs and line breaks, on which the random model dwells


def start_router(servers, kind, prefill, decode, **flags):
    words = ["--pd-disaggregation", "--prefill", prefill.url, prefill.flags["bootstrap_port"], "--decode", decode.url]
    flags |= {"host": "127.0.0.1", "prometheus_host": "127.0.0.1", "prometheus_port": free_port()}
    flags |= {"mini_lb": True} if kind == "mini" else {"policy": "power_of_two", "worker_startup_check_interval": 1}
    router = servers.start("sglang_router.launch_router", *words, launcher=[sys.executable, "-m"], **flags).wait()
    if kind == "rust":
        wait_for(lambda: router.get("/readiness").status_code == 200)
    return router


def start_workers(servers, model, **flags):
    started = [servers.start(role, model=model, threads=1, **flags) for role in ("prefill", "decode")]
    return [worker.wait() for worker in started]


@pytest.fixture(scope="module")
def workers(module_servers, tiny):
    return start_workers(module_servers, tiny)


@pytest.fixture(scope="module")
def routers(module_servers, workers):
    return {kind: start_router(module_servers, kind, *workers) for kind in KINDS}


@pytest.fixture(params=KINDS)
def router(request, routers, workers):
    yield routers[request.param]
    for worker in workers:
        worker.wait_idle()


def steady(value):
    """Less what differs from one run to the next. The Rust router misreads the last bit of some float64s."""
    if isinstance(value, float):
        return np.float32(value)
    if isinstance(value, dict):
        return {name: steady(item) for name, item in value.items() if name not in VARYING}
    return list(map(steady, value)) if isinstance(value, list) else value


def ask(server, path, content):
    """The answer. Of a stream, the events of each choice in turn."""
    response = server.post(path, content)
    assert response.status_code == 200, response.text
    if not content.get("stream"):
        return steady(response.json())
    *sent, done = events(response)
    assert done == "[DONE]"
    return sorted(steady(sent), key=lambda event: (event.get("choices") or [event])[0].get("index", 0))


def completion(given, **fields):
    return "/v1/completions", {"model": "tiny", "prompt": given, "max_tokens": 8, "temperature": 0} | fields


def chat(**fields):
    messages = [{"role": "user", "content": [{"type": "text", "text": "How warm is it?"}]}]
    return "/v1/chat/completions", {"model": "tiny", "messages": messages, "max_tokens": 8, "temperature": 0} | fields


BATCH = [prompt(length) for length in (5, 16, 41)]
REQUESTS = {
    "text": ("/generate", {"text": "Once upon a time", "sampling_params": {"temperature": 0, "max_new_tokens": 8}}),
    "defaults": ("/generate", {"text": "Once", "sampling_params": {"sampling_seed": 1, "max_new_tokens": 8}}),
    "output logprobs": ("/generate", body(prompt(40)) | {"top_logprobs_num": 3}),
    "prompt logprobs": ("/generate", body(prompt(40)) | SCORED),
    "prompt logprobs alone": ("/generate", body(prompt(40), 0) | {"logprob_start_len": 0}),
    "no tokens": ("/generate", body(prompt(40), 0)),
    "one token": ("/generate", body(prompt(40), 1)),
    "batch": ("/generate", body(BATCH) | SCORED),
    "batch of one": ("/generate", body(BATCH[:1]) | SCORED),
    "choices": ("/generate", body(prompt(40), n=3, sampling_seed=1, **SEEDED) | SCORED),
    "batch of choices": ("/generate", body(BATCH, n=2, sampling_seed=1, **SEEDED)),
    "penalties": ("/generate", body(prompt(20), frequency_penalty=1.5, repetition_penalty=1.25, stop=["e", "t"])),
    "regex": ("/generate", body("Digits: ", 20, regex="[0-9]{3}-[a-f]{4}")),
    "schema": ("/generate", body("JSON: ", 60, json_schema=json.dumps(SCHEMA))),
    "completion": completion("Once upon a time", logprobs=2, logit_bias={"7": 4}),
    "completion defaults": ("/v1/completions", {"model": "tiny", "prompt": "Once", "seed": 1}),
    "completion echo": completion("Once upon a time", echo=True, logprobs=1),
    "completion batch": completion(["One", "Two and", "Three or more"], n=2, seed=1, **SEEDED),
    "chat": chat(logprobs=True, top_logprobs=2),
    "chat choices": chat(n=3, seed=1, **SEEDED),
    "chat schema": chat(
        max_tokens=60, response_format={"type": "json_schema", "json_schema": {"name": "heat", "schema": SCHEMA}}
    ),
    "chat tool": chat(
        max_tokens=200, logit_bias=NO_BLANK_LINES, tools=TOOLS, tool_choice="required", parallel_tool_calls=False
    ),
}


QUICK = ("text", "prompt logprobs", "no tokens", "batch of choices", "schema", "completion echo", "chat", "chat tool")


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", cases(*QUICK, rest=[name for name in REQUESTS if name not in QUICK]))
def test_answers_equal_those_of_one_worker(router, colocated, name, stream):
    path, content = REQUESTS[name]
    content = content | {"stream": stream}
    if stream and path != "/generate":
        content["stream_options"] = {"include_usage": True}
    if stream and content.get("max_tokens", 0) > BACKLOG_STEPS:
        # A worker that falls this far behind its engine puts several tokens in an event, so only the sums must agree.
        assert steady(answers.result(router, path, content)) == steady(answers.result(colocated, path, content))
    else:
        assert ask(router, path, content) == ask(colocated, path, content)


def test_a_required_tool_is_called_with_valid_arguments(router):
    (choice,) = ask(router, *REQUESTS["chat tool"])["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "measure")
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)


@pytest.mark.parametrize("name", ["text batch", "settings for each", "token ids"])
def test_mini_lb_passes_on_the_bodies_that_the_rust_router_cannot_read(routers, colocated, name):
    path, content = {
        "text batch": ("/generate", body("") | {"text": ["One", "Two and"]}),
        "settings for each": (
            "/generate",
            body(BATCH) | {"sampling_params": [body("", n)["sampling_params"] for n in (0, 1, 9)]},
        ),
        "token ids": completion(BATCH, echo=True, logprobs=1),
    }[name]
    assert ask(routers["mini"], path, content) == ask(colocated, path, content)


def test_events_over_64_kb_pass_whole(router, colocated):
    content = body(prompt(600), 3, stream=True) | SCORED
    assert max(map(len, router.post("/generate", content).content.splitlines())) > 1 << 16
    assert ask(router, "/generate", content) == ask(colocated, "/generate", content)


def test_requests_at_once_get_their_own_answers(router, colocated):
    contents = [body(prompt(10 + 7 * at), 12, stream=at % 2 == 0) for at in range(16)]
    results = at_once(lambda content: ask(router, "/generate", content), contents)
    assert results == [ask(colocated, "/generate", content) for content in contents]


@pytest.mark.parametrize(
    ("path", "content", "cause"),
    [
        ("/generate", body([1, 9999]), "outside the vocabulary"),
        ("/generate", body("Once", regex="("), "the regex is invalid"),
        (*chat(max_tokens=99999), "can never fit"),
    ],
)
def test_a_bad_request_is_a_400_with_its_cause(router, path, content, cause):
    response = router.post(path, content)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_a_refused_stream_is_an_error_to_the_openai_client(router):
    client = openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0)
    with client, pytest.raises(openai.APIError) as raised:
        list(client.chat.completions.create(**chat(max_tokens=99999, stream=True)[1]))
    assert "can never fit" in str(raised.value.body)


def test_a_client_that_leaves_stops_the_work(router, workers):
    before = workers[1].metric("generated_tokens_total")
    with router.stream(*completion("Once", max_tokens=16000, ignore_eos=True, stream=True)) as response:
        next(events(response))
    workers[1].wait_idle()
    assert workers[1].metric("generated_tokens_total") - before < 15000


def test_the_model_is_described(router, tiny):
    assert router.get("/get_model_info").json()["model_path"] == str(tiny)
    assert [model["id"] for model in router.get("/v1/models").json()["data"]] == [str(tiny)]
    assert router.get("/health_generate").status_code == 200


def test_flush_cache_reaches_both_workers(router, workers):
    def cached():
        meta = router.generate(body(prompt(70, seed=1)))["meta_info"]
        for worker in workers:
            worker.wait_idle()
        return meta["cached_tokens"], meta["timings"]["transfer_bytes"]

    flushed = []
    for _ in range(2):
        assert router.post("/flush_cache", {}).status_code == 200
        flushed.append(cached())
    assert flushed[0] == flushed[1] != cached()
    assert flushed[1][0] == 0


def test_mini_lb_gathers_the_server_info(routers):
    info = routers["mini"].get("/get_server_info").json()
    assert [info[role][0]["disaggregation_mode"] for role in ("prefill", "decode")] == ["prefill", "decode"]
    assert info["internal_states"][0]["memory_usage"]["token_capacity"] == info["decode"][0]["max_total_tokens"]


def test_the_rust_router_reads_the_server_info(routers, tiny):
    """One field of a wrong type would make it drop them all, and carry on."""
    found = routers["rust"].get("/workers").json()["workers"]
    assert sorted(worker["metadata"]["disaggregation_mode"] for worker in found) == ["decode", "prefill"]
    assert {(w["model_id"], w["metadata"]["tp_size"], w["is_healthy"]) for w in found} == {(str(tiny), "1", True)}


def test_the_rust_router_reads_the_load(routers, workers):
    with routers["rust"].stream(*completion("a" * 100, max_tokens=16000, ignore_eos=True, stream=True)) as response:
        next(reading := events(response))
        loads = {row["worker"]: row["load"] for row in routers["rust"].get("/get_loads").json()["workers"]}
        reading.close()
    assert loads[workers[1].url] >= 100
    workers[1].wait_idle()


@pytest.mark.matrix
def test_the_rust_router_drives_workers_that_have_an_api_key(servers, tiny, colocated):
    router = start_router(servers, "rust", *start_workers(servers, tiny, api_key="sesame"), api_key="sesame")
    path, content = REQUESTS["chat"]
    assert ask(router, path, content) == ask(colocated, path, content)
    found = router.get("/workers").json()["workers"]
    assert sorted(worker["metadata"]["disaggregation_mode"] for worker in found) == ["decode", "prefill"]
    assert [row["load"] >= 0 for row in router.get("/get_loads").json()["workers"]] == [True, True]


@pytest.mark.matrix
def test_the_rust_router_uses_every_data_parallel_rank(servers, tiny, colocated):
    """Never add --dp-aware: the router then posts to `http://HOST:PORT@RANK`, which is the host 0.0.0.RANK."""
    workers = start_workers(servers, tiny, dp_size=2)
    router = start_router(servers, "rust", *workers)
    contents = [body(prompt(10 + at), 30) for at in range(24)]
    results = at_once(router.generate, contents)
    assert steady(results) == [steady(colocated.generate(content)) for content in contents]
    assert {result["meta_info"]["dp_rank"] for result in results} == {0, 1}
    for worker in workers:
        worker.wait_idle()
