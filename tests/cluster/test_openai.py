"""The `openai` client, through a cluster whose model has markers for reasoning and tools."""

import json
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from tests.support import markers
from tests.support.cluster import DEFAULT, http
from tests.support.models import END, Oracle, prompt
from tests.support.needs import cases
from tests.support.schemas import BOOLEAN, record, whole

KEY = "a-secret-key"
HELLO = [{"role": "user", "content": "Hello"}]
LETTERS = {str(token): 30 for token in range(64, 90)}  # keeps the random model to a to z
DEFAULTS = {"temperature": 0.6, "top_k": 5, "repetition_penalty": 1.3}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
PARAMETERS = {"add": record(a=whole(), b=whole()), "switch": record(on=BOOLEAN)}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}
    for name, schema in PARAMETERS.items()
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = markers.save_tiny(tmp_path_factory.mktemp("marked"), "llama3")
    (folder / "generation_config.json").write_text(json.dumps(DEFAULTS | {"eos_token_id": END}))
    (folder / "other.jinja").write_text(markers.template("hermes"), "utf-8-sig", newline="\r\n")
    return folder


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="module")
def cluster(module_servers, model):
    flags = {"api_key": KEY, "served_model_name": "ours/tiny", "chat_template": model / "other.jinja"}
    return module_servers.cluster(
        model, dtype="float32", reasoning_parser="qwen3", speculative_algorithm=DEFAULT, **flags
    )


@pytest.fixture
def client(cluster):
    yield connect(cluster)
    cluster.wait_idle()


def connect(cluster, key=KEY):
    return openai.OpenAI(base_url=f"{cluster.lb.url}/v1", api_key=key, max_retries=0)


def chat(client, **ask):
    """The whole answer, once the client's own accumulator has made the same of the stream."""
    ask = {"model": "ours/tiny", "messages": HELLO, "seed": 1, "max_completion_tokens": 400} | ask
    reply, state = client.chat.completions.create(**ask), openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert list(map(essence, streamed.choices)) == list(map(essence, reply.choices))
    assert streamed.usage.completion_tokens_details == reply.usage.completion_tokens_details
    return reply


def essence(choice):
    message = choice.message
    calls = [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return message.content or "", message.model_extra.get("reasoning_content"), calls, choice.finish_reason


def assert_valid_calls(choice):
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    for call in choice.message.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), PARAMETERS[call.function.name])


def test_the_key_and_the_served_name_hold_on_the_balancer_and_on_workers(cluster, client, model):
    assert [(each.id, each.root) for each in client.models.list()] == [("ours/tiny", str(model))]
    assert client.completions.create(model="any", prompt="a").model == "ours/tiny"
    with pytest.raises(openai.AuthenticationError, match="API key"):
        connect(cluster, "another").completions.create(model="any", prompt="a")
    with pytest.raises(openai.BadRequestError, match="LoRA"):
        client.completions.create(model="ours/tiny:adapter", prompt="a")
    for server in (cluster.lb, cluster.prefill, cluster.decode):
        guarded = [http.post(server.url + path, json={}) for path in ("/generate", "/flush_cache", "/abort_request")]
        assert {response.status_code for response in [*guarded, http.get(f"{server.url}/server_info")]} == {401}
        assert {http.get(server.url + path).status_code for path in ("/health", "/metrics")} == {200}
        assert "internal_states" in (info := server.get("/server_info").text)
        assert KEY not in info + server.log


def test_the_models_generation_config_gives_the_defaults(client):
    def text(**settings):
        return (
            client.completions.create(model="m", prompt="a", seed=3, max_tokens=40, extra_body=settings).choices[0].text
        )

    assert text() == text(**DEFAULTS) != text(temperature=1, top_k=-1, repetition_penalty=1)


def test_penalties_count_the_first_token(client, model, tokenizer):
    ids, oracle = tokenizer.encode("?"), Oracle(model)
    ask = {"model": "m", "prompt": ids, "temperature": 0, "max_tokens": 12, "extra_body": {"repetition_penalty": 1}}
    biases = {"64": 100, "65": 100}
    text = client.completions.create(**ask, logit_bias=biases, frequency_penalty=2, presence_penalty=1).choices[0].text
    for at, (a, b) in enumerate(oracle.logprobs(ids, tokenizer.encode(text))[:, 64:66].tolist()):
        a, b = (value - 2 * text[:at].count(letter) - (letter in text[:at]) for value, letter in ((a, "a"), (b, "b")))
        assert text[at] == "ab"[b > a]
    assert text != client.completions.create(**ask, logit_bias=biases).choices[0].text


