"""The Messages and Responses APIs and the tokenizer's routes, through a cluster and on its workers."""

import json
import re
from functools import partial

import anthropic
import jsonschema
import openai
import pytest
from transformers import AutoTokenizer

from router.protocol.stream import DONE, StreamSplitter
from tests.support.agent_apis import MESSAGES, RESPONSES, ask, essence, fold, named_events, sdk
from tests.support.answers import HELLO, LETTERS, SCHEMA, THINK_END, TOOLS, start
from tests.support.cluster import at_once, http, in_background
from tests.support.failover import FailoverCluster
from tests.support.models import END

KEY = "a-secret-key"
CHAT = "/v1/chat/completions"
MESSAGES_TOOLS = [{"name": "add", "input_schema": SCHEMA, "strict": True, "cache_control": {"type": "ephemeral"}}]
RESPONSES_TOOLS = [{"type": "function", "name": "add", "parameters": SCHEMA, "strict": True}]
# These make the random model reason in a few letters, call a tool, and end its turn.
CALLING = {"seed": 4, "temperature": 5, "logit_bias": dict.fromkeys([*LETTERS, THINK_END, str(END)], 100)}
TALKING = {"seed": 4, "temperature": 5, "logit_bias": dict.fromkeys(LETTERS, 100)}
REQUESTS = {
    "message with a call": (
        MESSAGES,
        CALLING
        | {"messages": HELLO, "max_tokens": 300, "tools": MESSAGES_TOOLS}
        | {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
        | {"thinking": {"type": "enabled", "budget_tokens": 1024}},
    ),
    "message with text": (MESSAGES, TALKING | {"messages": HELLO, "system": "Be brief.", "max_tokens": 40}),
    "response with a call": (
        RESPONSES,
        CALLING
        | {"input": "Hello", "tools": RESPONSES_TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        | {"reasoning": {"effort": "low"}, "max_output_tokens": 300},
    ),
    "response with text": (
        RESPONSES,
        TALKING | {"input": "Hello", "instructions": "Be brief.", "max_output_tokens": 40},
    ),
}
MIXED = [(path, content | {"stream": on}) for path, content in REQUESTS.values() for on in (True, False)]


@pytest.fixture(scope="module")
def cluster(module_servers, tmp_path_factory):
    cluster = FailoverCluster(module_servers, tmp_path_factory.mktemp("faults"))
    roles = ("prefill", "decode", "decode")
    cluster.prefill, cluster.first, cluster.second = start(
        module_servers, tmp_path_factory, *roles, launcher=cluster.launcher, context_length=1024
    )
    return cluster


@pytest.fixture
def lb(cluster):
    cluster.use(cluster.prefill, cluster.second)
    return cluster.lb


@pytest.fixture(params=["balancer", "worker"])
def server(request, lb, colocated):
    return lb if request.param == "balancer" else colocated


def answers(lb):
    return at_once(lambda request: essence(ask(lb, *request)), MIXED)


def test_both_apis_give_the_answer_of_a_chat_streamed_or_not(lb):
    streamed_and_whole = answers(lb)
    assert streamed_and_whole[::2] == streamed_and_whole[1::2]
    calling_message, talking_message, calling_response, talking_response = streamed_and_whole[::2]

    forced = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "low"}
    chat = lb.post(CHAT, CALLING | forced | {"messages": HELLO}).json()
    said, tokens = chat["choices"][0]["message"], (chat["usage"]["prompt_tokens"], chat["usage"]["completion_tokens"])
    (call,) = said["tool_calls"]
    arguments = json.loads(call["function"]["arguments"])
    jsonschema.validate(arguments, SCHEMA)
    thinking = {"type": "thinking", "thinking": said["reasoning_content"], "signature": "pdserve:"}
    tool_use = {"type": "tool_use", "id": call["id"], "name": "add", "input": arguments}
    assert calling_message == ([thinking, tool_use], "tool_use", None, tokens)
    (reasoning, function_call), *rest = calling_response
    assert (reasoning["content"][0]["text"], *rest) == (said["reasoning_content"], "completed", tokens)
    assert function_call.items() >= (call["function"] | {"call_id": call["id"], "status": "completed"}).items()

    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    text = lb.post(CHAT, TALKING | {"messages": messages, "max_tokens": 40}).json()["choices"][0]["message"]["content"]
    assert talking_message[:2] == ([{"type": "text", "text": text}], "max_tokens")
    assert (talking_response[0][0]["content"][0]["text"], talking_response[1]) == (text, "incomplete")
    stopped = ask(lb, MESSAGES, REQUESTS["message with text"][1] | {"stop_sequences": [text[20:25]]})
    assert essence(stopped)[:3] == ([{"type": "text", "text": text[:20]}], "stop_sequence", text[20:25])


def test_the_sdks_own_accumulators_follow_a_stream(lb):
    content = REQUESTS["message with a call"][1]
    with sdk(MESSAGES, lb).messages.stream(model="m", messages=[], max_tokens=1, extra_body=content) as stream:
        message = stream.get_final_message()
    assert message.content[1].input == ask(lb, MESSAGES, content)["content"][1]["input"]
    content = REQUESTS["response with a call"][1]
    with sdk(RESPONSES, lb).responses.stream(model="m", input="", extra_body=content) as stream:
        response = stream.get_final_response()
    assert response.output[1].arguments == ask(lb, RESPONSES, content)["output"][1]["arguments"]


def test_answers_outlive_a_killed_worker_and_a_drain(cluster, lb):
    undisturbed = answers(lb)
    for fault, counter in (
        (cluster.first.kill, "lb_failovers_total"),
        (partial(cluster.first.post, "/drain", {}), "lb_moves_total"),
    ):
        cluster.use(cluster.prefill, cluster.first)
        before = lb.metric(counter)
        with cluster.slow(0.15):
            futures = cluster.begin([partial(ask, lb, *request) for request in MIXED], cluster.first)
            cluster.use(cluster.prefill, cluster.first, cluster.second)
            fault()
            cluster.first.process.wait(60)
        disturbed = [future.result() for future in futures]
        assert list(map(essence, disturbed)) == undisturbed
        assert lb.metric(counter) - before >= len(MIXED) // 2
        for response in disturbed[4:]:
            assert lb.get(f"{RESPONSES}/{response['id']}").json()["output"] == response["output"]


@pytest.mark.matrix
@pytest.mark.parametrize("kind", ["message with a call", "response with a call"])
def test_the_rest_of_a_stream_is_the_same_wherever_it_is_cut(cluster, lb, kind):
    path, content = REQUESTS[kind]

    def blocks(sent):
        """What a balancer would relay, block by block, after those that it has sent."""
        log = b"".join(block.log_lines for block in sent)
        headers = dict.fromkeys(("x-pdserve-whole", "x-pdserve-token-ids", "x-pdserve-alone"), "1")
        headers["x-pdserve-notes"] = str(len(log))
        headers["x-pdserve-sent-events"] = str(sum(block.events.count(b"\n\n") for block in sent))
        raw = log + json.dumps(content | {"stream": True}).encode()
        splitter, found = StreamSplitter(), []
        for line in http.post(cluster.second.url + path, content=raw, headers=headers).content.splitlines(True):
            splitter.pending += line
            found += iter(splitter.take, None)
        return found

    def answer(stream):
        return essence(fold(path, named_events(b"".join(block.events for block in stream).removesuffix(DONE))))

    first = blocks([])
    assert len(first) > 20
    for cut in {*range(1, 14), *range(14, len(first), 9), *range(len(first) - 3, len(first))}:
        assert answer(first[:cut] + blocks(first[:cut])) == answer(first)


def test_an_answer_can_be_sent_back_with_the_result_of_its_call(lb):
    path, content = REQUESTS["message with a call"]
    content = content | {"thinking": {"type": "adaptive", "display": "omitted"}}
    thinking, tool_use = ask(lb, path, content | {"stream": True})["content"]
    assert not thinking["thinking"]
    result = {"type": "tool_result", "tool_use_id": tool_use["id"], "content": [{"type": "text", "text": "7"}]}
    turns = [{"role": "assistant", "content": [thinking, tool_use]}, {"role": "user", "content": [result]}]
    content |= {"messages": HELLO + turns}
    counted = lb.post(f"{path}/count_tokens", content).json()["input_tokens"]
    second = ask(lb, path, content)
    assert second["usage"]["cache_read_input_tokens"] > 0

    path, content = REQUESTS["response with a call"]
    first = ask(lb, path, content | {"include": ["reasoning.encrypted_content"]})
    reasoning, call = first["output"]
    output = {"type": "function_call_output", "call_id": call["call_id"], "output": "7"}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    continued = [
        ask(lb, path, content | given)
        for given in (
            {"input": [output], "previous_response_id": first["id"]},
            {"input": [*HELLO, reasoning, call, output]},
            {"input": [*HELLO, reasoning | {"content": None}, call, output]},
            {"input": [*HELLO, *references, output]},
        )
    ]
    assert [essence(response) for response in continued] == [essence(continued[0])] * 4
    assert counted == essence(second)[-1][0] == continued[0]["usage"]["input_tokens"]


def test_custom_tools_and_namespaces_come_back_as_they_were_offered(lb):
    path, content = REQUESTS["response with a call"]
    tools = [{"type": "namespace", "name": "math", "description": "Sums", "tools": RESPONSES_TOOLS}]
    call = ask(lb, path, content | {"tools": tools, "stream": True})["output"][-1]
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "math", "add")
    quote = {"1": 100}  # which lets the string end
    custom = {"tools": [{"type": "custom", "name": "patch"}], "logit_bias": content["logit_bias"] | quote}
    call = ask(lb, path, content | custom | {"stream": True})["output"][-1]
    assert (call["type"], call["name"], call["status"]) == ("custom_tool_call", "patch", "completed")
    assert set(call["input"]) <= set("abcdef")


