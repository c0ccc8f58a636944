"""PDSERVE_TEST_TEMPLATES may name a folder of *.jinja files, on which the properties are then tested too."""

import functools
import json
import os
import re
from collections import Counter
from pathlib import Path

import msgspec
import pytest
from transformers import AutoTokenizer

from pdserve.api.input.bodies import ChatMessage, ToolDefinition
from pdserve.api.input.chat_template import budget
from pdserve.api.input.chat_template.render import render_prompt
from pdserve.api.input.chat_template.tags import TAG_PREFIX
from pdserve.api.input.chat_template.tools_in_prompt import HOW_TO_CALL
from pdserve.api.input.tokenizer import Tokenizer
from pdserve.errors import RequestError
from pdserve.parsers.output_format import OutputFormat
from tests.support import markers, models
from tests.support.agent_chats import AgentChat
from tests.support.templates import (
    OBJECT,
    OTHER_IDS,
    REASONING,
    STRING,
    TEMPLATES,
    RandomChat,
    refusing,
    template,
    when,
)

FOLDER = os.environ.get("PDSERVE_TEST_TEMPLATES")
PUBLISHED = {path.name: path.read_text("utf-8") for path in sorted(Path(FOLDER).glob("*.jinja"))} if FOLDER else {}
assert PUBLISHED or not FOLDER, f"{FOLDER} has no *.jinja files"
ALL = TEMPLATES | PUBLISHED
CHATS = 100 if FOLDER else 40
REFUSAL = "{{ raise_exception('never') }}"
KIMI_CALLS = (
    "<|tool_calls_section_begin|>{% for call in m.tool_calls %}<|tool_call_begin|>{{ call.id }}"
    "<|tool_call_argument_begin|>" + OBJECT + "<|tool_call_end|>{% endfor %}<|tool_calls_section_end|>"
)
MISTRAL_CALLS = (
    "{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}[ARGS]"
    + OBJECT
    + "{% endfor %}"
)
TOOL = {"function": {"name": "f", "description": "Finds."}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    models.save_tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.bos_token = "<begin>"
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def oracle(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def render(folder):
    load = functools.cache(lambda source: (Tokenizer(folder, source), OutputFormat("auto", "auto", source)))

    def render(source, *messages, tools=(), continues=False, **variables):
        return render_prompt(
            *load(TEMPLATES.get(source, source)),
            msgspec.convert(messages, list[ChatMessage]),
            tools=msgspec.convert(tools, list[ToolDefinition]),
            variables=variables,
            add_generation_prompt=not continues,
            continue_final_message=continues,
        )

    return render


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calling(*ids, arguments='{"a": 1}', content=None, **fields):
    calls = [{"id": id, "function": {"name": "f", "arguments": arguments}} for id in ids]
    return say("assistant", content, tool_calls=calls, **fields)


def result(id, content="done"):
    return say("tool", content, tool_call_id=id)


ASK, AGAIN, ANSWER = say("user", "Q"), say("user", "R"), say("assistant", "A")


@pytest.mark.parametrize("name", ALL)
def test_every_word_reaches_the_prompt_or_the_request_is_refused(render, name):
    outcomes = Counter()
    for seed in range(CHATS):
        maker = RandomChat(seed)
        chat = maker.make()
        try:
            prompt = render(ALL[name], *chat.messages, tools=chat.tools, continues=chat.continues)
        except RequestError as error:
            cause = str(error)
            by_template = "chat template refused" in cause
            assert by_template or (maker.unruly and re.search(r"leaves .* messages\[\d+\]", cause)), (seed, cause)
            assert name in PUBLISHED, (seed, cause)
            assert TAG_PREFIX not in cause
            outcomes[re.sub(r"\d+", "N", cause)] += 1
            continue
        # A published template may strip earlier reasoning, and the small ones never do.
        words = chat.words + (chat.reasoning if name in TEMPLATES else [])
        assert [word for word in words if word not in prompt] == [], seed
        misprints = ("None", "'type': 'text'", '"type": "text"', '\\"city\\"', "'city': 'word", TAG_PREFIX)
        assert [text for text in misprints if text in prompt and text not in ALL[name]] == [], seed
        assert not chat.continues or prompt.endswith(chat.messages[-1]["content"]), seed
        outcomes["whole"] += 1
    print(name, dict(outcomes))


@pytest.mark.parametrize("name", [name for name in ALL if "from the user only" not in name])
@pytest.mark.parametrize("roles", ["user", "system user", "system user assistant user"])
def test_the_prompt_is_that_of_transformers_in_the_format_that_the_template_wants(render, oracle, name, roles):
    said = [(role, f" word{index}x\n") for index, role in enumerate(roles.split())]
    as_strings, as_parts = [say(*each) for each in said], [say(role, parts(text)) for role, text in said]
    options = {"chat_template": ALL[name], "add_generation_prompt": True, "tokenize": False}
    for form in (as_strings, as_parts):
        try:
            expected = oracle.apply_chat_template(form, **options)
        except Exception:  # a template refuses in any way it likes
            continue
        if all(text.strip() in expected for _, text in said):
            assert render(ALL[name], *as_strings) == render(ALL[name], *as_parts) == expected
            return
    try:
        prompt = render(ALL[name], *as_strings)
    except RequestError as error:
        assert name in PUBLISHED and "chat template refused" in str(error)
    else:
        assert all(text.strip() in prompt for _, text in said)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("strings", "<user>a\nb<end><assistant>c\nd<end>"),
        ("parts", "<user>ab<end><assistant>cd<end>"),
        ("first part only", "<user>a\nb<end><assistant>c\nd<end>"),
        ("parts from the user only", "<user>ab<end><assistant>c\nd<end>"),
        ("strings from the user only", "<user>a\nb<end><assistant>cd<end>"),
    ],
)
def test_parts_are_joined_unless_the_template_shows_each(render, name, expected):
    assert render(name, say("user", parts("a", "b")), say("assistant", parts("c", "d"))) == expected + "<assistant>"


