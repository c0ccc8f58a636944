"""Every kind of constraint as a Format: a dict in the `format` language of structural tags.

These run on the event loop, so they look only at the outside. The compiler checks the rest.
"""

from typing import Any

import msgspec

from pdserve.errors import RequestError

GrammarSpec = dict[str, Any]

MAX_GRAMMAR_BYTES = 1 << 20


def json_schema(schema: dict[str, Any] | bool | str) -> GrammarSpec:
    parsed = _parse(schema, "the JSON schema")
    if not isinstance(parsed, dict | bool):
        raise RequestError("the JSON schema must be an object or a boolean")
    return {"type": "json_schema", "json_schema": parsed}


def json_object() -> GrammarSpec:
    return json_schema({"type": "object"})


def regex(pattern: str) -> GrammarSpec:
    check_size(len(pattern), "the regex")
    return {"type": "regex", "pattern": pattern}


def ebnf(text: str) -> GrammarSpec:
    """Text with a `start:` rule and no `root ::=` is read as Lark."""
    check_size(len(text), "the grammar")
    return {"type": "grammar", "grammar": text}


def structural_tag(given: dict[str, Any] | str) -> GrammarSpec:
    tag = _parse(given, "the structural tag")
    if not isinstance(tag, dict) or tag.get("type") not in (None, "structural_tag"):
        raise RequestError('the structural tag must be an object, whose type if any is "structural_tag"')
    found, structures = tag.get("format"), tag.get("structures")
    if isinstance(found, dict) and not structures:
        if not isinstance(found.get("type"), str):
            raise RequestError("the structural tag's `format` needs a `type`")
        return found
    if found is not None or not isinstance(structures, list) or not isinstance(tag.get("triggers"), list):
        raise RequestError("the structural tag needs either the object `format`, or lists `structures` and `triggers`")
    if not all(isinstance(structure, dict) for structure in structures):
        raise RequestError("each of the structural tag's structures must be an object with begin, schema and end")
    check_size(sum(len(schema) for each in structures if isinstance(schema := each.get("schema"), str)), "the tag")
    tags = [
        {
            "type": "tag",
            "begin": structure.get("begin"),
            "content": json_schema(True if structure.get("schema") is None else structure["schema"]),
            "end": structure.get("end"),
        }
        for structure in structures
    ]
    at_least_one = tag.get("at_least_one") or False
    return {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags, "at_least_one": at_least_one}


def check_size(size: int, what: str) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{what} is larger than the limit of {MAX_GRAMMAR_BYTES:,} bytes")


def _parse(given: object, what: str) -> object:
    if not isinstance(given, str):
        return given
    check_size(len(given), what)
    try:
        return msgspec.json.decode(given.removeprefix("\ufeff"))
    except RecursionError:
        raise RequestError(f"{what} is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"{what} is not valid JSON: {error}") from None
