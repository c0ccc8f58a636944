"""A turn that a chat template wrote is read back by `auto`. PDSERVE_TEST_TEMPLATES names a folder of further ones."""

import json
import os
import re
from itertools import product
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from pdserve.errors import RequestError
from pdserve.parsers.call_writer import Call
from pdserve.parsers.fixed_text import words
from pdserve.parsers.output_format import OutputFormat
from pdserve.parsers.prompt_end import PromptEnd
from tests.support.parsers import read
from tests.support.tool_calls import CALLS, OPTIONS, TOOLS

NAME, JSON = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
BARE = "{{ value if value is string else value | tojson }}"
QUOTED = "{{ '<q>' + value + '<q>' if value is string else value | tojson }}"


def template(call, *, start="", separator="", end=""):
    calls = "{% for call in m.tool_calls %}" + call + f"{{{{ {separator!r} if not loop.last }}}}{{% endfor %}}"
    turn = "<|{{ m.role }}|>{{ m.content }}{% if m.tool_calls %}" + start + calls + end + "{% endif %}<|end|>"
    return (
        "{{ tools | tojson }}{% for m in messages %}"
        + turn
        + "{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    )


def pairs(pair, separator=""):
    loop = "{% for key, value in call.function.arguments.items() %}"
    return loop + pair + f"{{{{ {separator!r} if not loop.last }}}}{{% endfor %}}"


def python(value):
    return NAME + "(" + pairs("{{ key }}=" + value, ", ") + ")"


HERMES_CALL = '{"name": "' + NAME + '", "arguments": ' + JSON + "}"
XML_CALL = "<function=" + NAME + ">\n" + pairs("<parameter={{ key }}>\n" + BARE + "{{ '\n' }}</parameter>\n")
XML_CALL += "</function>"
KIMI_CALL = "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>" + JSON + "<|tool_call_end|>"
TABLED = {
    "hermes": template(f"<tool_call>{HERMES_CALL}</tool_call>"),
    "qwen3_coder": template(f"<tool_call>\n{XML_CALL}\n</tool_call>", separator="\n"),
    "pythonic": template(python("{{ value | tojson }}"), start="[", separator=", ", end="]"),
    "lfm2": template(
        python("""{{ "'" + value + "'" if value is string else value }}"""),
        start="<|tool_call_start|>[",
        separator=", ",
        end="]<|tool_call_end|>",
    ),
    "kimi_k2": template(KIMI_CALL, start="<|tool_calls_section_begin|>", end="<|tool_calls_section_end|>"),
}
DERIVED = {
    "other tags": template(f"<|action|> {HERMES_CALL}<|/action|>", separator="\n"),
    "other keys in the tags of hermes": template(
        '<tool_call>{"tool": "' + NAME + '", "input": ' + JSON + "}</tool_call>"
    ),
    "a block around the calls of hermes": template(
        f"<tool_call>{HERMES_CALL}</tool_call>", start="<all>", end="</all>"
    ),
    "an id after the arguments": template(f"<c>{HERMES_CALL[:-1]}" + ', "id": "{{ call.id }}"}</c>'),
    "the tags of qwen3_coder, without its line breaks": template(
        f"<tool_call><function={NAME}>"
        + pairs("<parameter={{ key }}> " + BARE + "</parameter>")
        + "</function></tool_call>"
    ),
    "no tags": template("CALL " + NAME + " WITH " + JSON, separator="\n"),
    "a code fence": template("```tool\n" + HERMES_CALL + "\n```", separator="\n"),
    "numbered": template(
        "<call n={{ loop.index }} to=" + NAME + ">" + JSON + "</call>", start="<calls>", end="</calls>"
    ),
    "with ids": template("<|use|>{{ call.id }}<|name|>" + NAME + "<|args|>" + JSON),
    "xml attributes": template(
        '<use tool="' + NAME + '">' + pairs('<arg key="{{ key }}">' + BARE + "</arg>") + "</use>"
    ),
    "cdata": template("<fn>" + NAME + pairs("<p {{ key }}><![CDATA[" + BARE + "]]></p>") + "</fn>"),
    "json values": template("<fn>" + NAME + pairs("<k>{{ key }}</k><v>{{ value | tojson }}</v>") + "</fn>"),
    "python on lines": template(python("{{ value | tojson }}"), start="<calls>", separator="\n", end="</calls>"),
    "python in a block": template(python("{{ value | tojson }}"), start="<py>[", separator=", ", end="]</py>"),
    "python without quotes": template(python("{{ value }}"), start="<run>[", separator=", ", end="]</run>"),
    "a token for quotes": template("<go>" + NAME + "{{ '{' }}" + pairs("{{ key }}:" + QUOTED, ",") + "}<stop>"),
}
UNREADABLE = {
    "escapes xml": template("<fn>" + NAME + pairs("<p {{ key }}>{{ value | string | e }}</p>") + "</fn>"),
    "keys as tags": template("<fn>" + NAME + pairs("<{{ key }}>" + BARE + "</{{ key }}>") + "</fn>"),
    "the name as a tag": template(f"<tool_call><{NAME}>{JSON}</{NAME}></tool_call>"),
    "drops the keys": template("<tool_call>" + NAME + pairs(" " + BARE) + "</tool_call>"),
    "only commas end its strings": template("<fn>" + NAME + " " + pairs("{{ key }}: " + BARE, ", ") + "</fn>"),
    "no marker": template(python("{{ value | tojson }}")),
}
FOLDER = os.environ.get("PDSERVE_TEST_TEMPLATES")
PUBLISHED = sorted(Path(FOLDER).glob("*.jinja")) if FOLDER else []

# The tokens at which generation stops.
END_OF_TURN = re.compile(
    r"<eos>|<\|(end|im_end|eot_id|eom_id|call|end_of_text|tool_response|assistant_end|END_OF_TURN_TOKEN)(\|>|>)|<turn\|>"
    r"|<seed:eos>|\[e~\[|<SPECIAL_12>|<sep>|<.end▁of▁sentence.>|<\|message_sep\|>\s*$|<\|START_OF_TURN_TOKEN\|>"
)


def render(source, messages, **variables):
    variables |= {"bos_token": "", "eos_token": "<eos>", "enable_thinking": True, "thinking": True}
    for tools in TOOLS, None:
        try:
            return render_jinja_template([messages], tools, chat_template=source, **variables)[0][0]
        except Exception:  # a template refuses in any way it likes
            continue
    return ""


def shared_start(prompt, text):
    """The start of the text that has the words with which the prompt begins, however they are spaced."""
    length = 0
    for word in words(prompt):
        found = re.compile(rf"\s*{re.escape(word)}").match(text, length)
        if not found:
            break
        length = found.end()
    return prompt if text.startswith(prompt) else text[:length]


def written_turn(source, calls, content="", reasoning=""):
    """The prompt and the output of a model that made these calls, or None if the template does not show them all."""
    question = {"role": "user", "content": "Question?"}
    prompt = render(source, [question], add_generation_prompt=True).rpartition("Question?")[2]
    for as_text, is_null, is_named in product((False, True), repeat=3):
        message = {"role": "assistant", "content": None if is_null and not content else content, "tool_calls": []}
        if reasoning:
            message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking", "tool_plan"), reasoning)
        for number, call in enumerate(calls):
            arguments = json.dumps(call.arguments, ensure_ascii=False) if as_text else call.arguments
            call_id = f"functions.{call.name}:{number}" if is_named else f"abcdefgh{number}"
            function = {"name": call.name, "arguments": arguments}
            message["tool_calls"].append({"id": call_id, "type": "function", "function": function})
        text = render(source, [question, message]).rpartition("Question?")[2]
        if text.count("write") >= len(calls) and all(call.name in text for call in calls):
            header = shared_start(prompt, text)
            output = text.removeprefix(header).removeprefix(
                "<|CHATBOT_TOKEN|>"
            )  # Command R's prompt has more before it
            last_name = output.rindex(calls[-1].name)
            end = END_OF_TURN.search(output)
            if end and end.start() < last_name:  # the template makes several turns of it
                return None
            # A template may leave out of an earlier turn the marker with which its prompt opens the reasoning.
            closes_reasoning = re.search(r"</think>|\[BEGIN FINAL", output) and "<think>" not in output
            return prompt if closes_reasoning else header, output[: end.start() if end else None]
    return None


def assert_reads_back(source, calls, content="", reasoning=""):
    turn = written_turn(source, calls, content, reasoning)
    if turn is None:
        return False
    prompt, text = turn
    output = read(OutputFormat("auto", "auto", source).plan(PromptEnd(prompt), OPTIONS), text)
    assert output.decoded_calls == [(call.name, call.arguments) for call in calls], text
    # Some templates show the content as reasoning, and some leave either out.
    said = (output.reasoning + " " + output.content).split()
    assert said == [word for word in (reasoning, content) if word and word in text], text
    assert reasoning not in text or output.reasoning.startswith(reasoning)
    return True


@pytest.mark.parametrize("name", [*TABLED, *DERIVED])
def test_the_format_of_a_template_is_found_in_the_tables_or_derived(name):
    source = (TABLED | DERIVED)[name]
    assert OutputFormat("auto", "auto", source).tool_format == (name if name in TABLED else "derived")
    assert assert_reads_back(source, CALLS)
    assert assert_reads_back(source, [Call("write", {"count": 1})], content="Content.")


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_template_whose_calls_do_not_read_back_gets_no_format(name):
    with pytest.raises(RequestError, match='Use tool_choice "required"'):
        OutputFormat("auto", "auto", UNREADABLE[name]).plan(PromptEnd(""), OPTIONS)


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [("pythonic", "[", "]"), ("lfm2", "<|tool_call_start|>[", "]<|tool_call_end|>"), ("derived", "<run>[", "]</run>")],
)
def test_where_a_template_forgets_pythons_quotes_both_its_calls_and_the_models_are_read(name, start, end):
    source = template(python("{{ value }}"), start=start, separator=", ", end=end)
    output_format = OutputFormat("auto", "auto", source)
    assert output_format.tool_format == name
    assert assert_reads_back(source, CALLS)
    assert assert_reads_back(source, [Call("write", {"text": "Sad :(", "code": "Still sad :("})])
    output = read(output_format.plan(PromptEnd(""), OPTIONS), start + r'write(text="a, b=c)]\n")' + end)
    assert output.decoded_calls == [("write", {"text": "a, b=c)]\n"})]


