"""Puts the bodies, which msgspec parses and FastAPI therefore does not see, into the OpenAPI document."""

from typing import Any

import msgspec


def request_body_schema(*body_types: type[msgspec.Struct], required: bool = True) -> dict[str, Any]:
    """The `openapi_extra` of a route whose body has the fields of all these structs."""
    references, definitions = msgspec.json.schema_components(body_types, ref_template="{name}")
    parts = [_inlined(reference, definitions) for reference in references]
    properties = {name: field for part in parts for name, field in part["properties"].items()}
    schema = parts[0] | {"properties": properties}
    return {"requestBody": {"required": required, "content": {"application/json": {"schema": schema}}}}


def _inlined(node: Any, definitions: dict[str, Any]) -> Any:
    """A schema with each `$ref` replaced by its definition."""
    if isinstance(node, list):
        return [_inlined(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    rest = {name: _inlined(value, definitions) for name, value in node.items() if name != "$ref"}
    return _inlined(definitions[node["$ref"]], definitions) | rest if "$ref" in node else rest