CALL, DONE = '<call>f {"a": 1}<end>', "<tool>done<end>"
MOVED = {
    "no system": ([say("system", "S"), ASK], "<user>S\n\nQ<end>"),
    "first system only": (
        [say("system", "S"), say("developer", "D"), ASK, ANSWER, say("system", "T"), AGAIN],
        "<system>S\n\nD<end><user>Q<end><assistant>A<end><user>T\n\nR<end>",
    ),
    "last system only": ([say("system", "S"), ASK, say("system", "T")], "<system>S<end><user>Q\n\nT<end>"),
    "system only before a question": (
        [say("system", "S"), ASK, calling("x"), result("x")],
        f"<user>S\n\nQ<end><assistant>{CALL}{DONE}",
    ),
    "last of each run": ([ASK, AGAIN], "<user>Q\n\nR<end>"),
    "known roles only": ([ASK, ANSWER, say("critic", "C")], "<user>Q<end><assistant>A<end><user>critic: C<end>"),
    "knows no tools": (
        [ASK, calling("x", content="A"), result("x", None)],
        '<user>Q<end><assistant>A\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call><end>'
        "<user>Tool result: <end>",
    ),
    "first call only": (
        [ASK, calling("x", "y"), result("x"), result("y")],
        f"<user>Q<end><assistant>{CALL}{DONE}<assistant>{CALL}{DONE}",
    ),
    "no text beside calls": (
        [ASK, calling("x", content="A"), result("x")],
        f"<user>Q<end><assistant>A<end><assistant>{CALL}{DONE}",
    ),
    "no text beside calls, and alternates": (
        [ASK, calling("x", content="B"), result("x"), ANSWER, AGAIN],
        f"<user>Q<end><assistant>{CALL}{DONE}<assistant>B\n\nA<end><user>R<end>",
    ),
}