def test_structured_text_follows_its_schema(lb):
    schema_format = {"type": "json_schema", "schema": SCHEMA}
    content = {"messages": HELLO, "max_tokens": 300, "seed": 1, "thinking": {"type": "disabled"}}
    message = ask(lb, MESSAGES, content | {"output_config": {"format": schema_format}})
    content = {"input": "Hello", "seed": 1, "reasoning": {"effort": "none"}}
    response = ask(lb, RESPONSES, content | {"text": {"format": schema_format | {"name": "sum"}}})
    assert message["content"][0]["text"] == response["output"][0]["content"][0]["text"]
    jsonschema.validate(json.loads(message["content"][0]["text"]), SCHEMA)


def test_responses_are_stored_continued_and_deleted(server):
    client = sdk(RESPONSES, server)
    settings = TALKING | {"max_output_tokens": 5}
    whole_input, previous = [], None
    for turn, streamed in enumerate([True, False, True]):
        content = settings | {"instructions": f"Rule {turn}", "stream": streamed}
        response = ask(server, RESPONSES, content | {"input": f"Turn {turn}", "previous_response_id": previous})
        whole_input.append({"role": "user", "content": f"Turn {turn}"})
        unstored = ask(server, RESPONSES, content | {"input": whole_input, "store": False})
        assert essence(response) == essence(unstored)
        assert client.responses.retrieve(response["id"]).to_dict() == response
        counted = client.responses.input_tokens.count(
            input=f"Turn {turn}", instructions=f"Rule {turn}", previous_response_id=previous
        )
        assert counted.input_tokens == response["usage"]["input_tokens"]
        whole_input += response["output"]
        previous = response["id"]

    client.responses.delete(previous)
    for gone in (previous, unstored["id"]):
        with pytest.raises(openai.NotFoundError, match=gone):
            client.responses.retrieve(gone)
        with pytest.raises(openai.BadRequestError, match=f"{gone}.* not found"):
            ask(server, RESPONSES, {"input": "More", "previous_response_id": gone})


