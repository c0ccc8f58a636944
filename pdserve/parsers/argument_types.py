"""The types that a tool's schema allows for each argument. They tell "123" from 123 where both look alike."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

JSON_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
MAX_SCHEMA_DEPTH = 32  # of references and alternatives. Beyond it, any type is allowed.
MAX_LISTED_STRINGS = 64  # they matter only where a schema allows strings and another type

_LIKE_OTHER_TYPE = re.compile(r"[-0-9[{]|(?i:true|false|null|none)\Z")
_PYTHON_NAMES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array"}
_PYTHON_NAMES |= {"dict": "object", "NoneType": "null"}


@dataclass(frozen=True)
class ValueTypes:
    """The JSON types that a value may have, and the strings that its schema lists in `enum` or `const`."""

    names: frozenset[str] = JSON_TYPES
    listed_strings: frozenset[str] = frozenset()


class ArgumentTypes:
    """Looks arguments up in one tool's schema. Each part of the schema is read once, whatever refers to it."""

    def __init__(self, parameters: dict[str, Any] | None) -> None:
        self._root = parameters or {}
        self._properties: dict[str, list[Any]] = {}  # the schemas of each, one for each alternative that has it
        self._other_properties: list[Any] = []
        self._types: dict[int, ValueTypes] = {}  # by the id of a schema, or of a list of alternatives
        self._collect_properties()

    def is_listed(self, key: str) -> bool:
        return key in self._properties

    def of(self, key: str) -> ValueTypes:
        schemas = self._properties.get(key, self._other_properties)
        if id(schemas) not in self._types:
            self._types[id(schemas)] = self._union(schemas, depth=0)
        return self._types[id(schemas)]

    def _collect_properties(self) -> None:
        pending: list[Any] = [self._root]
        visited = set()
        while pending:
            schema = pending.pop()
            if not isinstance(schema, dict) or id(schema) in visited:
                continue
            visited.add(id(schema))
            if isinstance(schema.get("properties"), dict):
                for key, property_schema in schema["properties"].items():
                    self._properties.setdefault(key, []).append(property_schema)
            if isinstance(schema.get("additionalProperties"), dict):
                self._other_properties.append(schema["additionalProperties"])
            if isinstance(schema.get("patternProperties"), dict):
                self._other_properties += schema["patternProperties"].values()
            pending.append(self._referenced(schema))
            for keyword in ("allOf", "anyOf", "oneOf"):
                pending += _as_list(schema.get(keyword))

    def _types_of(self, schema: Any, depth: int) -> ValueTypes:
        if not isinstance(schema, dict) or depth > MAX_SCHEMA_DEPTH:
            return ValueTypes()
        if id(schema) not in self._types:
            self._types[id(schema)] = ValueTypes(frozenset())  # what a schema adds by referring to itself
            self._types[id(schema)] = self._read_types(schema, depth + 1)
        return self._types[id(schema)]

    def _read_types(self, schema: dict[str, Any], depth: int) -> ValueTypes:
        """The types that satisfy all of a schema's keywords."""
        if schema.get("not") == {}:  # as zod writes an absent value
            return ValueTypes(frozenset())
        constants = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
        limits = [
            ValueTypes(_type_names(_as_list(schema.get("type")))),
            ValueTypes(
                _type_names([type(constant).__name__ for constant in constants]),
                _ambiguous(constants),
            ),
            self._union(_as_list(schema.get("anyOf")), depth),
            self._union(_as_list(schema.get("oneOf")), depth),
            *(self._types_of(part, depth) for part in [self._referenced(schema), *_as_list(schema.get("allOf"))]),
        ]
        names = JSON_TYPES.intersection(*(limit.names for limit in limits))
        if schema.get("nullable") is True:
            names |= {"null"}
        return ValueTypes(names, _listed_strings(limits))

    def _union(self, schemas: list[Any], depth: int) -> ValueTypes:
        if not schemas:
            return ValueTypes()
        alternatives = [self._types_of(schema, depth) for schema in schemas]
        names = frozenset(name for alternative in alternatives for name in alternative.names)
        return ValueTypes(names, _listed_strings(alternatives))

    def _referenced(self, schema: dict[str, Any]) -> Any:
        """The schema that `$ref` points to, or None."""
        reference = schema.get("$ref")
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        target: Any = self._root
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            if isinstance(target, list) and key.isdecimal() and len(key) < 9 and int(key) < len(target):
                target = target[int(key)]
            else:
                target = target.get(key) if isinstance(target, dict) else None
        return target


def _listed_strings(parts: list[ValueTypes]) -> frozenset[str]:
    return _ambiguous(text for part in parts for text in part.listed_strings)


def _ambiguous(constants: Iterable[Any]) -> frozenset[str]:
    """The strings that might be read as another type. They are capped, as many schemas may refer to one long `enum`."""
    strings = {text for text in constants if isinstance(text, str) and _LIKE_OTHER_TYPE.match(text)}
    return frozenset(sorted(strings)[:MAX_LISTED_STRINGS])


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _type_names(written: list[Any]) -> frozenset[str]:
    """The JSON types of these names, in JSON Schema's spelling or Python's. With no known name, all types."""
    names = JSON_TYPES & {_PYTHON_NAMES.get(name, name) for name in written if isinstance(name, str)}
    if "number" in names:
        return names | {"integer"}
    return names or JSON_TYPES