def test_a_json_call_may_have_its_name_last():
    source = template('<tool_call>{"arguments": ' + JSON + ', "name": "' + NAME + '"}</tool_call>')
    assert OutputFormat("auto", "auto", source).tool_format == "hermes"
    assert assert_reads_back(source, CALLS)


def test_text_after_a_call_may_begin_as_another_call_would():
    source = DERIVED["a code fence"]
    _, text = written_turn(source, CALLS[1:2])
    output = read(OutputFormat("auto", "auto", source).plan(PromptEnd(""), OPTIONS), text + "\n```py\nx\n```")
    assert (output.calls, output.content) == ([("write_all", "{}")], "```py\nx\n```")


def test_workers_with_different_derived_formats_can_tell():
    described = {OutputFormat("auto", "auto", source).describe_tool_calls() for source in DERIVED.values()}
    assert len(described) == len(DERIVED)


def test_an_id_that_the_template_writes_back_is_the_models_own():
    source = DERIVED["with ids"]
    _, text = written_turn(source, CALLS[1:])
    assert read(OutputFormat("auto", "auto", source).plan(PromptEnd(""), OPTIONS), text).ids == [
        "abcdefgh0",
        "abcdefgh1",
    ]


def test_a_template_that_renders_no_calls_may_still_show_their_format():
    source = (
        "{{ tools }} Write <tool_call>\n<function=f>\n<parameter=p>{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    output_format = OutputFormat("auto", "auto", source)
    assert (output_format.tool_format, output_format.explains_calls) == ("qwen3_coder", False)


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_a_published_template_reads_back_what_it_wrote(path):
    source = path.read_text(encoding="utf-8")
    if not assert_reads_back(source, CALLS[:1]):
        pytest.skip("it renders no calls")
    assert_reads_back(source, CALLS) or assert_reads_back(source, CALLS[:2])
    assert_reads_back(source, CALLS[:1], reasoning="Reasoning.")
    if OutputFormat("auto", "auto", source).call_format.start_is_optional:  # calls must begin the answer
        return
    assert_reads_back(source, CALLS[:1], content="Content.")
    assert_reads_back(source, CALLS, content="Content.", reasoning="Reasoning.")
