"""The grammar of a whole reply in the tagged formats, and the parts that gpt-oss's shares."""

from collections.abc import Callable

from pdserve.errors import RequestError
from pdserve.grammars.frontend import formats
from pdserve.grammars.frontend.formats import GrammarSpec
from pdserve.parsers.deltas import OutputOptions, ToolSpec
from pdserve.parsers.model_formats import ReasoningFormat, ReasoningState, ToolCallFormat

# Where a call has certainly begun. Without it, the text before the call is matched once for each tool, in every mask.
CUT: GrammarSpec = {"type": "cut"}


def literal(text: str) -> GrammarSpec:
    return {"type": "const_string", "value": text}


def sequence(*parts: GrammarSpec | str) -> GrammarSpec:
    elements = [literal(part) if isinstance(part, str) else part for part in parts if part]
    return elements[0] if len(elements) == 1 else {"type": "sequence", "elements": elements}


def either(*parts: GrammarSpec | str) -> GrammarSpec:
    elements = [sequence(part) for part in parts]
    return elements[0] if len(elements) == 1 else {"type": "or", "elements": elements}


def optional(*parts: GrammarSpec | str) -> GrammarSpec:
    return {"type": "optional", "content": sequence(*parts)}


def tag(begin: str, content: GrammarSpec, end: str) -> GrammarSpec:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def any_text(*excludes: str) -> GrammarSpec:
    return {"type": "any_text", "excludes": list(excludes)}


def any_call(wanted: OutputOptions, head: Callable[[str], GrammarSpec | str]) -> GrammarSpec:
    """The `head` of any tool's name, then its arguments. Tools that take any object share it, as each is costly."""
    held = [tool for tool in wanted.tools if tool.strict or wanted.tool_choice == "required"]
    calls = [sequence(head(tool.name), _arguments(tool)) for tool in held]
    if loose := [head(tool.name) for tool in wanted.tools if not tool.strict and wanted.tool_choice == "auto"]:
        calls.append(sequence(either(*loose), formats.json_object()))
    return either(*calls)


def _arguments(tool: ToolSpec) -> GrammarSpec:
    if not tool.parameters:
        return literal("{}")
    kind = tool.parameters.get("type", "object")
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise RequestError(f'the parameters of the tool {tool.name!r} must be a schema of "type": "object"')
    return formats.json_schema(tool.parameters | {"type": "object"})


def output_grammar(
    wanted: OutputOptions, thinking: ReasoningFormat | None, opening: ReasoningState, calling: ToolCallFormat
) -> GrammarSpec | None:
    if wanted.tools:
        body = _with_calls(wanted, calling)
    elif wanted.response_format is not None:
        body = wanted.response_format
    else:
        return None
    if thinking is None or opening is ReasoningState.CLOSED:
        return body
    gap = "" if wanted.allows_free_text or wanted.keeps_whitespace else optional(either("\n", "\n\n"))
    if wanted.tools and calling.triggers_in_reasoning:
        rest = _reasoning_with_calls(wanted, calling, thinking.end, gap, body)
        if opening is ReasoningState.OPTIONAL:
            return either(sequence(optional("\n") if wanted.allows_free_text else "", thinking.begin, rest), body)
    elif opening is ReasoningState.OPTIONAL:
        return sequence(optional(tag(thinking.begin, any_text(), thinking.end), gap), body)
    else:
        rest = sequence(tag("", any_text(), thinking.end), gap, body)
    # A model may open its reasoning for itself, and free text need not admit a special token.
    return sequence(optional(thinking.begin), rest)


def _reasoning_with_calls(
    wanted: OutputOptions, calling: ToolCallFormat, end: str, gap: GrammarSpec | str, body: GrammarSpec
) -> GrammarSpec:
    """Reasoning from after its first marker, and then the body.

    Models sometimes make their call before they close their reasoning, and then end. So the reply may end after such a
    call, which is held to the same rules as any other.
    """
    thought = any_text(end, *calling.triggers_in_reasoning)
    call_and_thought = sequence(_calls_in_reasoning(wanted, calling), thought)
    if wanted.allows_free_text:
        return sequence(thought, {"type": "star", "content": call_and_thought}, optional(end, body))
    with_calls = sequence({"type": "plus", "content": call_and_thought}, optional(end, gap, optional(body)))
    return sequence(thought, either(sequence(end, gap, body), with_calls))


def _calls_in_reasoning(wanted: OutputOptions, calling: ToolCallFormat) -> GrammarSpec:
    if calling.markers_are_text:  # with its line breaks or without
        foot = either(calling.after_arguments, calling.after_arguments.replace("\n", ""))
        call = any_call(wanted, lambda name: calling.before_arguments(name).removeprefix(calling.before_name))
        return sequence(calling.start, optional(calling.after_start), calling.before_name, CUT, call, foot)
    return sequence(calling.start, _calls(wanted, calling, several=wanted.parallel_tool_calls and bool(calling.end)))


def _with_calls(wanted: OutputOptions, calling: ToolCallFormat) -> GrammarSpec:
    if (
        wanted.allows_free_text and calling.start_is_optional
    ):  # only a known name and the key after it tell a bare call from a JSON answer
        heads = {tool.name: calling.before_arguments(tool.name).removeprefix("{") for tool in wanted.tools}
        call = sequence(optional(calling.start + "{"), any_call(wanted, heads.__getitem__), calling.after_arguments)
        text = any_text(calling.start, *heads.values())
        return sequence(
            text, {"type": "star", "content": sequence(call, text)} if wanted.parallel_tool_calls else optional(call)
        )
    calls = _calls(wanted, calling, several=wanted.parallel_tool_calls)
    if wanted.allows_free_text:
        return sequence(any_text(*calling.triggers), optional(calling.start, calls))
    forced = sequence(optional(calling.start) if calling.start_is_optional else calling.start, calls)
    return forced if wanted.response_format is None else either(forced, wanted.response_format)


def _calls(wanted: OutputOptions, calling: ToolCallFormat, *, several: bool) -> GrammarSpec:
    """From after the start marker."""
    cut = CUT if calling.markers and not calling.start_is_optional else ""
    one = tag("", sequence(cut, any_call(wanted, calling.before_arguments)), calling.after_arguments)
    many = {"type": "tags_with_separator", "tags": [one], "separator": calling.separator, "at_least_one": True}
    space = optional(" ") if calling.space_after_start else ""
    return sequence(space, calling.after_start, many if several else one, calling.end)
