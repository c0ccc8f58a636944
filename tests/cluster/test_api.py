"""The routes, through a cluster of the tiny model."""

import json

import openai
import pytest
from transformers import AutoTokenizer

from tests.support.cluster import answer, at_once, body, events, http, in_background, in_room, wait_for
from tests.support.models import END, VOCAB, prompt

HELLO = [{"role": "user", "content": "Hello"}]
LETTERS = {str(token): 30 for token in range(64, 90)}  # keeps the random model to a to z


@pytest.fixture(scope="module")
def cluster(module_servers, tiny):
    return module_servers.cluster(
        tiny,
        context_length=16000,
        prefill={"page_size": 8, "chunked_prefill_size": 50, "max_total_tokens": 15000},
        decode={"max_total_tokens": 20000},
    )


@pytest.fixture(autouse=True)
def ends_clean(cluster):
    yield
    cluster.wait_idle()
    assert cluster.decode.metric("prefill_tokens_total") == 0


@pytest.fixture
def client(cluster):
    return openai.OpenAI(base_url=f"{cluster.lb.url}/v1", api_key="none", max_retries=0)


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 1.2, "sampling_seed": -3},
        {"temperature": 0.8, "sampling_seed": 4, "top_k": 20, "top_p": 0.8, "min_p": 0.05},
        {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "presence_penalty": 0.5, "logit_bias": {"9": 3}},
    ],
)
def test_answers_equal_the_colocated_servers_across_unequal_pages_and_chunks(cluster, colocated, sampling):
    bodies = [body(prompt(length), 30, **sampling) for length in (1, 7, 8, 9, 16, 17, 49, 50, 51, 700)]
    assert list(map(answer, at_once(cluster.generate, bodies))) == [answer(colocated.generate(b)) for b in bodies]


def test_a_pair_on_one_machine_uses_shared_memory_and_only_missing_pages_cross(cluster):
    redone = cluster.decode.metric("recomputed_tokens_total")
    first, second = (cluster.generate(body(prompt(100, seed=9)))["meta_info"] for _ in range(2))
    assert cluster.decode.metric("recomputed_tokens_total") == redone
    token_bytes = 3 * 2 * 2 * 12 * 2
    assert (first["cached_tokens"], first["timings"]["transfer_bytes"]) == (0, 100 * token_bytes)
    assert (second["cached_tokens"], second["timings"]["transfer_bytes"]) == (96, 4 * token_bytes)
    assert first["timings"]["transfer_backend"] == "shm"
    assert "over shm" in cluster.decode.log


def test_requests_without_a_seed_differ(cluster):
    results = cluster.generate(body([[1, 2], [1, 2]], 30, temperature=1)) + cluster.generate(
        body([[1, 2]], 30, temperature=1)
    )
    assert len({tuple(result["output_ids"]) for result in results}) == 3


def test_a_batch_with_several_choices_crosses_once_a_prompt(cluster, colocated):
    request = body("", 12, temperature=1, sampling_seed=1, n=3) | {
        "text": ["a first prompt, longer than a page", "another"]
    }
    before = cluster.prefill.metric("prefill_tokens_total")
    results = cluster.generate(request)
    assert cluster.prefill.metric("prefill_tokens_total") - before == 34 + 7
    assert list(map(answer, results)) == list(map(answer, colocated.generate(request)))
    assert len({tuple(result["output_ids"]) for result in results}) == 6


@pytest.mark.matrix
def test_the_longest_queue_that_one_body_can_make_is_not_taken_for_a_failure(cluster):
    assert len(cluster.generate(body([prompt(3, seed) for seed in range(4096)], 1))) == 4096
    assert "lost" not in cluster.decode.log
    assert "no answer" not in cluster.lb.log


