"""Wraps each kind of constraint that a request may have as a GrammarSpec.

These functions run on the event loop, so they look only at the outside. The sandbox checks the rest.
"""

from typing import Any

import msgspec

from pdserve.errors import RequestError

GrammarSpec = dict[str, Any]
"""A grammar in the `format` language of structural tags, which can hold every other kind. It is not checked yet."""

MAX_GRAMMAR_BYTES = 1 << 20


def json_schema(schema: dict[str, Any] | bool | str) -> GrammarSpec:
    """A JSON value that is valid for a schema, which may come as JSON text."""
    parsed = _decoded(schema, "the JSON schema")
    if not isinstance(parsed, dict | bool):
        raise RequestError("the JSON schema must be an object or a boolean")
    return {"type": "json_schema", "json_schema": parsed}


def json_object() -> GrammarSpec:
    """Any JSON object."""
    return json_schema({"type": "object"})


def regex(pattern: str) -> GrammarSpec:
    """A text that matches a regex as a whole."""
    check_size(len(pattern), "the regex")
    return {"type": "regex", "pattern": pattern}


def ebnf(text: str) -> GrammarSpec:
    """A text of a grammar in EBNF. One with a `start:` rule and no `root ::=` is read as Lark."""
    check_size(len(text), "the grammar")
    return {"type": "grammar", "grammar": text}


def structural_tag(given: dict[str, Any] | str) -> GrammarSpec:
    """A structural tag in either form: one `format`, or the older lists `structures` and `triggers`."""
    tag = _decoded(given, "the structural tag")
    if not isinstance(tag, dict) or tag.get("type") not in (None, "structural_tag"):
        raise RequestError('the structural tag must be an object, whose type if any is "structural_tag"')
    spec = tag.get("format")
    structures = tag.get("structures")
    if isinstance(spec, dict) and not structures:
        if not isinstance(spec.get("type"), str):
            raise RequestError("the structural tag's `format` needs a `type`")
        return spec
    if spec is not None or not isinstance(structures, list) or not isinstance(tag.get("triggers"), list):
        raise RequestError("the structural tag needs either the object `format`, or lists `structures` and `triggers`")
    return {
        "type": "triggered_tags",
        "triggers": tag["triggers"],
        "tags": _tags_of(structures),
        "at_least_one": tag.get("at_least_one") or False,
    }


def check_size(size: int, what: str) -> None:
    """Raises RequestError if `what` is too large to be compiled."""
    if size > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{what} is larger than the limit of {MAX_GRAMMAR_BYTES:,} bytes")


def _tags_of(structures: list[Any]) -> list[GrammarSpec]:
    """A tag for each of the older form's structures. One without a schema holds any JSON."""
    if not all(isinstance(structure, dict) for structure in structures):
        raise RequestError("each of the structural tag's structures must be an object with begin, schema and end")
    schemas = [structure.get("schema") for structure in structures]
    check_size(sum(len(schema) for schema in schemas if isinstance(schema, str)), "the tag")
    return [
        {
            "type": "tag",
            "begin": structure.get("begin"),
            "content": json_schema(True if schema is None else schema),
            "end": structure.get("end"),
        }
        for structure, schema in zip(structures, schemas, strict=True)
    ]


def _decoded(given: object, what: str) -> object:
    """The value of a field that may hold JSON as text, such as the contents of a client's file."""
    if not isinstance(given, str):
        return given
    check_size(len(given), what)
    try:
        return msgspec.json.decode(given.removeprefix("\N{BYTE ORDER MARK}"))
    except RecursionError:
        raise RequestError(f"{what} is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"{what} is not valid JSON: {error}") from None