@pytest.mark.parametrize("name", MOVED)
def test_what_a_template_leaves_out_moves_to_where_it_is_shown(render, name):
    messages, expected = MOVED[name]
    assert render(name, *messages) == expected + "<assistant>"


def test_a_message_is_missed_even_if_its_text_is_elsewhere_in_the_prompt(render):
    assert render("no system", say("system", "user"), say("user", "user")) == "<user>user\n\nuser<end><assistant>"


@pytest.mark.parametrize(
    ("name", "text", "shown"),
    [
        ("removes its switch", "/no_think", ""),
        ("splits off reasoning", "<think>a</think>", ""),
        ("splits off reasoning", parts("<think>a", "</think>b"), "b"),
        ("trims", " \n", ""),
        ("escapes", 'é"', '"\\u00e9\\""'),
        (template(content="{{ m.content | upper | urlencode }}"), "a b", "A%20B"),
    ],
)
def test_a_templates_own_edits_are_no_loss(render, name, text, shown):
    messages = [say(role, text) for role in ("system", "user", "assistant")]
    assert render(name, *messages) == f"<system>{shown}<end><user>{shown}<end><assistant>{shown}<end><assistant>"


@pytest.mark.parametrize("text", ["A<think>cut", "<think>a</think>A<think>cut"])
def test_a_template_may_strip_reasoning_that_was_never_closed(render, text):
    source = template(content="{{ m.content.split('</think>')[-1].split('<think>')[0] }}")
    assert render(source, ASK, say("assistant", text), AGAIN) == render(source, ASK, ANSWER, AGAIN)


def test_tools_that_a_template_never_shows_are_listed_in_the_system_message(render):
    listed = (
        "You can call these tools:\n"
        '{"name": "f", "description": "Finds.", "parameters": {"type": "object", "properties": {}}}\n\n'
    )
    example = '<tool_call>\n{"name": "tool_name", "arguments": {"parameter_name": "value"}}\n</tool_call>'
    listed += HOW_TO_CALL.format(example=example)
    messages = say("system", "S"), ASK
    assert render("knows no tools", *messages, tools=[TOOL]) == f"<system>S\n\n{listed}<end><user>Q<end><assistant>"
    assert render("questions and answers only", ASK, tools=[TOOL]) == f"<user>{listed}\n\nQ<end><assistant>"
    assert "You can call" not in render("strings", *messages, tools=[TOOL])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (template(shown="loop.last"), r"leaves the text of messages\[0\] \(role 'user'\) out"),
        (template(shown="m.role == 'user'"), r"leaves the text of messages\[1\] \(role 'assistant'\) out"),
        (template(content="{{ m.content[:50] }}"), r"leaves the text of messages\[2\]"),
        (template(content=when("m.content[0] == 'R'", REFUSAL, STRING)), r"^messages\[3\]: .* never$"),
        (REFUSAL, r"^the model's chat template refused the messages: never$"),
    ],
)
def test_a_refusal_names_the_message_and_the_cause(render, source, cause):
    with pytest.raises(RequestError, match=cause):
        render(source, ASK, ANSWER, say("user", "long " * 20), AGAIN, ANSWER, ASK)


def test_the_check_sees_the_clients_variables(render):
    source = template(shown="not (hide and m.role == 'assistant')")
    assert "<assistant>A" in render(source, ASK, ANSWER, AGAIN)
    with pytest.raises(RequestError, match=r"messages\[1\]"):
        render(source, ASK, ANSWER, AGAIN, hide=True)


def test_a_message_with_calls_cannot_be_continued(render):
    with pytest.raises(RequestError, match=r"messages\[1\], which would cut off its tool calls"):
        render("strings", ASK, calling("x", content="A"), continues=True)


