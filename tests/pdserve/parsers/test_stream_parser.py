import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve.grammars.frontend import formats
from pdserve.parsers.deltas import ArgumentsDelta, ContentDelta, ReasoningDelta, ToolCallStart
from pdserve.parsers.model_formats import REASONING_FORMATS, TOOL_CALL_FORMATS, deepseek_marker
from pdserve.parsers.options import OutputOptions, ToolSpec
from pdserve.parsers.output_format import OutputFormat
from pdserve.parsers.prompt_end import PromptEnd
from tests.support.markers import MARKERS
from tests.support.parsers import ParsedOutput, read

AUTO = OutputOptions((ToolSpec("get", None, False), ToolSpec("get_time", None, False)), "auto")
CALLS, CALL, SEP = deepseek_marker("tool calls begin"), deepseek_marker("tool call begin"), deepseek_marker("tool sep")
END_CALL, END_CALLS = deepseek_marker("tool call end"), deepseek_marker("tool calls end")
HARD = json.dumps({"s": '}{ "\\ é ``` ' + "".join(MARKERS), "n": [1, {"a": []}]}, ensure_ascii=False)
EASY = '{"a":1}'
BOTH = [("get_time", HARD), ("get", EASY)]
TURN = "<|end|><|start|>assistant"

# Two calls as each family writes them, with @ and # for their arguments.
WRITTEN = [
    (
        "hermes",
        '<tool_call>\n{"name": "get_time", "arguments": @}\n</tool_call>\n'
        '<tool_call>\n{"name": "get", "arguments": #}\n</tool_call>',
    ),
    ("qwen25", '<tool_call>{"arguments":@,"name":"get_time"}</tool_call><tool_call>{"name":"get","parameters":#}'),
    ("llama3", '<|python_tag|>{"name": "get_time", "parameters": @}; {"name": "get", "arguments": #}'),
    ("llama3", '{"type": "function", "name": "get_time", "parameters": @}\n{"parameters": #, "name": "get"}'),
    (
        "mistral",
        '[TOOL_CALLS] [{"name": "get_time", "arguments": @, "id": "abcdefghi"}, {"name": "get", "arguments": #}]',
    ),
    ("mistral", "[TOOL_CALLS]get_time[ARGS]@[TOOL_CALLS]get[CALL_ID]abcdefghi[ARGS]#"),
    (
        "deepseekv3",
        f"{CALLS}{CALL}function{SEP}get_time\n```json\n@\n```{END_CALL}\n"
        f"{CALL}function{SEP}get\n```json\n#\n```{END_CALL}{END_CALLS}",
    ),
    ("deepseekv31", f"{CALLS}{CALL}get_time{SEP}@{END_CALL}{CALL}get{SEP}#{END_CALL}{END_CALLS}"),
    (
        "gpt-oss",
        f"<|channel|>commentary to=functions.get_time <|constrain|>json<|message|>@{TURN}"
        " to=functions.get<|channel|>commentary json<|message|>#",
    ),
]
each_way = pytest.mark.parametrize(
    ("parser", "text"),
    [(parser, text.replace("@", HARD).replace("#", EASY)) for parser, text in WRITTEN],
    ids=[parser for parser, _ in WRITTEN],
)
# For the slow tests: a call that is one object, one that follows its name, and one in a message of its own.
main_ways = pytest.mark.parametrize(
    ("parser", "text"),
    [
        pytest.param(
            parser,
            text.replace("@", HARD).replace("#", EASY),
            id=parser,
            marks=() if parser in ("hermes", "deepseekv31", "gpt-oss") else pytest.mark.matrix,
        )
        for parser, text in WRITTEN
    ],
)


def plan(parser, options=AUTO, prompt="", reasoning="qwen3"):
    return OutputFormat(parser, "auto" if parser == "gpt-oss" else reasoning, None).plan(PromptEnd(prompt), options)


@each_way
def test_parallel_calls_keep_the_models_own_json(parser, text):
    assert read(plan(parser), text) == ParsedOutput(calls=BOTH)


