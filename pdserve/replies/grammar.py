"""The grammar of a whole reply in the tagged formats, and the parts that gpt-oss's shares."""

from pdserve.errors import RequestError
from pdserve.grammars.formats import Format
from pdserve.replies.dialects import Calling, Opening, Thinking
from pdserve.replies.pieces import Tool, Wanted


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


def arguments(tool: Tool, wanted: Wanted) -> Format:
    if wanted.choice == "auto" and not tool.strict:
        return {"type": "json_schema", "json_schema": {"type": "object", "additionalProperties": True}}
    if not tool.parameters:
        return literal("{}")
    kind = tool.parameters.get("type", "object")
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise RequestError(f'the parameters of the tool {tool.name!r} must be a schema of "type": "object"')
    return {"type": "json_schema", "json_schema": tool.parameters | {"type": "object"}}


def reply(wanted: Wanted, thinking: Thinking | None, opening: Opening, calling: Calling) -> Format | None:
    if wanted.tools:
        barred = [thinking.begin] if thinking and opening is Opening.OPTIONAL else []
        body = _with_calls(wanted, calling, barred)
    elif wanted.answer is not None:
        body = wanted.answer
    else:
        return None
    if thinking is None or opening is Opening.CLOSED:
        return body
    free = wanted.choice == "auto" and wanted.answer is None
    gap = "" if free or wanted.exact else optional(either("\n", "\n\n"))
    if opening is Opening.OPTIONAL:
        return sequence(optional(tag(thinking.begin, any_text(), thinking.end), gap), body)
    # A model may open its reasoning for itself, and free text need not admit a special token.
    return sequence(optional(thinking.begin), tag("", any_text(), thinking.end), gap, body)


def _with_calls(wanted: Wanted, calling: Calling, barred: list[str]) -> Format:
    each = [tag(calling.head(tool.name), arguments(tool, wanted), calling.foot) for tool in wanted.tools]
    several = {"type": "tags_with_separator", "tags": each, "separator": calling.between, "at_least_one": True}
    calls = sequence(
        optional(" ") if calling.padded else "", calling.first, several if wanted.parallel else either(*each)
    )
    if wanted.choice == "required" or wanted.answer is not None:
        forced = sequence(optional(calling.start) if calling.bare else calling.start, calls, calling.close)
        return forced if wanted.answer is None else either(forced, wanted.answer)
    tags, triggers = [tag(calling.start, calls, calling.close)], [calling.start]
    if calling.bare:  # only its name and the key after it tell a bare call from an answer in JSON
        tags += [call | {"begin": call["begin"].removeprefix("{")} for call in each]
        triggers += [call["begin"] for call in tags[1:]]
    once = not (calling.bare and wanted.parallel)
    return {"type": "triggered_tags", "triggers": triggers, "tags": tags, "stop_after_first": once, "excludes": barred}
