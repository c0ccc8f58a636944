"""The grammar of a whole output, with its reasoning, tool calls and answer, for the formats of `model_formats.py`.

A response format cannot be enforced alone, since reasoning may come before it. `harmony.py` shares the builders here.
"""

from collections.abc import Callable
from dataclasses import asdict

from pdserve.errors import RequestError
from pdserve.grammars.frontend import formats
from pdserve.grammars.frontend.formats import GrammarSpec
from pdserve.parsers.call_format import ID, ToolCallFormat
from pdserve.parsers.fixed_text import words
from pdserve.parsers.model_formats import ReasoningFormat, ReasoningState
from pdserve.parsers.options import OutputOptions, ToolSpec

# Where a call has certainly begun. Without it, the text before the call is matched once for each tool, in every mask.
CUT: GrammarSpec = {"type": "cut"}


def literal(text: str) -> GrammarSpec:
    return {"type": "const_string", "value": text}


def sequence(*parts: GrammarSpec | str) -> GrammarSpec:
    """The parts in a row. Here and below, a string stands for itself, and an empty one is left out."""
    elements = [literal(part) if isinstance(part, str) else part for part in parts if part]
    return elements[0] if len(elements) == 1 else {"type": "sequence", "elements": elements}


def either(*parts: GrammarSpec | str) -> GrammarSpec:
    elements = [sequence(part) for part in parts]
    return elements[0] if len(elements) == 1 else {"type": "or", "elements": elements}


def optional(*parts: GrammarSpec | str) -> GrammarSpec:
    return {"type": "optional", "content": sequence(*parts)}


def zero_or_more(content: GrammarSpec) -> GrammarSpec:
    return {"type": "star", "content": content}


def one_or_more(content: GrammarSpec) -> GrammarSpec:
    return {"type": "plus", "content": content}


def tag(begin: str, content: GrammarSpec, end: str) -> GrammarSpec:
    """`content` between two markers. Free text in it stops at `end`."""
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def any_text(*excludes: str) -> GrammarSpec:
    """Free text in which none of `excludes` occurs."""
    return {"type": "any_text", "excludes": list(excludes)}


def any_call(
    options: OutputOptions,
    before_arguments: Callable[[str], GrammarSpec | str],
    call_format: ToolCallFormat | None = None,
) -> GrammarSpec:
    """A call of any one tool: what `before_arguments` makes of its name, and then its arguments."""
    style = _argument_style(call_format) if call_format else {}
    calls = []
    unchecked = []
    for tool in options.tools:
        if tool.strict or options.tool_choice == "required":
            calls.append(sequence(before_arguments(tool.name), _arguments(tool, style)))
        elif options.tool_choice == "auto":
            unchecked.append(before_arguments(tool.name))
    if unchecked:  # the tools that take any object share one schema, as each is costly
        calls.append(sequence(either(*unchecked), formats.json_object() | style))
    return either(*calls)


def _arguments(tool: ToolSpec, style: GrammarSpec) -> GrammarSpec | str:
    """The object that a tool's schema asks for. Unless the tool is strict, what cannot be enforced is left out."""
    if not tool.parameters:
        return "" if style else "{}"
    types = tool.parameters.get("type", "object")
    if tool.strict and "object" not in (types if isinstance(types, list) else [types]):
        raise RequestError(f'the parameters of the tool {tool.name!r} must be a schema of "type": "object"')
    schema = formats.json_schema(tool.parameters | {"type": "object"})
    return schema | style | {"tool": tool.name, "best_effort": not tool.strict}


def _argument_style(call_format: ToolCallFormat) -> GrammarSpec:
    """The field that says how a schema's object is written, where that is not JSON."""
    pairs = call_format.key_values
    if pairs is None:
        return {}
    # The parser ends a value at the words that follow one, however they are spaced. A string must lack one of them.
    following = (pairs.separator + pairs.before_key, call_format.after_call + call_format.end)
    value_ends = [max(words(pairs.after_value) or words(text)[:1], key=len, default="\n") for text in following]
    return {"key_values": asdict(pairs) | {"syntax": pairs.syntax.name.lower(), "value_ends": value_ends}}


def _with_id(text: str, call_format: ToolCallFormat) -> GrammarSpec:
    """A format's fixed text, in which the model may have an id to write."""
    before, has_id, after = text.partition(ID)
    return sequence(before, formats.regex(call_format.id_pattern) if has_id else "", after)


def _call_from_name(options: OutputOptions, call_format: ToolCallFormat) -> GrammarSpec:
    """A call of any one tool, from its name to the end of its arguments and any id after them."""

    def before_arguments(name: str) -> GrammarSpec:
        return _with_id(call_format.before_arguments(name).removeprefix(call_format.before_name), call_format)

    last_id = f', "{call_format.last_id_key}": "{ID}"'
    call = any_call(options, before_arguments, call_format)
    return sequence(call, optional(_with_id(last_id, call_format))) if call_format.last_id_key else call


