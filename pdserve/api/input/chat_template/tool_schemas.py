"""Simplifies the schema of a tool on which a template fails.

Templates that write schemas as TypeScript, Python or XML expect every parameter to have one type. They fail on much of
what zod and pydantic write, such as a list of types, `anyOf` or `$ref`. Only the prompt gets the simpler schema: calls
are still read and enforced by the client's own.
"""

from dataclasses import replace
from typing import Any

from pdserve.api.input.chat_template.conversation import Json, TemplateTool, json_text

PLAIN_TYPES = ("string", "number", "integer", "boolean", "array", "object")


def simplified(tool: TemplateTool) -> TemplateTool:
    """The tool with only a type and a description for each parameter. All else is added to the descriptions."""
    rest = dict(tool.parameters)
    properties = rest.pop("properties") if isinstance(rest.get("properties"), dict) else {}
    required = rest.pop("required") if isinstance(rest.get("required"), list) else []
    if rest.get("type") == "object":
        del rest["type"]
    parameters = {
        "type": "object",
        "properties": {name: _simplified_parameter(schema) for name, schema in properties.items()},
        "required": [name for name in required if isinstance(name, str)],
    }
    return replace(tool, description=_described(tool.description, rest), parameters=parameters)


def _simplified_parameter(schema: Any) -> Json:
    rest = dict(schema) if isinstance(schema, dict) else {}
    description = rest.pop("description") if isinstance(rest.get("description"), str) else ""
    plain_type = _plain_type(rest)
    if rest.get("type") == plain_type:
        del rest["type"]
    parameter: Json = {"type": plain_type, "description": _described(description, rest)}
    if plain_type == "object":
        parameter["additionalProperties"] = True  # which Command R+ reads without a check
    return parameter


def _plain_type(schema: Json) -> str:
    """The first plain type that the schema or one of its alternatives names. Templates need one, so else "object"."""
    alternatives = schema.get("anyOf") or schema.get("oneOf")
    for candidate in [schema, *(alternatives if isinstance(alternatives, list) else ())]:
        named = candidate.get("type") if isinstance(candidate, dict) else None
        for name in named if isinstance(named, list) else [named]:
            if name in PLAIN_TYPES:
                return str(name)
    return "object"


def _described(description: str, keywords: Json) -> str:
    return f"{description} JSON schema: {json_text(keywords)}".lstrip() if keywords else description
