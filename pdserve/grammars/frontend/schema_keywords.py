"""The keywords of JSON Schema: which are supported and well formed, and what several schemas say together."""

import itertools
import re
from typing import Any, NamedTuple

import msgspec

from pdserve.grammars.errors import GrammarError
from pdserve.grammars.ir import MAX_REPEAT

Schema = dict[str, Any]

# The Python types that a keyword's value may have.
_COUNT = (int,)
_NUMBER = (int, float)
_SCHEMA = (dict, bool)
KEYWORDS: dict[str, dict[str, tuple[type, ...]]] = {  # by the JSON type that they apply to
    "object": {
        "properties": (dict,),
        "required": (list,),
        "additionalProperties": _SCHEMA,
        "patternProperties": (dict,),
        "propertyNames": _SCHEMA,
        "minProperties": _COUNT,
        "maxProperties": _COUNT,
    },
    "array": {
        "items": (*_SCHEMA, list),
        "prefixItems": (list,),
        "minItems": _COUNT,
        "maxItems": _COUNT,
        "uniqueItems": (bool,),
    },
    "string": {"minLength": _COUNT, "maxLength": _COUNT, "pattern": (str,), "format": (str,)},
    "number": dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), _NUMBER),
    "": {"type": (str, list), "enum": (list,), "$ref": (str,), "allOf": (list,), "anyOf": (list,), "oneOf": (list,)},
}
_VALUE_TYPES = {keyword: types for group in KEYWORDS.values() for keyword, types in group.items()}
CONSTRAINTS = {*_VALUE_TYPES, "const"} - {"$ref", "allOf", "anyOf", "oneOf"}  # those that do not combine schemas
_UNSUPPORTED = {
    *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
_JSON_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    float: "number",
    int: "integer",
    bool: "boolean",
    type(None): "null",
}


class Conjunction(NamedTuple):
    """Schemas that must all hold, with $ref and allOf followed."""

    parts: tuple[Schema, ...] = ()
    choices: tuple[tuple[str, list[Any]], ...] = ()  # each anyOf and oneOf that is still to be decided

    def values_of(self, keyword: str) -> list[Any]:
        """A keyword's value in each part that has it."""
        return [part[keyword] for part in self.parts if keyword in part]

    def types(self, *, infer: bool = False) -> list[str]:
        """The JSON types that every part allows. With `infer` and no `type`, those that the keywords speak of."""
        allowed = [[given] if isinstance(given, str) else given for given in self.values_of("type")]
        if infer and not allowed:
            implied = [kind for kind in KEYWORDS if kind and any(map(self.values_of, KEYWORDS[kind]))]
            allowed = [implied] if implied else []
        return [
            kind
            for kind in _JSON_TYPES.values()
            if all(kind in kinds or (kind == "integer" and "number" in kinds) for kinds in allowed)
        ]

    def enum_members(self) -> dict[bytes, Any] | None:
        """The values that every enum and const allows, by their canonical JSON. None if no part has either."""
        enums = self.values_of("enum") + [[value] for value in self.values_of("const")]
        if not enums:
            return None
        first, *others = ({_canonical(value): value for value in values} for values in enums)
        return {key: value for key, value in first.items() if all(key in other for other in others)}

    def required(self) -> list[str]:
        """The properties that any part requires."""
        return list(dict.fromkeys(itertools.chain(*self.values_of("required"))))

    def property_names(self) -> list[str]:
        """The properties that any part lists or requires, in the order in which they are to be written."""
        return list(dict.fromkeys(itertools.chain(*self.values_of("properties"), self.required())))

    def is_closed(self) -> bool:
        """Whether an object gets only its listed properties, as it does unless a keyword suggests others."""
        suggest_others = ("additionalProperties", "patternProperties", "minProperties")
        return any(self.values_of("properties")) and not any(map(self.values_of, suggest_others))

    def property_schemas(self, name: str) -> list[Any]:
        """All the schemas that the value of this property must satisfy."""
        schemas = []
        for part in self.parts:
            patterns = part.get("patternProperties", {})
            matching = [schema for pattern, schema in patterns.items() if re.search(pattern, name)]
            if name in part.get("properties", {}):
                matching.append(part["properties"][name])
            schemas += matching or [part.get("additionalProperties", True)]
        return schemas


def is_constraint(keyword: str) -> bool:
    """False for an annotation, or any other keyword that asks nothing of a value."""
    return keyword in _VALUE_TYPES or keyword in _UNSUPPORTED or keyword == "const"


def check_keywords(schema: Schema, is_root: bool) -> None:
    """Refuses a schema whose own keywords are unsupported or malformed. Inner schemas are checked on use."""
    for keyword, value in schema.items():
        rebases_references = keyword == "$id" and not is_root and "$ref" in str(schema)
        if keyword in _UNSUPPORTED or rebases_references:
            raise GrammarError(f"the schema keyword {keyword} is not supported")
        if keyword in _VALUE_TYPES and not _is_well_formed(keyword, value):
            raise GrammarError(f"the schema keyword {keyword} has an invalid value")


def _is_well_formed(keyword: str, value: Any) -> bool:
    if _VALUE_TYPES[keyword] is _COUNT:
        is_whole = type(value) is int or (type(value) is float and value.is_integer())
        return is_whole and value >= 0
    if type(value) not in _VALUE_TYPES[keyword]:
        return False
    if keyword == "type":
        return all(kind in _JSON_TYPES.values() for kind in ([value] if isinstance(value, str) else value))
    if keyword == "required":
        return all(isinstance(name, str) for name in value)
    return keyword != "multipleOf" or bool(value > 0)


def count_range(conjunction: Conjunction, counted: str) -> tuple[int, int | None]:
    """The tightest bounds on `Length`, `Items` or `Properties`. None is no upper bound."""
    min_count = int(max(conjunction.values_of(f"min{counted}"), default=0))
    max_count = min(map(int, conjunction.values_of(f"max{counted}")), default=None)
    return min_count, max_count


def count_keywords(counted: str, min_count: int, max_count: int | None) -> Schema:
    """Such bounds as keywords again. An upper one is lowered to what a repeat can count."""
    if min_count > MAX_REPEAT:
        raise GrammarError(f"min{counted} is above the limit of {MAX_REPEAT:,}")
    keywords = {}
    if min_count:
        keywords[f"min{counted}"] = min_count
    if max_count is not None:
        keywords[f"max{counted}"] = min(max_count, MAX_REPEAT)
    return keywords


def type_of(value: Any) -> str:
    """A value's narrowest JSON type."""
    return "integer" if isinstance(value, float) and value.is_integer() else _JSON_TYPES[type(value)]


def _whole_as_int(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


_WHOLE_FLOATS = msgspec.json.Decoder(float_hook=_whole_as_int)


def _canonical(value: Any) -> bytes:
    """JSON that is equal for values that JSON Schema holds equal: 1 and 1.0 are, 1 and true are not."""
    with_sorted_keys = msgspec.json.encode(value, order="sorted")
    return msgspec.json.encode(_WHOLE_FLOATS.decode(with_sorted_keys))