def test_a_stream_is_cumulative_and_ends_as_the_whole_answer(cluster):
    request = body("hi", 20) | {"top_logprobs_num": 3, "rid": "mine"}
    with cluster.lb.stream("/generate", request | {"stream": True}) as response:
        *updates, done = events(response)
    whole = cluster.generate(request)
    assert (done, answer(updates[-1]), whole["meta_info"]["id"]) == ("[DONE]", answer(whole), "mine")
    assert [update["output_ids"] for update in updates] == [whole["output_ids"][:n] for n in range(1, 21)]
    assert [top[0] for top in whole["meta_info"]["output_top_logprobs"]] == whole["meta_info"]["output_token_logprobs"]
    assert whole["meta_info"]["input_token_logprobs"] == []


@pytest.mark.parametrize(
    ("sampling", "text", "count", "finish"),
    [
        ({"logit_bias": {END: 100}, "ignore_eos": False}, "", 1, {"type": "stop", "matched": END}),
        (
            {"logit_bias": {END: 100, 64: 50}, "ignore_eos": False, "min_new_tokens": 2},
            "aa",
            3,
            {"type": "stop", "matched": END},
        ),
        ({"logit_bias": {64: 100}, "stop": "a"}, "", 1, {"type": "stop", "matched": "a"}),
        (
            {"logit_bias": {64: 100}, "stop": ["b", "aaa"], "no_stop_trim": True},
            "aaa",
            3,
            {"type": "stop", "matched": "aaa"},
        ),
        ({"logit_bias": {64: 100}, "stop_token_ids": [64]}, "", 1, {"type": "stop", "matched": 64}),
        ({"logit_bias": {64: 100}, "max_new_tokens": 1}, "a", 1, {"type": "length", "length": 1}),
        ({"max_new_tokens": 0}, "", 0, {"type": "length", "length": 0}),
    ],
)
def test_stop_rules_hold_from_the_first_token(cluster, sampling, text, count, finish):
    result = cluster.generate(body("go", 9000, **sampling))
    assert (result["text"], len(result["output_ids"]), result["meta_info"]["finish_reason"]) == (text, count, finish)


def test_the_openai_client_chats(client):
    ask = {"model": "any", "messages": HELLO, "max_tokens": 9, "seed": 2, "logit_bias": LETTERS}
    reply = client.chat.completions.create(**ask, logprobs=True, top_logprobs=2)
    (choice,) = reply.choices
    assert (len(choice.message.content), choice.finish_reason, reply.usage.total_tokens) == (9, "length", 22 + 9)
    assert [entry.token for entry in choice.logprobs.content] == list(choice.message.content)
    assert all(len(entry.top_logprobs) == 2 and entry.logprob < 0 for entry in choice.logprobs.content)
    *chunks, last = client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage.completion_tokens) == ([], 9)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    assert client.chat.completions.create(**ask | {"messages": parts}).choices[0].message == choice.message