@pytest.mark.parametrize(
    "answer",
    [
        ANSWER | {"reasoning_content": "T"},
        ANSWER | {"reasoning": "T"},
        ANSWER | {"reasoning": "T", "reasoning_content": "T"},
        say("assistant", [{"type": "thinking", "thinking": "T"}, *parts("A")]),
    ],
)
def test_earlier_reasoning_goes_where_the_template_reads_it(render, answer):
    expected = {
        "strings": "<think>T</think>A",
        "reads reasoning": "TA",
        "reads thinking": "TA",
        "reads a thinking part": "TA",
        "reads no reasoning": "<think>\nT\n</think>A",
        template(reasoning=when("thinking", "{{ m.reasoning_content }}")): "A",
        template(reasoning="", content="{{ m.content.split('</think>')[-1] }}"): "A",
    }
    for name, shown in expected.items():
        assert render(name, ASK, answer, AGAIN) == f"<user>Q<end><assistant>{shown}<end><user>R<end><assistant>"


def test_reasoning_joins_that_which_the_text_already_has(render):
    answer = say("assistant", "<think>U</think>A", reasoning="T")
    assert "<assistant><think>\nT\nU</think>A<end>" in render("reads no reasoning", ASK, answer, AGAIN)


def test_text_joins_the_reasoning_where_calls_may_have_only_one_beside_them(render):
    only_one = when("m.tool_calls and m.content and m.thinking", "{{ raise_exception('not both') }}", STRING)
    source = template(reasoning="{{ m.thinking }}", content=only_one)
    assert f"<assistant>T\n\nA{CALL}" in render(source, ASK, calling("x", content="A", reasoning="T"), result("x"))


def test_parallel_calls_become_turns_where_the_template_takes_one_at_a_time(render):
    def order(form):
        messages = calling("x", "y", "z"), result("y"), result("x"), AGAIN
        return re.findall(r"<role>(.*)\n", render(markers.template(form), *messages))[:6]

    assert order("llama3") == order("gpt-oss") == ["assistant", "tool x", "assistant", "tool y", "assistant", "user"]
    assert order("hermes") == ["assistant", "tool x", "tool y", "user", "assistant"]


@pytest.mark.parametrize("arguments", ['{"a": 1}', {"a": 1}])
@pytest.mark.parametrize("name", ["strings", "prints arguments", "adds content to a string"])
def test_earlier_arguments_take_the_format_that_the_template_needs(render, name, arguments):
    assert render(name, calling("x", arguments=arguments)) == f"<assistant>{CALL}<assistant>"


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("{", '{"arguments": "{"}'),
        ("{}{}", '{"arguments": "{}{}"}'),
        ("[1]", '{"arguments": "[1]"}'),
        (" ", "{}"),
        ("null", "{}"),
    ],
)
def test_earlier_arguments_that_are_no_object_are_kept(render, arguments, shown):
    assert f"<call>f {shown}<end>" in render("strings", calling("x", arguments=arguments))
    assert f"<call>f {arguments}<end>" in render("prints arguments", calling("x", arguments=arguments))


@pytest.mark.parametrize("arguments", ["[" * 99999, "[" * 200 + "]" * 200], ids=["open", "closed"])
def test_earlier_arguments_that_are_nested_too_deeply_are_kept_as_text(render, arguments):
    assert f'<call>f {{"arguments": "{arguments}"}}<end>' in render("strings", calling("x", arguments=arguments))


def test_the_limits_on_a_bodys_json_hold_for_all_its_arguments_together(render):
    message = calling("x", arguments='{"a": [' + "{}," * 100_000 + "0]}")
    assert render("prints arguments", message)
    with pytest.raises(RequestError, match="lists, objects and strings"):
        render("strings", calling("x", arguments='"'), *[message] * 3)  # an open quote must not hide the rest


def test_a_request_costs_one_more_render_or_two_if_something_is_moved(render, monkeypatch):
    messages = [ASK, ANSWER] * 100
    render("no system", ASK)  # the probes
    renders = []
    render_chat = Tokenizer.render_chat
    monkeypatch.setattr(Tokenizer, "render_chat", lambda *args, **kw: renders.append(1) or render_chat(*args, **kw))
    render("no system", *messages)
    assert len(renders) == 2
    render("no system", say("system", "S"), *messages)
    assert len(renders) == 2 + 3