def test_a_limit_beyond_the_context_is_cut_and_a_prompt_beyond_it_is_an_overflow(lb):
    content = TALKING | {"messages": [{"role": "user", "content": "a" * 1000}], "max_tokens": 32000}
    assert ask(lb, MESSAGES, content)["stop_reason"] == "model_context_window_exceeded"
    assert essence(ask(lb, MESSAGES, content | {"max_tokens": 0, "stream": True}))[:2] == ([], "max_tokens")
    assert lb.post(MESSAGES, content | {"max_tokens": 2, "min_tokens": 3}).status_code == 400
    too_long = [{"role": "user", "content": "a" * 2000}]
    with pytest.raises(anthropic.BadRequestError) as raised:
        ask(lb, MESSAGES, content | {"messages": too_long, "stream": True})
    error = anthropic.types.ErrorResponse.model_validate(raised.value.body).error
    assert re.match(r"prompt is too long: 20\d\d tokens > 1024 maximum", error.message)
    assert sdk(MESSAGES, lb).messages.count_tokens(model="m", messages=too_long).input_tokens > 2000
    for path in (RESPONSES, CHAT):
        error = openai.types.ErrorObject.model_validate(
            lb.post(path, {"input": too_long, "messages": too_long}).json()["error"]
        )
        assert error.code == "context_length_exceeded"
        assert "maximum context length is 1024 tokens" in error.message


