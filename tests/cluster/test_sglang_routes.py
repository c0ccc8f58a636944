"""`/generate` in full and the other routes of SGLang's contract, on workers and through the balancer."""

import gzip
import json
import shutil
import socket

import pytest

from pdserve.api.input import limits
from tests.support.cluster import answer, at_once, body, events, in_background, in_room, wait_for, with_variables
from tests.support.hybrids import logprobs
from tests.support.models import Oracle, prompt
from tests.support.needs import cases


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="module")
def cluster(module_servers, tiny, traces):
    launcher = with_variables(SGLANG_TORCH_PROFILER_DIR=traces)
    return module_servers.cluster(tiny, dtype="float32", context_length=16100, launcher=launcher, decode={"dp_size": 2})


@pytest.fixture(autouse=True)
def ends_clean(cluster):
    yield
    cluster.wait_idle()


def meta(cluster, request):
    return cluster.generate(request)["meta_info"]


def test_a_prompts_logprobs_equal_transformers_and_bypass_the_cache(cluster, tiny):
    ids, oracle = prompt(300), Oracle(tiny)
    cluster.generate(body(ids, 1))
    request = body(ids, 3) | {"logprob_start_len": 40, "top_logprobs_num": 2, "token_ids_logprob": [7, 64]}
    result = cluster.generate(request | {"return_text_in_logprobs": True})
    info = result["meta_info"]
    assert (info["cached_tokens"], [token for _, token, _ in info["input_token_logprobs"]]) == (32, ids[40:])
    oracle.assert_prompt_scored(ids, 40, logprobs(result, "input")[1:])
    assert [logprobs(result, "input")[0], info["input_top_logprobs"][0], info["input_token_ids_logprobs"][0]] == [
        None
    ] * 3
    expected = oracle.logprobs(ids[:41], ids[41:] + result["output_ids"])
    tops = info["input_top_logprobs"][1:] + info["output_top_logprobs"]
    assert [[token for _, token, _ in top] for top in tops] == expected.topk(2).indices.tolist()
    asked = info["input_token_ids_logprobs"][1:] + info["output_token_ids_logprobs"]
    assert [row[1] for row in asked] == [
        [pytest.approx(value, abs=1e-3), 64, "a"] for value in expected[:, 64].tolist()
    ]


@pytest.mark.matrix
def test_a_prompt_as_long_as_the_context_can_be_scored(cluster):
    info = meta(cluster, body(prompt(16100), 0) | {"logprob_start_len": 16090})
    assert (len(info["input_token_logprobs"]), info["completion_tokens"]) == (10, 0)


def test_the_two_legs_prompt_logprobs_add_up_to_the_whole_as_routers_merge_them(cluster):
    request = body(prompt(20), 2) | {"logprob_start_len": 0}
    whole = meta(cluster, request)["input_token_logprobs"]
    legs = at_once(lambda leg: meta(leg, in_room(request, cluster.prefill, 1)), [cluster.prefill, cluster.decode])
    assert ([leg["input_token_logprobs"] for leg in legs], len(whole)) == ([whole, []], 20)


def test_each_prompt_of_a_batch_has_its_own_logprob_settings(cluster):
    each = {"return_logprob": [True, False, True], "logprob_start_len": [1, 0, -1], "top_logprobs_num": [0, 1, 3]}
    request = body([prompt(5)] * 3, 0) | each | {"token_ids_logprob": [None, None, [1]], "rid": ["a", "b", "c"]}
    first, second, third = (result["meta_info"] for result in cluster.generate(request))
    assert (len(first["input_token_logprobs"]), first["completion_tokens"], first["id"]) == (4, 0, "a")
    assert ("input_token_logprobs" in second, third["input_token_logprobs"], third["output_top_logprobs"]) == (
        False,
        [],
        [],
    )


@pytest.mark.matrix
def test_events_of_megabytes_pass_whole(cluster):
    request = body(prompt(2000), 3) | {"logprob_start_len": 0, "top_logprobs_num": 128}
    with cluster.lb.stream("/generate", request | {"stream": True}) as response:
        *updates, _ = events(response)
    assert [len(update["meta_info"]["input_top_logprobs"]) for update in updates] == [2000] * 3
    assert updates[-1]["meta_info"]["input_top_logprobs"] == meta(cluster, request)["input_top_logprobs"]


def test_a_stop_pattern_ends_a_stream_and_never_leaks(cluster):
    request = body("x", 50, stream=True, regex="ab[0-9]{3}cd", stop_regex=["z", "b[0-9]+c"], stream_interval=2)
    with cluster.lb.stream("/generate", request) as response:
        *updates, _ = events(response)
    assert [(update["text"], len(update["output_ids"])) for update in updates] == [
        ("a", 1),
        ("a", 3),
        ("a", 5),
        ("a", 6),
    ]
    assert updates[-1]["meta_info"]["finish_reason"] == {"type": "stop", "matched": "b[0-9]+c"}