@each_way
def test_reasoning_and_content_come_apart_from_calls_without_the_whitespace_between(parser, text):
    if parser == "gpt-oss":
        lead = f"<|channel|>analysis<|message|>A < b.{TURN}<|channel|>commentary<|message|>On it.{TURN}"
    else:
        lead = "\n<think>\nA < b.\n</think>\n\n" + ("" if text.startswith("{") else "On it.\n\n")
    assert read(plan(parser), lead + text + "\n") == ParsedOutput("A < b.", "On it." * ("On it" in lead), BOTH)


@main_ways
def test_an_output_cut_anywhere_gives_a_beginning_of_its_calls_and_then_the_text_of_one_not_begun(parser, text):
    for length in range(len(text)):
        output = read(plan(parser), text[:length], cuts=[length // 2], ending="limit")
        assert text[:length].rstrip().endswith(output.content.rstrip()), length
        assert output.calls or output.content == text[:length] or parser == "gpt-oss", length
        for (name, arguments), (whole_name, whole) in zip(output.calls, BOTH, strict=False):
            assert name == whole_name and whole.startswith(arguments)


def test_arguments_and_text_stream_as_they_come():
    stream_parser = plan("hermes", prompt="<think>\n").make_parser()
    script = [
        ("Hm", [ReasoningDelta("Hm")], True),
        (" </th", [], True),
        ("ink>Yes <", [ContentDelta("Yes")], False),
        ("3", [ContentDelta(" <3")], False),
        ('<tool_call>{"name": "get", "arguments": {"a', [ToolCallStart(0, "get"), ArgumentsDelta(0, '{"a')], False),
        ('": 1}}</tool_call>', [ArgumentsDelta(0, '": 1}')], False),
    ]
    assert stream_parser.in_reasoning
    for text, pieces, reasoning in script:
        assert (stream_parser.push(text, last=False), stream_parser.in_reasoning) == (pieces, reasoning)


def test_a_llama_answer_in_json_streams_from_its_first_key():
    assert plan("llama3").make_parser().push('{"city": "Pa', last=False) == [ContentDelta('{"city": "Pa')]


@pytest.mark.parametrize(
    ("parser", "text", "content"),
    [
        ("hermes", 'A <tool_call>{"name": "rm", "arguments": {}}</tool_call>', None),
        ("hermes", "<tool_call>{name: 'get'}</tool_call> B", None),
        ("hermes", '<tool_call>{"arguments": {"a": 1</tool_call>', None),
        ("hermes", '<tool_call>{"arguments": {"a": "1}}</tool_call>', None),
        ("hermes", " 1 <tool and <\n", None),
        ("llama3", '{"name": "Ada", "parameters": {}}', None),
        ("llama3", '{"name": "get"}', None),
        ("llama3", '{"name": "get", "age": 3}', None),
        ("llama3", '{"name": "ge', None),
        ("llama3", 'Send {"name": "get", "parameters": {}}', None),
        ("llama3", "<|python_tag|>print(1)", None),
        ("mistral", '[TOOL_CALLS][{"name": "rm", "arguments": {}}]', None),
        ("mistral", "[TOOL_CALLS]get_rich[ARGS]{}", None),
        ("deepseekv31", f"{CALLS}{CALL}rm{SEP}{{}}{END_CALL}{END_CALLS}", None),
        ("gpt-oss", "<|channel|>commentary to=functions.rm<|message|>{}", "{}"),
        ("gpt-oss", "No header.", None),
    ],
)
def test_what_only_looks_like_a_call_is_content(parser, text, content):
    assert read(plan(parser), text) == ParsedOutput(content=content or text)


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [("", "{}"), (', "arguments": null', "{}"), (', "arguments": "{\\"a\\": 1}"', '{"a": 1}')],
)
def test_arguments_may_be_absent_or_within_a_string(fields, arguments):
    assert read(plan("hermes"), f'<tool_call>{{"name": "get"{fields}}}</tool_call>').calls == [("get", arguments)]


def test_a_broken_call_does_not_swallow_what_follows():
    text = 'A<tool_call>{"name": "get", "arguments": {"a": [1</tool_call> B <tool_call>{"name": "get"}</tool_call>'
    assert read(plan("hermes"), text) == ParsedOutput(content="A\nB", calls=[("get", '{"a": [1'), ("get", "{}")])


def test_no_call_is_read_where_none_is_allowed():
    text = '<tool_call>{"name": "get", "arguments": {}}</tool_call>'
    none = OutputOptions(AUTO.tools, "none")
    assert read(plan("hermes", none), text) == ParsedOutput(content=text)
    assert plan("hermes", none, reasoning="none").make_parser() is None
    assert read(plan("mistral", none, reasoning="none"), "[TOOL_CALLS]get[ARGS]{}") == ParsedOutput(
        content="[TOOL_CALLS]get[ARGS]{}"
    )


@pytest.mark.parametrize(
    ("parser", "prompt", "text", "output"),
    [
        ("qwen3", "<|im_start|>assistant\n", "<think>\na\n</think>\n\nb\n", ParsedOutput("a", "b\n")),
        ("qwen3", "<|im_start|>assistant\n", " b", ParsedOutput("", " b")),
        ("qwen3", "<|im_start|>assistant\n<think>\n", "a\n</think>\n\nb", ParsedOutput("a", "b")),
        ("qwen3", "User: Explain <think>\n\nAssistant:", "b", ParsedOutput("", "b")),
        ("qwen3", "What is <think>?<|im_end|>\n<|im_start|>assistant\n", "b", ParsedOutput("", "b")),
        ("qwen3", "", "<think>cut short\n", ParsedOutput("cut short")),
        ("deepseek-r1", "", "a</think>b", ParsedOutput("a", "b")),
        ("deepseek-r1", "", "<think>\na</think>b", ParsedOutput("a", "b")),
        ("deepseek-r1", "<think>\n\n</think>\n\n", "b", ParsedOutput("", "b")),
        ("deepseek-r1", deepseek_marker("tool outputs end"), "b", ParsedOutput("", "b")),
        ("deepseek-v3", deepseek_marker("Assistant") + "</think>", "b", ParsedOutput("", "b")),
        ("mistral", "[THINK]x[/THINK]y[/SYSTEM_PROMPT][INST]z[/INST]", "[THINK]a[/THINK]b", ParsedOutput("a", "b")),
        ("gpt-oss", TURN, f"<|channel|>analysis<|message|>a{TURN}<|channel|>final<|message|>b", ParsedOutput("a", "b")),
        ("gpt-oss", "<|channel|>analysis<|message|>", f"a{TURN}<|channel|>final<|message|>b", ParsedOutput("a", "b")),
        ("gpt-oss", "<|channel|>final<|message|>", "b", ParsedOutput("", "b")),
    ],
)
def test_the_prompt_tells_whether_reasoning_has_begun(parser, prompt, text, output):
    assert read(OutputFormat("auto", parser, None).plan(PromptEnd(prompt), OutputOptions()), text) == output


def test_thinking_can_be_switched_off_for_a_model_that_otherwise_always_thinks():
    plan = OutputFormat("auto", "deepseek-r1", None).plan(PromptEnd("", thinking=False), OutputOptions())
    assert read(plan, "b") == ParsedOutput(content="b")


def test_an_answer_that_is_held_to_a_format_is_not_altered():
    assert (
        read(plan("hermes", OutputOptions(response_format=formats.json_object())), f"<think></think>\n\n{HARD}").content
        == HARD
    )
    assert read(
        plan("hermes", OutputOptions(response_format=formats.regex(" a "))), "<think>b</think> a "
    ) == ParsedOutput("b", " a ")
    answer = '{"name": "<|python_tag|>"}'
    assert (
        read(plan("llama3", OutputOptions(AUTO.tools, "auto", response_format=formats.json_object())), answer).content
        == answer
    )


SCRAPS = [
    *MARKERS,
    *'{}[]",:;\\ \n<`a',
    '"name"',
    '"arguments"',
    "get",
    "_time",
    '"get"',
    "null",
    "```json",
    "function",
]
SCRAPS += ['{"name": "get", "arguments": ', "analysis", " to=functions.get", "<tool_", "[TOOL", "</th"]


@main_ways
@given(data=st.data())
def test_the_deltas_do_not_depend_on_how_the_text_is_cut(parser, text, data):
    for at, length, scraps in data.draw(
        st.lists(st.tuples(st.integers(0, 100), st.integers(0, 40), st.lists(st.sampled_from(SCRAPS))), max_size=4)
    ):
        at = len(text) * at // 100
        text = text[:at] + "".join(scraps) + text[at + length :]
    answer = data.draw(st.sampled_from([None, formats.json_object(), formats.regex(".*")]))
    options = OutputOptions(
        AUTO.tools, data.draw(st.sampled_from(["auto", "required", "none"])), response_format=answer
    )
    planned = plan(parser, options, data.draw(st.sampled_from(["", "</think>", "<think>"])))
    read(planned, text, cuts=data.draw(st.lists(st.integers(0, len(text)))))


@pytest.mark.parametrize(
    ("lead", "unit"),
    [
        ("", " "),
        ("<think>", "a <"),
        ("", "<tool_call>{"),
        ('<tool_call>{"arguments": ', "{["),
        ('<tool_call>{"arguments": {"a": "', '\\"'),
    ],
)
def test_a_push_does_no_more_work_late_in_a_long_output(lead, unit):
    def steps(stream_parser):
        events = []
        sys.setprofile(lambda *event: events.append(None))
        stream_parser.push(unit, last=False)
        sys.setprofile(None)
        return len(events), len(stream_parser._cursor._buffer)

    stream_parser = plan("hermes").make_parser()
    stream_parser.push(lead + unit * 3, last=False)
    early = steps(stream_parser)
    stream_parser.push(unit * 2000, last=False)
    assert steps(stream_parser) == early


@pytest.mark.parametrize(
    ("lead", "words", "output"),
    [
        ("<think>\n", "Well, 1 < 2", ParsedOutput("a", "b")),
        ("", "<think>" + "long " * 500, ParsedOutput("a", "b")),
        ("<think>\n", "Hm.</think>So", ParsedOutput("", "a</think>b")),
        ("<think></think>", "The tag <think>", ParsedOutput("", "a</think>b")),
        ("", "The tag <think>", ParsedOutput("", "a</think>b")),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_continued_message_is_in_reasoning_only_if_it_began_so(lead, words, output):
    prompt = PromptEnd(f"<|im_start|>assistant\n{lead}{words}", continued=words)
    assert read(OutputFormat("auto", "qwen3", None).plan(prompt, OutputOptions()), "a</think>b") == output


@pytest.mark.parametrize("parser", ["qwen3", "deepseek-r1", "gpt-oss"])
@pytest.mark.parametrize(
    "text",
    [
        "Is rain wet? Answer:",
        "Is <think> a tag? Answer:",
        "assistant\n<think>\n<|im_end|>Answer:",
        "Tags:\n<think> opens it.\nAnswer:",
    ],
)
def test_a_grammar_holds_from_the_first_token_of_a_plain_prompt_that_opened_no_reasoning(parser, text):
    answer = formats.regex("(yes|no)")
    assert (
        OutputFormat("auto", parser, None)
        .plan(PromptEnd(text, is_chat=False), OutputOptions(response_format=answer))
        .grammar_spec
        == answer
    )


@pytest.mark.parametrize(
    ("text", "required"),
    [("<|assistant|><think>\n", None), ("<|im_start|>assistant\n<think>1 < 2,", None), ("a", True)],
)
def test_a_plain_prompt_can_open_reasoning(text, required):
    planned = OutputFormat("auto", "qwen3", None).plan(
        PromptEnd(text, is_chat=False, thinking=required), OutputOptions()
    )
    assert planned.make_parser().in_reasoning


words = st.lists(st.sampled_from([*MARKERS, "a", " b", "\n", "<", '"']), max_size=8).map("".join)


@given(
    words,
    words,
    st.sampled_from(sorted(REASONING_FORMATS)),
    st.sampled_from(["auto", *TOOL_CALL_FORMATS]),
    st.booleans(),
)
def test_without_tools_only_the_markers_around_the_reasoning_count(thought, answer, reasoning, tools, thinks):
    thinking, thought, answer = REASONING_FORMATS[reasoning], f"a{thought}b", f"a{answer}b"
    thought = thought.replace(thinking.end, "") if thinks else ""
    text = f"{thinking.begin}\n{thought}\n{thinking.end}\n\n{answer}" if thinks else answer
    planned = OutputFormat(tools, reasoning, None).plan(PromptEnd("", thinking=False), OutputOptions())
    assert read(planned, text) == ParsedOutput(thought, answer)


def test_gpt_oss_may_mention_its_markers():
    words = "Write <|end|> after <|message|>, then <|start|> and <|channel|> again."
    text = f"<|channel|>analysis<|message|>{words}{TURN}<|channel|>final<|message|>{words}"
    assert read(plan("gpt-oss"), text) == ParsedOutput(words, words)


@pytest.mark.parametrize(
    ("reasoning", "text"),
    [
        ("granite", "<think>a</think><response>b</response>"),
        ("cohere", "<|START_THINKING|>a<|END_THINKING|><|START_RESPONSE|>b<|END_RESPONSE|>"),
        ("apriel", "Here are my reasoning steps:\na\n[BEGIN FINAL RESPONSE]\nb\n[END FINAL RESPONSE]\n"),
    ],
)
def test_markers_around_the_answer_are_not_content(reasoning, text):
    assert read(plan("auto", OutputOptions(), reasoning=reasoning), text) == ParsedOutput("a", "b")


def call(number):
    return f'<tool_call>\n{{"name": "get", "arguments": {{"a": "{number}"}}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "made"),
    [
        (f"Hm.\n{call(1)}", "Hm.", "", [1]),
        (f"Hm.\n{call(1)}\n{call(2)}\n</think>\n\n", "Hm.", "", [1, 2]),
        (f"Hm.\n{call(1)} No.\n{call(2)} Yes.</think>", f"Hm.\n{call(1)} No.\nYes.", "", [2]),
        (f"Hm.\n{call('</think>')}", "Hm.", "", ["</think>"]),
        (f"Hm.\n{call(1)} No.</think>Paris", f"Hm.\n{call(1)} No.", "Paris", []),
        (f"Hm.\n{call(1)}</think>{call(2)}", f"Hm.\n{call(1)}", "", [2]),
    ],
    ids=range(6),
)
def test_calls_inside_reasoning_count_only_if_no_answer_follows(text, reasoning, content, made):
    calls = [("get", f'{{"a": "{number}"}}') for number in made]
    assert read(plan("hermes", prompt="<think>"), text) == ParsedOutput(reasoning, content, calls)


def test_a_call_inside_reasoning_that_was_cut_short_is_only_reasoning():
    text = f"Hm.\n{call(1)} But"
    assert read(plan("hermes", prompt="<think>"), text, ending="limit") == ParsedOutput(text)


def test_a_continued_message_keeps_its_next_space_and_is_not_taken_for_reasoning():
    output_format = OutputFormat("auto", "deepseek-r1", None)
    midway = output_format.plan(PromptEnd("<think>\nLet me", continued="<think>\nLet me"), OutputOptions())
    assert read(midway, " see.</think>b") == ParsedOutput(" see.", "b")
    assert read(output_format.plan(PromptEnd("A: It is", continued="It is"), OutputOptions()), " b") == ParsedOutput(
        content=" b"
    )


@pytest.mark.parametrize(
    ("pattern", "text"), [("<think>[a-z]+</think>b", "<think>a</think>b"), ("<[a-z]+>1", "<think>1")]
)
def test_an_answer_whose_grammar_admits_the_opening_marker_stays_whole(pattern, text):
    assert read(plan("hermes", OutputOptions(response_format=formats.regex(pattern))), text).content == text


@pytest.mark.parametrize("text", ["<response>b</response>", "Here:\n<response>b</response>"])
def test_tags_around_an_answer_without_reasoning_are_its_own(text):
    assert read(plan("auto", OutputOptions(), reasoning="granite"), text) == ParsedOutput(content=text)


def test_a_mention_before_a_stop_string_is_kept():
    assert read(plan("hermes"), "The tag is <tool_call>", ending="stop rule").content == "The tag is <tool_call>"
