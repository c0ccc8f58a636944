"""The grammar of a whole output, with its reasoning, tool calls and answer, for the formats of `model_formats.py`.

A response format cannot be enforced alone, since reasoning may come before it. `harmony.py` shares the builders here.
"""

from collections.abc import Callable

from pdserve.errors import RequestError
from pdserve.grammars.frontend import formats
from pdserve.grammars.frontend.formats import GrammarSpec
from pdserve.parsers.call_format import ToolCallFormat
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


def any_call(options: OutputOptions, before_arguments: Callable[[str], GrammarSpec | str]) -> GrammarSpec:
    """A call of any one tool: what `before_arguments` makes of its name, and then its arguments."""
    calls = []
    unchecked = []
    for tool in options.tools:
        if tool.strict or options.tool_choice == "required":
            calls.append(sequence(before_arguments(tool.name), _arguments(tool)))
        elif options.tool_choice == "auto":
            unchecked.append(before_arguments(tool.name))
    if unchecked:  # the tools that take any object share one schema, as each is costly
        calls.append(sequence(either(*unchecked), formats.json_object()))
    return either(*calls)


def _arguments(tool: ToolSpec) -> GrammarSpec:
    """The JSON object that a tool's schema asks for."""
    if not tool.parameters:
        return literal("{}")
    types = tool.parameters.get("type", "object")
    if tool.strict and "object" not in (types if isinstance(types, list) else [types]):
        raise RequestError(f'the parameters of the tool {tool.name!r} must be a schema of "type": "object"')
    schema = formats.json_schema(tool.parameters | {"type": "object"})
    return schema | {"tool": tool.name, "best_effort": not tool.strict}


def output_grammar(
    options: OutputOptions, reasoning: ReasoningFormat | None, state: ReasoningState, call_format: ToolCallFormat
) -> GrammarSpec | None:
    """Any reasoning, and then the tool calls or the answer. None if the request constrains nothing."""
    if options.tools:
        answer = _answer_with_calls(options, call_format)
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
    before_name = call_format.before_name
    call = any_call(options, lambda name: call_format.before_arguments(name).removeprefix(before_name))
    closing = either(call_format.after_arguments, call_format.after_arguments.replace("\n", ""))
    return sequence(call_format.start, optional(call_format.after_start), before_name, CUT, call, closing)


def _answer_with_calls(options: OutputOptions, call_format: ToolCallFormat) -> GrammarSpec:
    """What follows the reasoning where there are tools: text and then calls, or calls or the response format."""
    if options.allows_free_text and call_format.start_is_optional:
        return _text_with_unmarked_calls(options, call_format)
    calls = _calls(options, call_format, several=options.parallel_tool_calls)
    if options.allows_free_text:
        return sequence(any_text(*call_format.triggers), optional(call_format.start, calls))
    start = optional(call_format.start) if call_format.start_is_optional else call_format.start
    forced = sequence(start, calls)
    return forced if options.response_format is None else either(forced, options.response_format)


def _text_with_unmarked_calls(options: OutputOptions, call_format: ToolCallFormat) -> GrammarSpec:
    """Free text and calls that need no marker. Only a tool's name and the key after it tell one from a JSON answer."""
    openings = {tool.name: call_format.before_arguments(tool.name).removeprefix("{") for tool in options.tools}
    name_and_arguments = any_call(options, openings.__getitem__)
    call = sequence(optional(call_format.start + "{"), name_and_arguments, call_format.after_arguments)
    text = any_text(call_format.start, *openings.values())
    return sequence(text, zero_or_more(sequence(call, text)) if options.parallel_tool_calls else optional(call))


def _calls(options: OutputOptions, call_format: ToolCallFormat, *, several: bool) -> GrammarSpec:
    """One call or a list of them, from after the start marker."""
    cut = CUT if call_format.markers and not call_format.start_is_optional else ""
    calls = tag("", sequence(cut, any_call(options, call_format.before_arguments)), call_format.after_arguments)
    if several:
        separator = call_format.separator
        calls = {"type": "tags_with_separator", "tags": [calls], "separator": separator, "at_least_one": True}
    space = optional(" ") if call_format.space_after_start else ""
    return sequence(space, call_format.after_start, calls, call_format.end)
