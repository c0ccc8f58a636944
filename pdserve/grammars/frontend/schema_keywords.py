"""The keywords of JSON Schema: which are supported and well formed, and what several schemas say together."""

import itertools
import re
from typing import Any, NamedTuple

import msgspec

from pdserve.grammars.interface import GrammarError
from pdserve.grammars.ir import MAX_REPEAT

Schema = dict[str, Any]

_COUNT, _NUMBER, _SCHEMA = (int,), (int, float), (dict, bool)
KEYWORDS: dict[str, dict[str, tuple[type, ...]]] = {  # by the type that they apply to
    "object": {
        "properties": (dict,),
        "required": (list,),
        "additionalProperties": _SCHEMA,
        "patternProperties": (dict,),
        "minProperties": _COUNT,
        "maxProperties": _COUNT,
    },
    "array": {"items": (*_SCHEMA, list), "prefixItems": (list,), "minItems": _COUNT, "maxItems": _COUNT},
    "string": {"minLength": _COUNT, "maxLength": _COUNT, "pattern": (str,), "format": (str,)},
    "number": dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), _NUMBER),
    "": {"type": (str, list), "enum": (list,), "$ref": (str,), "allOf": (list,), "anyOf": (list,), "oneOf": (list,)},
}
_SHAPES = {keyword: shape for group in KEYWORDS.values() for keyword, shape in group.items()}
CONSTRAINTS = {*_SHAPES, "const"} - {"$ref", "allOf", "anyOf", "oneOf"}
_REFUSED = re.compile(
    r"not|if|contains|uniqueItems|propertyNames|dependencies|dependent(Required|Schemas)|unevaluated(Items|Properties)"
    r"|\$(dynamic|recursive)Ref"
)
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_TYPE_OF = dict(zip((dict, list, str, float, int, bool, type(None)), _TYPES, strict=True))


class Conjunction(NamedTuple):
    """Schemas that must all hold, with $ref and allOf followed."""

    parts: tuple[Schema, ...] = ()
    choices: tuple[tuple[str, list[Any]], ...] = ()  # each anyOf and oneOf that is still to be made

    def values_of(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def types(self, *, infer: bool = False) -> list[str]:
        listed = [[given] if isinstance(given, str) else given for given in self.values_of("type")]
        if infer and not listed:
            spoken = [kind for kind in _TYPES[:4] if any(map(self.values_of, KEYWORDS[kind]))]
            listed = [spoken] if spoken else []
        return [t for t in _TYPES if all(t in given or (t == "integer" and "number" in given) for given in listed)]

    def enum_members(self) -> dict[bytes, Any] | None:
        lists = self.values_of("enum") + [[value] for value in self.values_of("const")]
        keyed = [{_identity(value): value for value in values} for values in lists]
        return {key: keyed[0][key] for key in keyed[0] if all(key in other for other in keyed)} if keyed else None

    def required(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.values_of("required"))))

    def property_names(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.values_of("properties"), self.required())))

    def is_closed(self) -> bool:
        opening = ("additionalProperties", "patternProperties", "minProperties")
        return any(self.values_of("properties")) and not any(map(self.values_of, opening))

    def property_schemas(self, name: str) -> list[Any]:
        found = []
        for part in self.parts:
            own = [schema for pattern, schema in part.get("patternProperties", {}).items() if re.search(pattern, name)]
            own += [part["properties"][name]] if name in part.get("properties", {}) else []
            found += own or [part.get("additionalProperties", True)]
        return found


def check_keywords(schema: Any, is_root: bool) -> None:
    if not isinstance(schema, dict):
        raise GrammarError(
            f"a schema must be an object or a boolean, not {msgspec.json.encode(schema)[:40].decode(errors='ignore')}"
        )
    for keyword, value in schema.items():
        harmless = (keyword, value) in (("uniqueItems", False), ("propertyNames", {"type": "string"}))
        if (_REFUSED.fullmatch(keyword) and not harmless) or (
            keyword == "$id" and not is_root and "$ref" in str(schema)
        ):
            raise GrammarError(f"the schema keyword {keyword} is not supported")
        if keyword in _SHAPES and not _well_formed(keyword, value):
            raise GrammarError(f"the schema keyword {keyword} has an invalid value")


def _well_formed(keyword: str, value: Any) -> bool:
    if type(value) not in _SHAPES[keyword]:
        return _SHAPES[keyword] is _COUNT and type(value) is float and value.is_integer() and value >= 0
    if keyword == "type":
        return all(kind in _TYPES for kind in ([value] if isinstance(value, str) else value))
    if keyword == "required":
        return all(isinstance(name, str) for name in value)
    return bool(value > 0 if keyword == "multipleOf" else _SHAPES[keyword] is not _COUNT or value >= 0)


def count_range(whole: Conjunction, what: str) -> tuple[int, int | None]:
    return int(max(whole.values_of(f"min{what}"), default=0)), min(
        map(int, whole.values_of(f"max{what}")), default=None
    )


def count_keywords(what: str, least: int, most: int | None) -> Schema:
    if least > MAX_REPEAT:
        raise GrammarError(f"min{what} is above the limit of {MAX_REPEAT:,}")
    return ({f"min{what}": least} if least else {}) | ({} if most is None else {f"max{what}": min(most, MAX_REPEAT)})


def type_of(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPE_OF[type(value)]


def _identity(value: Any) -> bytes:
    """Equal for values that JSON Schema holds equal: 1 and 1.0 are, 1 and true are not."""
    plain = msgspec.json.encode(value, order="sorted")
    return msgspec.json.encode(_WHOLE_FLOATS.decode(plain))


_WHOLE_FLOATS = msgspec.json.Decoder(float_hook=lambda text: int(f) if (f := float(text)).is_integer() else f)
