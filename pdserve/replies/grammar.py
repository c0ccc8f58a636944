"""The grammar of a whole reply in the tagged formats, and the parts that gpt-oss's shares."""

from collections.abc import Callable

from pdserve.errors import RequestError
from pdserve.grammars import formats
from pdserve.grammars.formats import Format
from pdserve.replies.dialects import Calling, Opening, Thinking
from pdserve.replies.pieces import Tool, Wanted

# Where a call has certainly begun. Without it, the text before the call is matched once for each tool, in every mask.
CUT: Format = {"type": "cut"}


def literal(text: str) -> Format:
    return {"type": "const_string", "value": text}


def sequence(*parts: Format | str) -> Format:
    elements = [literal(part) if isinstance(part, str) else part for part in parts if part]
    return elements[0] if len(elements) == 1 else {"type": "sequence", "elements": elements}


def either(*parts: Format | str) -> Format:
    elements = [sequence(part) for part in parts]
    return elements[0] if len(elements) == 1 else {"type": "or", "elements": elements}


def optional(*parts: Format | str) -> Format:
    return {"type": "optional", "content": sequence(*parts)}


def tag(begin: str, content: Format, end: str) -> Format:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def any_text(*excludes: str) -> Format:
    return {"type": "any_text", "excludes": list(excludes)}


def any_call(wanted: Wanted, head: Callable[[str], Format | str]) -> Format:
    """The `head` of any tool's name, then its arguments. Tools that take any object share it, as each is costly."""
    held = [tool for tool in wanted.tools if tool.strict or wanted.choice == "required"]
    calls = [sequence(head(tool.name), _arguments(tool)) for tool in held]
    if loose := [head(tool.name) for tool in wanted.tools if not tool.strict and wanted.choice == "auto"]:
        calls.append(sequence(either(*loose), formats.json_object()))
    return either(*calls)


def _arguments(tool: Tool) -> Format:
    if not tool.parameters:
        return literal("{}")
    kind = tool.parameters.get("type", "object")
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise RequestError(f'the parameters of the tool {tool.name!r} must be a schema of "type": "object"')
    return formats.json_schema(tool.parameters | {"type": "object"})


def reply(wanted: Wanted, thinking: Thinking | None, opening: Opening, calling: Calling) -> Format | None:
    if wanted.tools:
        body = _with_calls(wanted, calling)
    elif wanted.answer is not None:
        body = wanted.answer
    else:
        return None
    if thinking is None or opening is Opening.CLOSED:
        return body
    gap = "" if wanted.is_free or wanted.exact else optional(either("\n", "\n\n"))
    if wanted.tools and calling.triggers_in_reasoning:
        rest = _reasoning_with_calls(wanted, calling, thinking.end, gap, body)
        if opening is Opening.OPTIONAL:
            return either(sequence(optional("\n") if wanted.is_free else "", thinking.begin, rest), body)
    elif opening is Opening.OPTIONAL:
        return sequence(optional(tag(thinking.begin, any_text(), thinking.end), gap), body)
    else:
        rest = sequence(tag("", any_text(), thinking.end), gap, body)
    # A model may open its reasoning for itself, and free text need not admit a special token.
    return sequence(optional(thinking.begin), rest)


def _reasoning_with_calls(wanted: Wanted, calling: Calling, end: str, gap: Format | str, body: Format) -> Format:
    """Reasoning from after its first marker, and then the body.

    Models sometimes make their call before they close their reasoning, and then end. So the reply may end after such a
    call, which is held to the same rules as any other.
    """
    thought = any_text(end, *calling.triggers_in_reasoning)
    call_and_thought = sequence(_calls_in_reasoning(wanted, calling), thought)
    if wanted.is_free:
        return sequence(thought, {"type": "star", "content": call_and_thought}, optional(end, body))
    with_calls = sequence({"type": "plus", "content": call_and_thought}, optional(end, gap, optional(body)))
    return sequence(thought, either(sequence(end, gap, body), with_calls))


def _calls_in_reasoning(wanted: Wanted, calling: Calling) -> Format:
    if calling.textual:  # with its line breaks or without
        foot = either(calling.foot, calling.foot.replace("\n", ""))
        call = any_call(wanted, lambda name: calling.head(name).removeprefix(calling.before_name))
        return sequence(calling.start, optional(calling.first), calling.before_name, CUT, call, foot)
    return sequence(calling.start, _calls(wanted, calling, several=wanted.parallel and bool(calling.close)))


def _with_calls(wanted: Wanted, calling: Calling) -> Format:
    if wanted.is_free and calling.bare:  # only a known name and the key after it tell a bare call from a JSON answer
        heads = {tool.name: calling.head(tool.name).removeprefix("{") for tool in wanted.tools}
        call = sequence(optional(calling.start + "{"), any_call(wanted, heads.__getitem__), calling.foot)
        text = any_text(calling.start, *heads.values())
        return sequence(text, {"type": "star", "content": sequence(call, text)} if wanted.parallel else optional(call))
    calls = _calls(wanted, calling, several=wanted.parallel)
    if wanted.is_free:
        return sequence(any_text(*calling.triggers), optional(calling.start, calls))
    forced = sequence(optional(calling.start) if calling.bare else calling.start, calls)
    return forced if wanted.answer is None else either(forced, wanted.answer)


def _calls(wanted: Wanted, calling: Calling, *, several: bool) -> Format:
    """From after the start marker."""
    cut = CUT if calling.markers and not calling.bare else ""
    one = tag("", sequence(cut, any_call(wanted, calling.head)), calling.foot)
    many = {"type": "tags_with_separator", "tags": [one], "separator": calling.between, "at_least_one": True}
    space = optional(" ") if calling.padded else ""
    return sequence(space, calling.first, many if several else one, calling.close)
