"""Restates keywords of JSON Schema that have an equivalent among those which `json_schema.py` merges."""

from typing import Any

from pdserve.grammars.frontend.schema_keywords import Schema

_TYPES = ("object", "array", "string", "number", "boolean", "null")


def rewritten(schema: Schema) -> Schema:
    """A schema with the same instances, in which those keywords are replaced. Its inner schemas stay as they are."""
    schema = dict(schema)
    further: list[Schema | bool] = []

    opposite = _opposite(schema.get("not"))
    if opposite is not None:
        del schema["not"]
        further.append(opposite)

    for keyword in ("dependentRequired", "dependencies"):
        given = schema.get(keyword)
        if isinstance(given, dict) and all(map(_is_list_of_names, given.values())):
            del schema[keyword]
            further += [{"anyOf": [_lacking(name), {"required": [name, *others]}]} for name, others in given.items()]

    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:  # draft 4, OpenAPI
            schema[exclusive] = schema.pop(bound)

    # pydantic finds the branch by this property, and so needs it even where each branch has a default for it.
    match schema:
        case {"oneOf": _, "discriminator": {"propertyName": str(tag)}}:
            further.append({"required": [tag]})

    if further and isinstance(schema.setdefault("allOf", []), list):
        schema["allOf"] = schema["allOf"] + further
    return schema


def _opposite(schema: Any) -> Schema | bool | None:
    """A schema for what `not` leaves, or None if we know of none."""
    if isinstance(schema, bool):
        return not schema
    if not isinstance(schema, dict) or len(schema) > 1:
        return None
    if not schema:
        return False
    if schema.get("type") in _TYPES:
        return {"type": [kind for kind in _TYPES if kind != schema["type"]]}
    if _is_list_of_names(schema.get("required")):
        return {"type": "object", "anyOf": [_lacking(name) for name in schema["required"]]}
    return None


def _lacking(name: str) -> Schema:
    return {"properties": {name: False}}


def _is_list_of_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)