def test_an_aborted_response_is_incomplete(cluster, lb):
    with cluster.slow(0.05), lb.stream(RESPONSES, TALKING | {"input": "Hello", "stream": True}) as stream:
        chunks = stream.iter_bytes()
        beginning = next(chunks)
        response_id = json.loads(beginning.splitlines()[1].removeprefix(b"data: "))["response"]["id"]
        aborted = in_background(lb.post, "/abort_request", {"rid": response_id})
        response = fold(RESPONSES, named_events(beginning + b"".join(chunks)))
    assert (aborted.result().status_code, response["status"], response["incomplete_details"]) == (
        200,
        "incomplete",
        None,
    )


def test_tokens_are_those_of_transformers(lb, cluster):
    tokenizer = AutoTokenizer.from_pretrained(cluster.second.flags["model"])
    texts = ["né 世<think>", "", "b" * 3000]
    ids = [tokenizer.encode(text) for text in texts]
    chat_ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    for server in (lb, cluster.second):
        expected = {"tokens": ids, "count": list(map(len, ids)), "max_model_len": 1024}
        assert server.post("/tokenize", {"prompt": texts}).json() == expected
        single = server.post("/v1/tokenize", {"prompt": "né", "return_token_strs": True}).json()
        assert (single["count"], single["token_strs"]) == (3, ["n", r"bytes:\xc3", r"bytes:\xa9"])
        assert server.post("/tokenize", {"messages": HELLO}).json()["tokens"] == chat_ids
        assert server.post("/detokenize", {"tokens": ids[0]}).json() == {"text": "né 世", "prompt": texts[0]}
        assert server.post("/detokenize", {"tokens": ids, "skip_special_tokens": False}).json()["text"] == texts
        for path, content, cause in (
            ("/detokenize", {"tokens": [10**30]}, "vocabulary"),
            ("/detokenize", {"tokens": [0] * 300_000}, "over 262144 tokens"),
            ("/tokenize", {"prompt": "a" * 8_000_000}, "over 262144 tokens"),
            ("/tokenize", {}, "either prompt or messages"),
        ):
            refused = server.post(path, content)
            assert refused.status_code == 400 and cause in refused.json()["error"]["message"], refused.text


def test_other_routes_get_a_404_that_lists_ours(server):
    for path in ("/v1/embeddings", "/v1/responses/compact", "/v1/responses/resp_1/cancel", "/v1/messages/batches"):
        refused = server.post(path, {})
        assert refused.status_code == 404
        assert all(ours in refused.json()["error"]["message"] for ours in (path, CHAT, MESSAGES, RESPONSES))


def test_anthropics_header_carries_the_key_to_workers_that_need_it(servers, tiny):
    cluster = servers.cluster(tiny, api_key=KEY)
    keyless = servers.start("lb", "--prefill", cluster.prefill.url, "--decode", cluster.decode.url).wait()
    content = {"model": "m", "messages": HELLO}
    for server in (cluster.lb, keyless):
        client = anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0)
        counted = client.messages.count_tokens(**content).input_tokens
        usage = client.messages.create(**content, max_tokens=1).usage
        assert usage.input_tokens + usage.cache_read_input_tokens == counted
        with pytest.raises(anthropic.AuthenticationError) as raised:
            client.with_options(api_key="another").messages.create(**content, max_tokens=1)
        assert raised.value.body["error"]["type"] == "authentication_error"