def test_choices_are_seeded_stop_on_their_own_and_cross_once(cluster, client):
    ask = {"n": 4, "logit_bias": LETTERS, "temperature": 3, "extra_body": NO_THINKING | {"top_k": -1}}
    ask |= {"messages": [{"role": "user", "content": [{"type": "text", "text": "four choices"}] * 9}]}
    before = cluster.prefill.metric("prefill_tokens_total")
    free = client.chat.completions.create(model="m", seed=1, max_completion_tokens=30, **ask)
    assert cluster.prefill.metric("prefill_tokens_total") - before == free.usage.prompt_tokens
    assert free.timings["transfer_bytes"] == free.usage.prompt_tokens * 3 * 2 * 2 * 12 * 4
    texts = [choice.message.content for choice in free.choices]
    stopped = chat(client, max_completion_tokens=30, stop=[stop := texts[2][9:12]], **ask)
    assert [choice.message.content for choice in stopped.choices] == [text.partition(stop)[0] for text in texts]
    assert (len(set(texts)), stopped.choices[2].finish_reason) == (4, "stop")


def test_a_streams_usage_counts_cached_tokens(client):
    ask = {"model": "m", "prompt": prompt(70, seed=5), "stream": True, "stream_options": {"include_usage": True}}
    first, second = (list(client.completions.create(**ask, max_tokens=2))[-1].usage for _ in range(2))
    assert [usage.prompt_tokens_details.cached_tokens for usage in (first, second)] == [0, 64]


@pytest.mark.parametrize("new_tokens", [0, 3])
def test_echo_gives_the_prompts_logprobs(client, model, tokenizer, new_tokens):
    texts, oracle = ["né 世 " * 30, "b"], Oracle(model)
    ask = {"model": "m", "echo": True, "logprobs": 2, "max_tokens": new_tokens, "logit_bias": LETTERS, "seed": 1}
    for given in (texts, [tokenizer.encode(text) for text in texts]):
        reply = client.completions.create(prompt=given, **ask)
        assert reply.usage.completion_tokens == 2 * new_tokens
        for text, choice in zip(texts, reply.choices, strict=True):
            ids, scored = tokenizer.encode(choice.text), choice.logprobs
            assert (choice.text[: len(text)], len(choice.text)) == (text, len(text) + new_tokens)
            assert (scored.token_logprobs[0], scored.top_logprobs[0]) == (None, None)
            assert scored.text_offset == [at for at, letter in enumerate(choice.text) for _ in letter.encode()]
            for token, logprob, top in list(
                zip(scored.tokens, scored.token_logprobs, scored.top_logprobs, strict=True)
            )[1:]:
                assert top[token] == logprob and len(top) == 2 + (logprob < sorted(top.values())[-2])
            assert len(scored.tokens) == len(ids)
            if len(ids) > 1:
                oracle.assert_prompt_scored(ids, 0, scored.token_logprobs[1:])
    chunks = [chunk.choices[0] for chunk in client.completions.create(prompt=texts[0], stream=True, **ask)]
    assert "".join(chunk.text for chunk in chunks) == reply.choices[0].text
    assert [offset for chunk in chunks for offset in chunk.logprobs.text_offset] == reply.choices[
        0
    ].logprobs.text_offset


def test_a_pydantic_model_comes_back_parsed(client):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        legs: int = pydantic.Field(ge=0, le=8)
        tame: bool | None

    ask = {"model": "m", "messages": HELLO, "n": 3, "extra_body": NO_THINKING}
    assert {type(c.message.parsed) for c in client.chat.completions.parse(response_format=Pet, **ask).choices} == {Pet}