def test_only_requests_with_one_key_share_the_cache_and_a_flush_empties_it(cluster):
    def reused(**key):
        info = meta(cluster, body(prompt(40, seed=8), 1) | {"data_parallel_rank": 1} | key)
        assert info["dp_rank"] == 1
        return info["cached_tokens"] == 32, info["timings"]["transfer_bytes"] < 40 * 3 * 2 * 2 * 12 * 4

    keys = [{}, {"extra_key": "a"}, {"cache_salt": "a"}]
    assert [reused(**key) for key in keys * 2] == [(False, False)] * 3 + [(True, True)] * 3
    cluster.wait_idle()  # a worker may release a request just after its response
    assert cluster.lb.post("/flush_cache", b"").status_code == 200
    assert reused() == (False, False)


def test_a_busy_worker_flushes_only_once_it_is_idle(cluster):
    waiting = in_background(cluster.prefill.post, "/generate", in_room(body("a") | {"rid": "w"}, cluster.prefill, 2))
    wait_for(lambda: cluster.prefill.metric("requests"))
    assert cluster.prefill.get("/health_generate").status_code == 200
    assert [
        cluster.prefill.get(f"/flush_cache{query}").status_code for query in ("", "?timeout=0.1", "?timeout=x")
    ] == [400] * 3
    flushing = in_background(cluster.prefill.get, "/flush_cache?timeout=60")
    cluster.prefill.post("/abort_request", {"rid": "w"})
    assert (flushing.result().status_code, waiting.result().json()["meta_info"]["finish_reason"]["type"]) == (
        200,
        "abort",
    )


def test_an_abort_ends_its_request_alone_with_what_there_is_so_far(cluster):
    def ask(**fields):
        return {"prompt": "a", "max_tokens": 16000, "ignore_eos": True, "n": 2} | fields

    other = in_background(cluster.lb.post, "/v1/completions", ask())
    with cluster.lb.stream("/v1/completions", ask(stream=True)) as response:
        chunks = events(response)
        assert cluster.lb.post("/abort_request", {"rid": next(chunks)["id"]}).status_code == 200
        *rest, done = chunks
    assert ([chunk["choices"][0]["finish_reason"] for chunk in rest[-2:]], done) == (["abort"] * 2, "[DONE]")
    wait_for(lambda: cluster.decode.metric("requests") == 1 and not cluster.decode.metric("waiting_requests"))
    cluster.lb.post("/abort_request", {"abort_all": True})
    assert [choice["finish_reason"] for choice in other.result().json()["choices"]] == ["abort"] * 2
    assert cluster.lb.metric("lb_retries_total") == 0


def test_workers_describe_themselves_in_both_spellings(cluster, tiny):
    decode = cluster.decode
    wait_for(
        lambda: (
            cluster.generate(body("a", 50))
            and any(state["last_gen_throughput"] for state in decode.get("/server_info").json()["internal_states"])
        )
    )
    info = decode.get("/get_server_info").json()
    assert [info[name] for name in ("model_path", "tokenizer_path", "served_model_name")] == [str(tiny)] * 3
    assert (info["disaggregation_mode"], info["dp_size"], info["tp_size"], "api_key" in info) == ("decode", 2, 1, False)
    assert all(info[name] > 0 for name in ("max_total_tokens", "max_prefill_tokens", "max_running_requests"))
    assert [state["memory_usage"]["token_capacity"] for state in info["internal_states"]] == [
        info["max_total_tokens"]
    ] * 2
    about = decode.get("/model_info").json()
    assert about == decode.get("/get_model_info").json()
    assert (about["is_generation"], about["architectures"]) == (True, ["LlamaForCausalLM"])
    with cluster.lb.stream("/generate", body("a", 16000, stream=True) | {"return_logprob": False}) as response:
        next(stream := events(response))
        loads = decode.get("/v1/loads?include=core").json()
        del stream
    assert loads["aggregate"]["total_tokens"] == sum(rank["num_total_tokens"] for rank in loads["loads"]) > 0


def test_a_health_check_generates_a_token_without_a_peer(cluster):
    for worker in (cluster.prefill, cluster.decode):
        before = worker.metric("generated_tokens_total")
        assert worker.get("/health_generate").status_code == 200
        assert worker.metric("generated_tokens_total") == before + 1


def test_a_profile_stays_within_its_folder_and_ends_after_its_steps(cluster, traces):
    prefill = cluster.prefill
    refused = [prefill.post("/stop_profile", b""), prefill.post("/start_profile", {"output_dir": "../outside"})]
    assert [response.status_code for response in refused] == [400, 400]
    assert prefill.post("/start_profile", {"output_dir": "own", "num_steps": 1}).status_code == 200
    cluster.generate(body("a", 1))
    assert len(list(traces.glob("own/*.trace.json.gz"))) == 1