def test_a_template_that_looks_back_from_every_message_is_stopped(render, monkeypatch):
    monkeypatch.setattr(budget, "BASE_CALLS", 0)
    linear = "{% for m in messages %}{{ m.content }}{% endfor %}"
    quadratic = (
        "{% for m in messages %}{% for other in messages %}{{ other.name }}{% endfor %}{{ m.content }}{% endfor %}"
    )
    messages = [say("user", "a")] * 300
    assert render(linear, *messages) == "a" * 300
    with pytest.raises(RequestError, match="takes too long to render 300 messages"):
        render(quadratic, *messages)


def test_an_earlier_answer_that_mentions_the_end_of_reasoning_is_not_cut_there(render):
    source = """{% for m in messages %}{% if m.reasoning_content is string %}{{ m.reasoning_content + m.content }}
    {%- else %}{{ m.content.split('</think>')[-1] }}{% endif %}{% endfor %}"""
    mention = 'Use text.split("</think>") here.'
    assert mention in render(source, say("user", "a"), say("assistant", mention), say("user", "b"))


# Conversations as agents send them back


@pytest.mark.parametrize("name", ALL)
def test_an_agents_conversation_is_never_refused_and_loses_no_word(render, name):
    try:
        render(ALL[name], ASK, ANSWER, AGAIN, tools=[TOOL])
    except RequestError:
        assert name in PUBLISHED
        pytest.skip("it does not run under transformers as it is")
    for seed in range(CHATS // 4):
        chat = AgentChat(seed)
        prompt = render(ALL[name], *chat.requests[-1], tools=chat.tools)
        sent = json.dumps([chat.requests[-1], chat.tools])
        assert [word for word in chat.words if word in sent and word not in prompt] == [], seed
        # With no ids in the prompt, results must come in the order of their calls.
        results = sorted((word for word in chat.called if word in sent), key=prompt.index)
        assert results == sorted(results, key=lambda word: prompt.index(chat.called[word])), seed


def extends(prompt, earlier):
    """Whether a prompt begins with an earlier one, up to that one's last word."""
    *_, last_word = re.finditer(r"word\d+x", earlier)
    return prompt.startswith(earlier[: last_word.end()])


MOVE_EARLIER_TURNS = ("last system only", "system only before a question", "last of each run")


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in MOVE_EARLIER_TURNS])
def test_each_prompt_of_an_agent_begins_with_the_one_before(render, name):
    for seed in range(4):
        chat = AgentChat(seed)
        prompts = [render(name, *messages, tools=chat.tools) for messages in chat.requests]
        for turn in range(1, len(prompts)):
            # Such a template has one place for all the text of an exchange, which is known only at its end.
            ends_exchange = any(m["role"] == "user" for m in chat.requests[turn][len(chat.requests[turn - 1]) :])
            if not (ends_exchange and "alternates" in name):
                assert extends(prompts[turn], prompts[turn - 1]), (seed, turn)


def test_results_follow_their_calls_in_order(render):
    first, second, third = (calling(id, arguments={"a": id}) for id in "xyz")
    messages = ASK, first, second, third, say("system", "S"), result("z", "Z"), result("y", "Y")
    calls = "".join(f'<call>f {{"a": "{id}"}}' for id in "yzx")
    expected = f"<user>Q<end><assistant>{calls}<end><tool>Y<end><tool>Z<end><system>S<end><assistant>"
    assert render("strings", *messages) == expected