def test_the_openai_client_completes(client, tiny):
    ask = {"model": "any", "prompt": "Once", "seed": 2, "logit_bias": LETTERS}
    (choice,) = client.completions.create(**ask, logprobs=1).choices
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (list(choice.text), list(range(16)))
    stop = choice.text[5:8]
    chunks = list(client.completions.create(**ask, stop=stop, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text.partition(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert [c.index for c in client.completions.create(**ask | {"prompt": [[1], [2, 3]]}, n=2).choices] == [0, 1, 2, 3]
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(str(tiny), 16000)]
    with pytest.raises(openai.BadRequestError, match="context length of 16000") as caught:
        client.completions.create(**ask, max_tokens=16000, stream=True)
    assert caught.value.type == "invalid_request_error"


def test_logprobs_keep_parts_of_characters_apart(client, tiny):
    lead, _ = AutoTokenizer.from_pretrained(tiny).encode("é")
    ask = {"model": client.models.retrieve("any/name").id, "prompt": "a", "temperature": 0, "max_tokens": 3}
    (choice,) = client.completions.create(**ask, logit_bias={str(lead): 100}, logprobs=40).choices
    assert choice.logprobs.tokens[0] == "bytes:\\xc3"
    for top in choice.logprobs.top_logprobs:  # the sampled token is listed too, if it is not among the likeliest
        assert len(top) == 40 + (top["bytes:\\xc3"] < sorted(top.values())[-40])


def test_a_body_with_a_byte_order_mark_nulls_and_unknown_fields_is_served(cluster):
    raw = b'\xef\xbb\xbf{"text": "hi",\r\n\r\n"rid": null, "log_metrics": 1,'
    raw += b'"sampling_params": {"top_k": null, "ignore_eos": true}}\r\n'
    assert len(cluster.lb.post("/generate", raw).json()["output_ids"]) == 128


def test_half_an_emoji_is_read_as_a_replacement_character(cluster, colocated):
    expected = answer(colocated.generate(body("cut \ufffd")))
    raw = json.dumps(body("cut \ud83d") | {"user": "\ude00"}).encode()
    for server in (cluster.lb, colocated):
        assert answer(server.post("/generate", raw).json()) == expected


CUT = [{"role": "user", "content": "cut \ud83d"}]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"prompt": "cut \ud83d", "max_tokens": 1}),
        ("/v1/chat/completions", {"messages": CUT, "max_tokens": 1}),
        ("/v1/messages", {"messages": CUT, "max_tokens": 1}),
        ("/v1/messages/count_tokens", {"messages": CUT}),
        ("/v1/responses", {"input": CUT, "max_output_tokens": 16}),
        ("/tokenize", {"prompt": "cut \ud83d"}),
    ],
)
def test_every_route_takes_half_an_emoji(cluster, colocated, path, fields):
    for server in (cluster.lb, colocated):
        response = server.post(path, json.dumps(fields | {"model": "any"}).encode())
        assert response.status_code == 200, response.text


def test_a_top_p_of_zero_is_greedy(cluster):
    sampled = cluster.generate(body("a", temperature=2, top_p=0))
    assert sampled["output_ids"] == cluster.generate(body("a"))["output_ids"]