@pytest.mark.matrix
def test_a_profile_writes_each_ranks_steps_within_its_folder(cluster, traces):
    decode = cluster.decode
    refused = [decode.post("/stop_profile", b""), decode.post("/start_profile", {"output_dir": "../outside"})]
    assert [response.status_code for response in refused] == [400, 400]
    assert [decode.post("/start_profile", {"output_dir": "run"}).status_code for _ in range(2)] == [200, 400]
    cluster.generate(body("a", 6))
    assert decode.get("/stop_profile").status_code == 200
    written = [json.loads(gzip.decompress(path.read_bytes())) for path in traces.glob("run/*.trace.json.gz")]
    steps = [sum(event["name"].startswith("step of") for event in trace["traceEvents"]) for trace in written]
    assert sorted(steps) == [0, 5]


def nested(levels):
    return (
        b'{"text": "a", "sampling_params": {"max_new_tokens": 1}, "x": '
        + b"[" * (levels - 1)
        + b"]" * (levels - 1)
        + b"}"
    )


AT_AND_PAST = {
    "depth": (nested, limits.MAX_DEPTH),
    "n": (lambda n: body("a", 1, n=n), limits.MAX_CHOICES),
    "sequences": (lambda n: body([[1]] * n, 0, n=64), limits.MAX_SEQUENCES // 64),
    "stop strings": (lambda n: body("a", 1, stop=["z"] * n), limits.MAX_STOPS),
    "stop length": (lambda n: body("a", 1, stop="z" * n), limits.MAX_STOP_CHARACTERS),
    "top logprobs": (lambda n: body("a", 1) | {"top_logprobs_num": n}, limits.MAX_TOP_LOGPROBS),
    "logprob ids": (lambda n: body("a", 1) | {"token_ids_logprob": [1] * n}, limits.MAX_LOGPROB_IDS),
    "prompt logprobs": (
        lambda n: body(prompt(n + 1), 1) | {"logprob_start_len": 0, "token_ids_logprob": [1] * 1023},
        limits.MAX_PROMPT_LOGPROBS // 1024,
    ),
    "grammars": (
        lambda n: {"input_ids": [[1]] * n, "sampling_params": [{"regex": str(at)} for at in range(n)]},
        limits.MAX_GRAMMARS,
    ),
}


COSTLY_LIMITS = ["prompt logprobs", "grammars"]


@pytest.mark.parametrize(
    "name", cases(*(name for name in AT_AND_PAST if name not in COSTLY_LIMITS), rest=COSTLY_LIMITS)
)
def test_a_request_at_a_limit_is_served_and_one_past_it_is_refused(cluster, name):
    make, limit = AT_AND_PAST[name]
    assert [cluster.lb.post("/generate", make(size)).status_code for size in (limit, limit + 1)] == [200, 400]


def test_a_reader_that_has_stalled_holds_up_nobody_and_loses_nothing(cluster):
    request = body("slow", 600) | {"top_logprobs_num": 40}  # megabytes of events, more than the sockets hold
    raw = json.dumps(request | {"stream": True}).encode()
    with socket.create_connection(("127.0.0.1", cluster.lb.flags["port"])) as reader:
        reader.sendall(b"POST /generate HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(raw), raw))
        whole = cluster.generate(request)
        cluster.decode.wait_idle()  # its answer is complete, and holds no page
        *updates, done, _ = b"".join(iter(lambda: reader.recv(1 << 20), b"")).split(b"\n\n")
    assert (answer(json.loads(updates[-1][6:])), done) == (answer(whole), b"data: [DONE]")
    assert len(updates) < 300  # it caught up in fewer events


def test_the_flags_that_shape_answers(servers, tiny, tmp_path):
    bare = shutil.copytree(tiny, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    flags = {"tokenizer_path": tiny, "random_seed": 7, "stream_interval": 4, "grammar_backend": "none"}
    flags |= {"incremental_streaming_output": True, "disable_radix_cache": True}
    one, two = [servers.start("serve", model=bare, threads=1, **flags) for _ in range(2)]
    request = body("a prompt of more than one page", 10, temperature=1)
    with one.wait().stream("/generate", request | {"stream": True}) as response:
        *updates, _ = events(response)
    whole, again = two.wait().generate(request), two.generate(request)
    assert [len(logprobs(update)) for update in updates] == [1, 4, 4, 1]
    assert [token for update in updates for token in update["output_ids"]] == whole["output_ids"] != again["output_ids"]
    assert ("".join(update["text"] for update in updates), again["meta_info"]["cached_tokens"]) == (whole["text"], 0)
    assert "--grammar-backend none" in one.post("/generate", body("a", regex="a")).json()["message"]