def test_ids_take_the_form_that_the_template_needs(render):
    results = when("m.role == 'tool'", "[{{ m.tool_call_id }}]")
    short = template(head=refusing(OTHER_IDS), content=results + STRING, arguments="[{{ call.id }}]" + OBJECT)
    named = template(content=results + STRING).replace("{{ call.function.name }}", "[{{ call.id }}]")
    given = ("call_1", "toolu_01AbCdEfGhIjKlMnOpQrStUv", "abcDEF123", "functions.f:7")

    def ids(source):
        found = re.findall(r"\[(.*?)\]", render(source, ASK, calling(*given), *map(result, given)))
        assert found[:4] == found[4:] and len(set(found)) == 4
        return found[:4]

    assert all(re.fullmatch("[A-Za-z0-9]{9}", id) for id in ids(short)) and ids(short)[2] == "abcDEF123"
    assert ids(named) == ["functions.f:0", "functions.f:1", "functions.f:2", "functions.f:7"]


@pytest.mark.parametrize(
    ("call", "written", "shown"),
    [
        (KIMI_CALLS, "7", "functions.f:7"),
        (MISTRAL_CALLS, "abcDEF123", "abcDEF123"),
    ],
    ids=["kimi", "mistral"],
)
def test_an_id_that_the_model_repeats_is_unique_for_the_client_and_the_models_own_in_the_prompt(
    render, call, written, shown
):
    turn = "<|{{ m.role }}|>{{ m.tool_call_id }}{{ m.content }}" + when("m.tool_calls", call) + "<|end|>"
    source = "{{ tools }}{% for m in messages %}" + turn + "{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    output_format = OutputFormat("auto", "auto", source)
    ids = [output_format.tool_call_id(seed, 0, index, written) for seed, index in [(1, 0), (1, 1), (2, 0)]]
    assert len(set(ids)) == 3 and all(re.fullmatch("[a-zA-Z0-9_-]{1,40}", id) for id in ids)

    results = [say("tool", f" result {number}", tool_call_id=id) for number, id in enumerate(ids)]
    prompt = render(source, ASK, calling(*ids[:2]), results[1], results[0], calling(ids[2]), results[2])
    assert re.findall(rf"{shown} result (\d)", prompt) == ["0", "1", "2"]
    assert prompt.count(shown) == 6


def test_only_a_schema_that_the_template_fails_on_is_simplified(render):
    def tool(name, schema):
        return {"function": {"name": name, "parameters": {"properties": {"a": schema}}}}

    tools = [tool("f", {"type": "integer", "minimum": 1}), tool("g", {"type": ["null", "string"], "description": "D."})]
    expected = '<tool>f  a:integer <tool>g  a:string D. JSON schema: {"type": ["null", "string"]}<user>'
    assert render("needs plain types", ASK, tools=tools).startswith(expected)


def test_a_system_message_after_a_result_does_not_make_the_template_strip_reasoning(render):
    in_last_exchange = "'user' not in messages[loop.index0:] | map(attribute='role')"
    source = template(head=refusing("m.role == 'system'"), reasoning=when(in_last_exchange, REASONING))
    prompt = render(source, ASK, calling("x", reasoning="T"), result("x"), say("developer", "D"))
    assert prompt == f"<user>Q<end><assistant><think>T</think>{CALL}<tool>done\n\nsystem: D<end><assistant>"


def test_a_marker_that_is_quoted_or_in_arguments_is_not_cut(render):
    source = template(content="{{ m.content.split('</think>')[-1] }}", calls="[]", reasoning="")
    prompt = render(source, ASK, calling("x", content="Use `</think>`.", arguments={"a": "b</think>c"}), result("x"))
    assert '<assistant>Use `</think>`.\n<tool_call>\n{"name": "f", "arguments": {"a": "b</think>c"}}' in prompt


def test_the_content_parts_of_other_apis_are_read(render):
    thoughts = [{"type": "redacted_thinking", "data": "x"}, {"type": "thinking", "thinking": parts("T", "U")}]
    answer = say("assistant", [*thoughts, {"type": "reasoning", "text": "V"}, {"type": "output_text", "text": "A"}])
    assert "<assistant><think>TU\n\nV</think>A<end>" in render("strings", ASK, answer, AGAIN)