BAD = [
    ("/generate", b'{"text": ', "JSON"),
    ("/generate", b"", "JSON"),
    ("/generate", b"[1]", "object"),
    ("/generate", b'{"text": "\xff"}', "JSON"),
    ("/generate", b'{"text": "a", "x": ' + b"[" * 100_000, "JSON"),
    ("/generate", {}, "text and input_ids"),
    ("/generate", {"text": 5}, "$.text"),
    ("/generate", {"text": ""}, "empty"),
    ("/generate", {"input_ids": []}, "empty"),
    ("/generate", {"input_ids": [[1], []]}, "empty"),
    ("/generate", {"input_ids": [1, [2]]}, "mix"),
    ("/generate", {"input_ids": [True]}, "$.input_ids[0]"),
    ("/generate", {"input_ids": [VOCAB]}, f"token id {VOCAB} in the prompt is outside the vocabulary"),
    ("/generate", {"input_ids": [-1]}, "token id -1"),
    ("/generate", {"input_ids": [10**30]}, "outside the vocabulary"),
    ("/generate", {"input_ids": [1] * 16384}, "the prompt is too long"),
    ("/generate", {"input_ids": [1] * 15500}, "can never fit the prefill worker's pool"),
    ("/generate", {"text": "a" * 2_000_000}, "too long"),
    ("/generate", body("a", temperature=-1), "temperature"),
    ("/generate", body("a", top_p=-0.1), "top_p"),
    ("/generate", body("a", "many"), "max_new_tokens"),
    ("/generate", body("a", 2, min_new_tokens=3), "minimum"),
    ("/generate", body("a", logit_bias={"999": 1}), "logit_bias"),
    ("/generate", body("a", regex="a+", ebnf='root ::= "a"'), "only one of regex and ebnf"),
    ("/generate", body("a", structural_tag={"format": {}}), "needs a `type`"),
    ("/generate", {"text": ["a"] * 2, "sampling_params": [{"regex": c * 600_000} for c in "ab"]}, "bytes in all"),
    ("/generate", body("a", stop_regex="("), "stop_regex '(' is invalid"),
    ("/generate", body("a", stop_regex="a*"), "matches the empty text"),
    ("/generate", body("a") | {"image_data": "a.png"}, "image_data is not supported"),
    ("/generate", body("a") | {"lora_path": "adapter"}, "lora_path is not supported"),
    ("/generate", body("a") | {"custom_logit_processor": "{}"}, "custom_logit_processor is not supported"),
    ("/generate", body("a") | {"logprob_start_len": 2}, "logprob_start_len"),
    ("/generate", body("a") | {"token_ids_logprob": [VOCAB]}, "in token_ids_logprob"),
    ("/generate", body("a") | {"data_parallel_rank": 1}, "no data-parallel rank 1"),
    ("/generate", {"text": ["a", "b"], "sampling_params": [{}]}, "each prompt"),
    ("/generate", body("a", 20000), "max_new_tokens is too large"),
    ("/generate", body("a", max_tokens=2), "spelled max_new_tokens"),
    ("/v1/completions", {}, "prompt"),
    ("/v1/completions", {"prompt": "a", "guided_regex": "a"}, "guided_regex is not supported"),
    ("/v1/chat/completions", {"messages": HELLO, "top_logprobs": 2}, "needs logprobs"),
    ("/v1/completions", {"prompt": "a", "suffix": "z"}, "suffix is not supported"),
    ("/v1/chat/completions", {"messages": []}, "$.messages"),
    ("/v1/chat/completions", {"messages": [{"role": "user"}]}, "no content"),
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    ("/v1/chat/completions", {"messages": HELLO, "stream": True, "tools": [{}]}, "$.tools[0]"),
    ("/v1/chat/completions", {"messages": HELLO, "tools": [{"function": {"name": "f"}}] * 2}, "the same name"),
    ("/v1/chat/completions", {"messages": HELLO, "tool_choice": "required"}, "there are no tools"),
    ("/v1/chat/completions", {"messages": HELLO, "tool_choice": {"function": {"name": "f"}}}, "not among the tools"),
    ("/v1/chat/completions", {"messages": HELLO, "response_format": {"type": "json_schema"}}, "json_schema.schema"),
    ("/v1/chat/completions", {"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}}, "may not set"),
]


@pytest.mark.parametrize(("path", "content", "cause"), BAD, ids=[cause for _, _, cause in BAD])
def test_bad_input_gets_a_400_that_names_the_cause(cluster, colocated, path, content, cause):
    for server in [cluster.lb] if "prefill worker" in cause else [cluster.lb, colocated]:
        response = server.post(path, content)
        assert response.status_code == 400
        assert cause in response.json()["error"]["message"]
    assert cluster.lb.get("/readiness").status_code == 200


def test_a_huge_body_an_unknown_route_and_a_missing_room_are_refused(cluster, colocated):
    for server in (cluster.lb, colocated):
        assert server.post("/generate", b" " * (33 << 20)).status_code == 413
        assert "/v2/chat" in server.post("/v2/chat", {}).json()["message"]
    assert "load balancer" in cluster.decode.post("/generate", body("a")).json()["message"]


def test_the_balancer_reports_each_workers_load(cluster):
    with cluster.lb.stream("/generate", body("hi", 15000, stream=True) | {"return_logprob": False}) as response:
        stream = events(response)
        next(stream)
        loads = {entry["role"]: entry for entry in cluster.lb.get("/get_load").json()}
    assert loads["decode"]["url"] == cluster.decode.url
    assert loads["decode"]["num_reqs"] == 1 and loads["decode"]["num_tokens"] > 0
    assert cluster.lb.metric("lb_streamed_tokens_total") > 0


def test_the_prefill_leg_answers_with_one_token_after_the_transfer(cluster):
    request = in_room(body("legs"), cluster.prefill, 1)
    prefilled = in_background(cluster.prefill.generate, request)
    wait_for(lambda: cluster.prefill.metric("waiting_requests") == 1)
    decoded = cluster.decode.generate(request)
    assert prefilled.result()["output_ids"] == decoded["output_ids"][:1]
    assert prefilled.result()["meta_info"]["finish_reason"] == {"type": "length", "length": 0}


@pytest.mark.parametrize("first", ["prefill", "decode"])
@pytest.mark.parametrize("rejecter", ["prefill", "decode"])
def test_a_leg_that_is_rejected_fails_the_other_with_the_same_cause(cluster, first, rejecter):
    room, legs = hash((first, rejecter)) % 2**63, []
    for role in sorted(["prefill", "decode"], key=lambda role: role != first):
        worker, request = getattr(cluster, role), body([VOCAB if role == rejecter else 1])
        legs.append(in_background(worker.post, "/generate", in_room(request, cluster.prefill, room)))
        wait_for(lambda worker=worker: legs[-1].done() or worker.metric("requests"))
    assert all("outside the vocabulary" in leg.result().json()["message"] for leg in legs)


def test_a_second_request_in_a_live_room_is_refused_and_the_first_is_unharmed(cluster, colocated):
    for room, (early, late) in enumerate([(cluster.prefill, cluster.decode), (cluster.decode, cluster.prefill)], 10):
        request = in_room(body("mine"), cluster.prefill, room)
        waiting = in_background(early.generate, request)
        wait_for(lambda early=early: early.metric("requests") == 1)
        assert early.post("/generate", in_room(body("theirs"), cluster.prefill, room)).status_code == 409
        results = {late: late.generate(request), early: waiting.result()}
        assert answer(results[cluster.decode]) == answer(colocated.generate(request))
        cluster.wait_idle()


def test_legs_with_different_prompts_are_never_mixed(cluster):
    legs = [(cluster.prefill, "one"), (cluster.decode, "two")]
    for response in at_once(lambda leg: leg[0].post("/generate", in_room(body(leg[1]), cluster.prefill, 20)), legs):
        assert (response.status_code, "different prompts" in response.text) == (409, True)


def test_marker_requests_share_room_zero_and_leave_no_trace_in_the_cache(cluster, colocated):
    real = body(prompt(80, seed=4))
    marked = real | {"bootstrap_host": "2.2.2.2", "bootstrap_room": 0}
    assert len({tuple(result["output_ids"]) for result in at_once(cluster.decode.generate, [marked] * 8)}) == 1
    assert all(len(result["output_ids"]) == 1 for result in at_once(cluster.prefill.generate, [marked] * 8))
    assert answer(cluster.generate(real)) == answer(colocated.generate(real))


def test_the_bootstrap_server_registers_and_finds_ranks(cluster):
    port = cluster.prefill.flags["bootstrap_port"]
    url = f"http://127.0.0.1:{port}"

    def route(rank, others=0):
        return http.get(f"{url}/route?engine_rank={rank}&target_dp_group={others}&target_pp_rank={others}")

    assert http.get(f"{url}/health").text == "OK"
    assert route(0).json() == {"rank_ip": "127.0.0.1", "rank_port": port, "protocol": 8}
    assert (route(1).status_code, http.get(f"{url}/route").status_code) == (404, 400)
    rank = {"role": "Prefill", "rank_ip": "127.0.0.9", "rank_port": 9, "attn_tp_size": 2, "attn_tp_rank": 1}
    assert [http.put(f"{url}/route", json=r).status_code for r in (rank, {}, rank | {"pp_rank": 1})] == [200, 400, 400]
    assert route(1).json()["rank_ip"] == "127.0.0.9"
    assert route(-1, -1).json() == {"prefill_attn_tp_size": 2, "prefill_dp_size": 1, "prefill_pp_size": 1}


def test_compute_stops_when_a_streaming_client_leaves(cluster):
    before = cluster.decode.metric("generated_tokens_total")
    with cluster.lb.stream(
        "/v1/completions", {"prompt": "a", "max_tokens": 15000, "ignore_eos": True, "stream": True}
    ) as r:
        next(events(r))
    cluster.wait_idle()
    assert cluster.decode.metric("generated_tokens_total") - before < 15000
