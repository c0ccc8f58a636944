"""Puts the bodies, which msgspec parses and FastAPI therefore does not see, into the OpenAPI document."""

from typing import Any

import msgspec


def request_body_schema(*kinds: type[msgspec.Struct], required: bool = True) -> dict[str, Any]:
    """For a route whose body has the fields of all of these."""
    references, definitions = msgspec.json.schema_components(kinds, ref_template="{name}")
    parts = [_inlined(reference, definitions) for reference in references]
    schema = parts[0] | {"properties": {name: field for part in parts for name, field in part["properties"].items()}}
    return {"requestBody": {"required": required, "content": {"application/json": {"schema": schema}}}}


def _inlined(node: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(node, list):
        return [_inlined(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    rest = {name: _inlined(value, definitions) for name, value in node.items() if name != "$ref"}
    return _inlined(definitions[node["$ref"]], definitions) | rest if "$ref" in node else rest