def output_grammar(
    options: OutputOptions,
    reasoning: ReasoningFormat | None,
    state: ReasoningState,
    call_format: ToolCallFormat,
    before_text: str = "",
) -> GrammarSpec | None:
    """Any reasoning, and then the tool calls or the answer. None if the request constrains nothing.

    `before_text` is that of the format, if the prompt ends in the start of a call.
    """
    if options.tools and before_text:
        answer = _answer_after_start(options, call_format, before_text)
    elif options.tools:
        answer = _answer_with_calls(options, call_format, reasoning)
    elif options.response_format is not None:
        answer = options.response_format
    else:
        return None
    if reasoning is None or state is ReasoningState.CLOSED:
        return answer

    # Models leave a line or two after their reasoning. Free text covers that already.
    gap = "" if options.allows_free_text or options.keeps_whitespace else optional(either("\n", "\n\n"))
    if options.tools and call_format.triggers_in_reasoning:
        after_begin = _reasoning_with_calls(options, call_format, reasoning.end, gap, answer)
        if state is ReasoningState.OPTIONAL:
            leading = optional("\n") if options.allows_free_text else ""
            return either(sequence(leading, reasoning.begin, after_begin), answer)
    elif state is ReasoningState.OPTIONAL:
        return sequence(optional(tag(reasoning.begin, any_text(), reasoning.end), gap), answer)
    else:
        after_begin = sequence(tag("", any_text(), reasoning.end), gap, answer)
    # A model may open its reasoning for itself, and free text need not admit a special token.
    return sequence(optional(reasoning.begin), after_begin)


def _reasoning_with_calls(
    options: OutputOptions, call_format: ToolCallFormat, end: str, gap: GrammarSpec | str, answer: GrammarSpec
) -> GrammarSpec:
    """Reasoning from after its first marker, and then the answer.

    Models sometimes make their call before they close their reasoning, and then stop. So the output may end after such
    a call, which is held to the same rules as any other.
    """
    text = any_text(end, *call_format.triggers_in_reasoning)
    call_and_text = sequence(_calls_in_reasoning(options, call_format), text)
    if options.allows_free_text:
        return sequence(text, zero_or_more(call_and_text), optional(end, answer))
    with_calls = sequence(one_or_more(call_and_text), optional(end, gap, optional(answer)))
    return sequence(text, either(sequence(end, gap, answer), with_calls))


def _calls_in_reasoning(options: OutputOptions, call_format: ToolCallFormat) -> GrammarSpec:
    """What one start marker begins inside reasoning: one call, or several where the format closes their list."""
    if not call_format.markers_are_text:
        several = options.parallel_tool_calls and bool(call_format.end)
        return sequence(call_format.start, _calls(options, call_format, several=several))
    # Such a call may come with its line breaks or without.
    before_name = _with_id(call_format.before_name, call_format)
    closing = either(call_format.after_arguments, call_format.after_arguments.replace("\n", ""))
    line_break = optional(call_format.after_start) if call_format.after_start else ""
    return sequence(call_format.start, line_break, before_name, CUT, _call_from_name(options, call_format), closing)


def _answer_with_calls(
    options: OutputOptions, call_format: ToolCallFormat, reasoning: ReasoningFormat | None
) -> GrammarSpec:
    """What follows the reasoning where there are tools: text and then calls, or calls or the response format."""
    if options.allows_free_text and call_format.start_is_optional:
        return _text_with_unmarked_calls(options, call_format)
    calls = _calls(options, call_format, several=options.parallel_tool_calls)
    if options.allows_free_text:
        text = any_text(*call_format.triggers_for(tool.name for tool in options.tools))
        if reasoning and reasoning.answer_begin:  # these may be special tokens, which free text does not admit
            text = sequence(optional(either(*reasoning.answer_begin)), text, optional(either(*reasoning.answer_end)))
        return sequence(text, optional(call_format.start, calls))
    start = optional(call_format.start) if call_format.start_is_optional else call_format.start
    forced = sequence(start, calls)
    return forced if options.response_format is None else either(forced, options.response_format)


def _answer_after_start(options: OutputOptions, call_format: ToolCallFormat, before_text: str) -> GrammarSpec:
    """The same where the prompt has written the start marker, so that text needs `before_text` to call that off."""
    calls = _calls(options, call_format, several=options.parallel_tool_calls)
    if options.tool_choice == "required":
        return calls
    answer = options.response_format or _answer_with_calls(options, call_format, None)
    return either(calls, sequence(before_text, answer))


def _text_with_unmarked_calls(options: OutputOptions, call_format: ToolCallFormat) -> GrammarSpec:
    """Free text and calls that need no marker. Only a tool's name and the key after it tell one from a JSON answer."""
    openings = {tool.name: call_format.before_arguments(tool.name).removeprefix("{") for tool in options.tools}
    name_and_arguments = any_call(options, openings.__getitem__)
    call = sequence(optional(call_format.start + "{"), name_and_arguments, call_format.after_arguments)
    text = any_text(call_format.start, *openings.values())
    return sequence(text, zero_or_more(sequence(call, text)) if options.parallel_tool_calls else optional(call))


def _calls(options: OutputOptions, call_format: ToolCallFormat, *, several: bool) -> GrammarSpec:
    """One call or a list of them, from after the start marker."""
    is_certain = call_format.markers and not (call_format.start_is_optional or call_format.start_is_common)
    before_name = _with_id(call_format.before_name, call_format)
    call = sequence(before_name, CUT if is_certain else "", _call_from_name(options, call_format))
    calls = tag("", call, call_format.after_arguments)
    if several:
        separator = call_format.separator
        calls = {"type": "tags_with_separator", "tags": [calls], "separator": separator, "at_least_one": True}
    space = optional(" ") if call_format.space_after_start else ""
    return sequence(space, call_format.after_start, calls, call_format.end)