def test_each_kind_of_grammar_constrains_the_answer(client, tokenizer):
    def answer(response_format=openai.omit, bias=(), **extra):
        biases = {str(tokenizer.encode(text)[0]): value for text, value in bias}
        (choice,) = chat(
            client, response_format=response_format, logit_bias=biases, extra_body=NO_THINKING | extra
        ).choices
        assert choice.finish_reason == "stop"
        return choice.message.content

    assert answer(regex="(yes|no)!") in ("yes!", "no!")
    assert answer(ebnf='root ::= "(" root ")" | "x"', bias=[("x", 3)]).strip("()") == "x"
    assert json.loads(answer({"type": "json_object"}, [("}", 50)])) == {}
    tag = {"begin": "<f>", "end": "</f>"}
    newer = {"type": "tag", "content": {"type": "json_schema", "json_schema": {"const": 7}}} | tag
    assert "".join(answer({"type": "structural_tag", "format": newer}).split()) == "<f>7</f>"
    older = {"type": "structural_tag", "structures": [tag | {"schema": {"const": 7}}], "triggers": ["<"]}
    text = chat(client, response_format=older, logit_bias={"27": 100}, max_completion_tokens=40, extra_body=NO_THINKING)
    assert "".join(text.choices[0].message.content.split()).startswith("<f>7</f><f>")
    with pytest.raises(openai.BadRequestError, match="grammar"):
        answer({"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "nothing"}}})


def test_reasoning_comes_apart_and_the_grammar_starts_when_it_ends(client, tokenizer):
    (end,) = tokenizer.encode("</think>")
    thinking = {"chat_template_kwargs": {"enable_thinking": True}, "top_k": -1, "regex": "[0-9]{3}"}
    reply = chat(client, n=4, temperature=5, logit_bias=dict.fromkeys([*LETTERS, str(end)], 100), extra_body=thinking)
    reasons = [choice.message.model_extra.get("reasoning_content", "") for choice in reply.choices]
    assert all(choice.message.content.isdigit() and len(choice.message.content) == 3 for choice in reply.choices)
    assert "".join(reasons).isalpha()
    assert reply.usage.completion_tokens_details.reasoning_tokens == len("".join(reasons)) + 4


def test_reasoning_that_is_not_separated_keeps_its_markers_beside_tools(client, tokenizer):
    biases = dict.fromkeys(["64", str(END), str(tokenizer.encode("</think>")[0])], 100)
    extra = {"chat_template_kwargs": {"enable_thinking": True}, "separate_reasoning": False, "top_k": -1}
    reply = chat(client, tools=TOOLS, tool_choice="required", n=6, temperature=5, logit_bias=biases, extra_body=extra)
    assert "<think>a</think>" in {re.sub("a+", "a", choice.message.content or "") for choice in reply.choices}


def test_a_call_that_a_stop_string_cuts_is_not_reported_as_made(client):
    named = {"type": "function", "function": {"name": "add"}}
    (choice,) = chat(client, tools=TOOLS, tool_choice=named, stop='"b"', extra_body=NO_THINKING).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == ("stop", "add")


def test_tool_choice_is_enforced_and_the_results_go_back(client, tokenizer):
    ask = {"tools": TOOLS, "extra_body": NO_THINKING, "logit_bias": {str(END): 100}}
    named = chat(client, tool_choice={"type": "function", "function": {"name": "switch"}}, n=2, **ask)
    for choice in named.choices:
        assert_valid_calls(choice)
        assert [call.function.name for call in choice.message.tool_calls] == ["switch"]
    assert [chat(client, tool_choice=choice, **ask).choices[0].finish_reason for choice in ("auto", "none")] == [
        "stop"
    ] * 2
    opening = {str(tokenizer.encode("<tool_call>")[0]): 100}
    eager = ask | {"logit_bias": {str(token): 100 for token in tokenizer.encode("<tool_call>\n")}}
    assert_valid_calls(chat(client, parallel_tool_calls=False, **eager | {"logit_bias": opening}).choices[0])
    assert len(chat(client, tool_choice="required", **eager).choices[0].message.tool_calls) > 1

    (call,) = (said := named.choices[0].message).tool_calls
    messages = [*HELLO, said, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    parsed = {"tool_calls": [{"function": {"name": "switch", "arguments": json.loads(call.function.arguments)}}]}
    shown = [
        {"type": "function", "function": {"name": n, "description": "", "parameters": p}} for n, p in PARAMETERS.items()
    ]
    expected = tokenizer.apply_chat_template(
        [*HELLO, {"role": "assistant"} | parsed, messages[2]],
        shown,
        chat_template=markers.template("hermes"),
        add_generation_prompt=True,
        enable_thinking=False,
    )
    assert chat(client, messages=messages, **ask).usage.prompt_tokens == len(expected["input_ids"])


@pytest.mark.parametrize("form", cases("gpt-oss", rest=["llama3", "mistral", "deepseekv3", "deepseekv31"]))
def test_each_format_of_tool_calls_crosses_the_hand_over(servers, tmp_path, form):
    cluster = servers.cluster(markers.save_tiny(tmp_path, form))
    assert cluster.decode.get("/server_info").json()["tool_call_parser"] == form
    (end,) = AutoTokenizer.from_pretrained(tmp_path).encode("<|end|>")
    ask = {"tools": TOOLS, "tool_choice": "required", "n": 4, "logit_bias": {str(END): 100, str(end): 100}}
    for choice in (reply := chat(connect(cluster), parallel_tool_calls=False, **ask)).choices:
        assert_valid_calls(choice)
    (call,) = (said := reply.choices[0].message).tool_calls
    messages = [*HELLO, said, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    assert chat(connect(cluster), messages=messages, **ask).choices[0].message.tool_calls[0].id != call.id
