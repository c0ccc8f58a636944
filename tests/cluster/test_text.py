"""The text that clients get with default flags, from a model with a SentencePiece tokenizer and reasoning."""

import pytest
from transformers import AutoTokenizer

from tests.support.cluster import Servers, events
from tests.support.models import save_tiny
from tests.support.tokenizers import SPACE, save_sentencepiece

TEMPLATE = """<s>{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}
{%- if add_generation_prompt %}A:{% if enable_thinking %}<think>{% endif %}{% endif %}"""
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained(save_sentencepiece(tmp_path_factory.mktemp("sentencepiece")))
    tokenizer.add_tokens(["</think>"])
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@pytest.fixture(scope="module")
def server(tokenizer, tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("model"), "llama", vocab_size=len(tokenizer), eos_token_id=2)
    tokenizer.save_pretrained(folder)
    with Servers() as servers:
        yield servers.start("serve", model=folder, threads=1).wait()


def ask(server, path, **fields):
    """The whole reply, whose texts the stream must repeat."""
    fields = (HELLO if path == CHAT else {"prompt": "a"}) | {"seed": 1, "max_tokens": 60} | fields
    response = server.post(path, fields)
    assert response.status_code == 200, response.text
    reply = response.json()
    with server.stream(path, fields | {"stream": True}) as stream:
        chunks = [event["choices"][0] for event in events(stream) if event != "[DONE]"]
    for choice in reply["choices"]:
        parts = [chunk.get("delta", chunk) for chunk in chunks if chunk["index"] == choice["index"]]
        for name in ("text", "content", "reasoning_content"):
            assert "".join(part.get(name, "") for part in parts) == choice.get("message", choice).get(name, "")
    return reply


def text(reply):
    choice = reply["choices"][0]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def towards(tokenizer, *spellings):
    return {"logit_bias": dict.fromkeys(tokenizer.convert_tokens_to_ids(list(spellings)), 100)}


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("answer", ["Hello world the cat", " a  é\n"])
def test_an_answer_under_a_regex_matches_it(server, tokenizer, path, answer):
    for bias in {}, towards(tokenizer, "<0x20>"):
        assert text(ask(server, path, regex=answer, **bias)) == answer


def test_a_message_has_no_leading_space_and_a_completion_keeps_it(server, tokenizer):
    fields = towards(tokenizer, f"{SPACE}H") | {"max_tokens": 2}
    assert [text(ask(server, path, **fields)) for path in (CHAT, COMPLETIONS)] == ["H H", " H H"]


def test_random_tokens_read_as_the_tokenizer_decodes_them(server, tokenizer):
    settings = {"n": 8, "temperature": 5, "sampling_seed": 1, "max_new_tokens": 80}
    for result in server.generate({"text": "a", "sampling_params": settings}):
        whole = tokenizer.decode(tokenizer.encode("a") + result["output_ids"], skip_special_tokens=True)
        assert "a" + result["text"] == whole


def test_a_prompt_has_the_special_tokens_that_were_asked_for(server):
    def length(path, **fields):
        return ask(server, path, max_tokens=1, **fields)["usage"]["prompt_tokens"]

    assert [length(COMPLETIONS, prompt=prompt) for prompt in ("a", "<s>a")] == [2, 2]
    assert length(COMPLETIONS, add_special_tokens=False) == 1
    assert length(CHAT, add_generation_prompt=False) == length(CHAT) - len("A:")


def test_a_stop_string_may_spell_a_special_token(server, tokenizer):
    reply = ask(server, COMPLETIONS, stop=["<s>"], **towards(tokenizer, "<s>"))
    assert (text(reply), reply["choices"][0]["matched_stop"], reply["usage"]["completion_tokens"]) == ("", "<s>", 1)
    assert text(ask(server, COMPLETIONS, regex="abc", stop="b", include_stop_str_in_output=True)) == "ab"


@pytest.mark.parametrize(
    "switch",
    [
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"reasoning_effort": "low"},
        {"reasoning": {"enabled": True}},
    ],
)
def test_reasoning_comes_apart_by_default_and_stop_strings_pass_over_it(server, tokenizer, switch):
    fields = switch | towards(tokenizer, "b", "</think>") | {"temperature": 5, "n": 8, "regex": "abc", "stop": "b"}
    messages = [choice["message"] for choice in ask(server, CHAT, **fields)["choices"]]
    assert {message["content"] for message in messages} == {"a"}
    assert {letter for message in messages for letter in message.get("reasoning_content", "")} == {"b"}
    hidden = ask(server, CHAT, include_reasoning=False, **fields)["choices"]
    assert [choice["message"] for choice in hidden] == [{"role": "assistant", "content": "a"}] * 8


def test_the_top_logprobs_of_a_completion_include_the_sampled_token(server, tokenizer):
    for count in 0, 2:
        scored = ask(server, COMPLETIONS, logprobs=count, max_tokens=3, **towards(tokenizer, "b"))["choices"][0]
        logprobs = scored["logprobs"]
        assert [top["b"] for top in logprobs["top_logprobs"]] == logprobs["token_logprobs"]
        assert {len(top) for top in logprobs["top_logprobs"]} <= {count, count + 1}


@pytest.mark.parametrize(
    "field",
    [
        {"bad_words": ["a"]},
        {"allowed_token_ids": [0]},
        {"truncate_prompt_tokens": 1},
        {"return_token_ids": True},
        {"use_beam_search": True},
        {"thinking_token_budget": 0},
        {"modalities": ["text", "audio"]},
        {"web_search_options": {}},
        {"verbosity": "low"},
        {"chat_template": "x"},
        {"documents": [{"text": "a"}]},
        {"input_ids": [5]},
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_field_that_we_lack_is_refused_by_name(server, field):
    response = server.post(CHAT, HELLO | field)
    assert (response.status_code, f"{next(iter(field))} is not supported" in response.text) == (400, True)


def test_values_that_ask_for_nothing_are_accepted(server):
    idle = {"bad_words": [], "modalities": ["text"], "thinking_token_budget": -1, "echo": False, "length_penalty": 1}
    assert text(ask(server, CHAT, **idle)) == text(ask(server, CHAT))


def test_an_echo_that_would_be_huge_is_refused(server, tokenizer):
    prompts = [tokenizer.encode("</think>" * 400)] * 32
    for fields in {"prompt": ["a" * 20_000] * 32}, {"prompt": [prompt * 6 for prompt in prompts]}:
        response = server.post(COMPLETIONS, fields | {"n": 128, "max_tokens": 1, "echo": True})
        assert (response.status_code, "with echo" in response.text) == (400, True)
