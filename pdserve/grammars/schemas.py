"""Rewrites a JSON schema in the few forms that both backends enforce, or refuses it by keyword.

What comes out allows only instances of the original. It allows fewer in two ways, both of which keep a model to the
point: an object that lists properties gets no others unless the schema says that it may, and a schema without `type`
has the type that its keywords speak of.
"""

import itertools
import math
import operator
import re
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec

from pdserve.grammars.expressions import MAX_REPEAT
from pdserve.grammars.interface import GrammarError

Schema = dict[str, Any]

MAX_NUMBER = 2**53 - 1  # the libraries compute in doubles

_COUNT, _NUMBER, _SCHEMA = (int,), (int, float), (dict, bool)
_KEYWORDS: dict[str, dict[str, tuple[type, ...]]] = {  # by the type that they apply to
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
_SHAPES = {keyword: shape for group in _KEYWORDS.values() for keyword, shape in group.items()}
_CONSTRAINTS = {*_SHAPES, "const"} - {"$ref", "allOf", "anyOf", "oneOf"}
_REFUSED = re.compile(
    r"not|if|contains|uniqueItems|propertyNames|dependencies|dependent(Required|Schemas)|unevaluated(Items|Properties)"
    r"|\$(dynamic|recursive)Ref"
)
_FORMATS = {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
# The libraries' own let through what most parsers refuse: the year 0, 31 November, a byte spelled 000.
_YEAR = "(000[1-9]|00[1-9][0-9]|0[1-9][0-9]{2}|[1-9][0-9]{3})"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_FOURS, _MINUTE = "(0[48]|[2468][048]|[13579][26])", "([01][0-9]|2[0-3]):[0-5][0-9]"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_MINUTE})"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_PATTERNS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}", "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}"}
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_TYPE_OF = dict(zip((dict, list, str, float, int, bool, type(None)), _TYPES, strict=True))
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}


def simplify(root: Schema | bool) -> Schema:
    simplifier = _Simplifier(root)
    schema = simplifier.all_of([root])
    if schema is None or not _can_end(schema, simplifier.definitions):
        raise GrammarError("no JSON value satisfies the schema")
    if None in simplifier.definitions.values():
        raise GrammarError("no JSON value satisfies a recursive part of the schema")
    return schema | ({"$defs": simplifier.definitions} if simplifier.definitions else {})


class _All(NamedTuple):
    """Schemas that must all hold, with $ref and allOf followed."""

    parts: tuple[Schema, ...] = ()
    choices: tuple[tuple[str, list[Any]], ...] = ()  # each anyOf and oneOf that is still to be made

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def types(self, *, infer: bool = False) -> list[str]:
        listed = [[given] if isinstance(given, str) else given for given in self.each("type")]
        if infer and not listed:
            spoken = [kind for kind in _TYPES[:4] if any(map(self.each, _KEYWORDS[kind]))]
            listed = [spoken] if spoken else []
        return [t for t in _TYPES if all(t in given or (t == "integer" and "number" in given) for given in listed)]

    def values(self) -> dict[bytes, Any] | None:
        lists = self.each("enum") + [[value] for value in self.each("const")]
        keyed = [{_identity(value): value for value in values} for values in lists]
        return {key: keyed[0][key] for key in keyed[0] if all(key in other for other in keyed)} if keyed else None

    def required(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.each("required"))))

    def names(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.each("properties"), self.required())))

    def closed(self) -> bool:
        opening = ("additionalProperties", "patternProperties", "minProperties")
        return any(self.each("properties")) and not any(map(self.each, opening))

    def of_property(self, name: str) -> list[Any]:
        found = []
        for part in self.parts:
            own = [schema for pattern, schema in part.get("patternProperties", {}).items() if re.search(pattern, name)]
            own += [part["properties"][name]] if name in part.get("properties", {}) else []
            found += own or [part.get("additionalProperties", True)]
        return found


class _Simplifier:
    """None stands for a schema that nothing satisfies."""

    def __init__(self, root: Schema | bool) -> None:
        self._root = root
        self._names: dict[tuple[int, ...], str] = {}
        self.definitions: dict[str, Schema | None] = {}
        self._used: set[str] = set()
        self._numbers = itertools.count()

    def all_of(self, schemas: list[Any], given: _All = _All()) -> Schema | None:  # noqa: B008 (it is immutable)
        """All but a leaf becomes a definition, which ends recursion and keeps the result small."""
        whole = self._gather(schemas, given)
        if not any(whole):
            return {}
        key = (*map(id, whole.parts), *(id(branches) for _, branches in whole.choices))
        if key not in self._names:
            name = self._names[key] = f"d{next(self._numbers)}"
            schema = self._choose(whole) if whole.choices else self._plain(whole)
            if name not in self._used and (schema is None or not schema.keys() & {"properties", "items", "anyOf"}):
                del self._names[key]
                return schema
            self.definitions[name] = schema
        self._used.add(self._names[key])
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _gather(self, schemas: list[Any], given: _All, path: tuple[int, ...] = ()) -> _All:
        for schema in schemas:
            schema = _NOTHING if schema is False else {} if schema is True else schema
            _check(schema, schema is self._root)
            if id(schema) in path:
                raise GrammarError("the schema has a $ref that leads only to itself")
            parts, choices = given
            if schema.keys() & _CONSTRAINTS and not any(part is schema for part in parts):
                parts += (schema,)
            choices += tuple((keyword, schema[keyword]) for keyword in ("anyOf", "oneOf") if keyword in schema)
            inner = [self._follow(schema["$ref"])] if "$ref" in schema else []
            given = self._gather(inner + schema.get("allOf", []), _All(parts, choices), (*path, id(schema)))
        return given

    def _follow(self, reference: str) -> Any:
        if reference != "#" and not reference.startswith("#/"):
            raise GrammarError(f"$ref {reference[:80]!r} is not supported: it must point into the schema, as #/$defs/a")
        target: Any = self._root
        try:
            for step in unquote(reference).split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise GrammarError(f"$ref {reference[:80]!r} points to nothing") from None
        return target

    def _choose(self, whole: _All) -> Schema | None:
        (keyword, branches), rest = whole.choices[0], _All(whole.parts, whole.choices[1:])
        if keyword == "oneOf":
            gathered = [self._gather([branch], rest) for branch in branches]
            if not all(self._apart(*pair) for pair in itertools.permutations(gathered, 2)):
                raise GrammarError("oneOf is supported only where no value can match two branches; use anyOf")
        return _any_of([self.all_of([branch], rest) for branch in branches])

    def _apart(self, ours: _All, theirs: _All, depth: int = 0) -> bool:
        """Whether it is certain that nothing written for `ours` is valid for `theirs`."""
        if depth > 6:
            return False
        for side in (ours, theirs):
            if side.choices:
                options = (self._gather([one], _All(side.parts, side.choices[1:])) for one in side.choices[0][1])
                pairs = ((option, theirs) if side is ours else (ours, option) for option in options)
                return all(self._apart(*pair, depth + 1) for pair in pairs)
        values, others = ours.values(), theirs.values()
        if values is not None and others is not None:
            return not values.keys() & others.keys()
        shared = set(ours.types(infer=values is None)) & set(theirs.types())
        if (listed := others if values is None else values) is not None:
            shared &= {_type_of(value) for value in listed.values()}
        if shared != {"object"} or values is not None:
            return not shared
        if ours.closed() and set(theirs.required()) - set(ours.names()):
            return True
        for name in dict.fromkeys(ours.required() + theirs.required()):
            our_value, their_value = (self._gather(side.of_property(name), _All()) for side in (ours, theirs))
            if self._apart(our_value, their_value, depth + 1):
                return True
        return False

    def _plain(self, whole: _All) -> Schema | None:
        if (values := whole.values()) is not None:
            allowed = [value for value in values.values() if _allows(whole, value)]
            return {"enum": allowed} if allowed else None
        types = whole.types(infer=True)
        makers = {"object": self._object, "array": self._array, "string": _string}
        options = [makers[kind](whole) for kind in types if kind in makers]
        options += [_number(whole, kind) for kind in types if kind in ("number", "integer")][:1]
        return _any_of(options + [{"type": kind} for kind in types if kind in ("boolean", "null")])

    def _object(self, whole: _All) -> Schema | None:
        properties = {name: self.all_of(whole.of_property(name)) for name in whole.names()}
        required, others = whole.required(), None if whole.closed() else self.all_of(whole.each("additionalProperties"))
        if any(properties[name] is None for name in required):
            return None
        schema: Schema = {
            "type": "object",
            "properties": {name: value for name, value in properties.items() if value is not None},
            "required": required,
            "additionalProperties": False if others is None else others,
        }
        if patterned := [part for part in whole.parts if part.get("patternProperties")]:
            rivals = [part for part in whole.parts if part is not patterned[0] and "additionalProperties" in part]
            if len(patterned) > 1 or rivals or None in properties.values():
                raise GrammarError("patternProperties is not supported where object schemas are combined")
            values = {pattern: self.all_of([value]) for pattern, value in patterned[0]["patternProperties"].items()}
            schema["patternProperties"] = {
                pattern: False if value is None else value for pattern, value in values.items()
            }
        elif None in properties.values():  # or a forbidden name could come back as an additional one
            schema["additionalProperties"] = False
        least, most = _range(whole, "Properties")
        open_ended = schema["additionalProperties"] is not False or bool(patterned)
        if least > len(required) + 1 and open_ended:
            raise GrammarError("minProperties is not supported this far above the required, since a name could repeat")
        if (most is not None and most < max(least, len(required))) or (
            least > len(schema["properties"]) and not open_ended
        ):
            return None
        return schema | _counts("Properties", least if least > len(required) else 0, most)

    def _array(self, whole: _All) -> Schema | None:
        forms = [
            (part["items"], part.get("additionalItems", True))
            if isinstance(part.get("items"), list)
            else (part.get("prefixItems", []), part.get("items", True))
            for part in whole.parts
        ]
        length = max((len(first) for first, _ in forms), default=0)
        items = [
            self.all_of([first[at] if at < len(first) else rest for first, rest in forms]) for at in range(length + 1)
        ]
        least, most = _range(whole, "Items")
        if None in items:
            most = min(items.index(None), length if most is None else most)
        if most is not None and most < least:
            return None
        if most == 0:
            return {"type": "array", "items": {}, "maxItems": 0}
        *first, rest = items[:most]
        return (
            {"type": "array", "items": rest} | ({"prefixItems": first} if first else {}) | _counts("Items", least, most)
        )


_NOTHING: Schema = {"enum": []}


def _check(schema: Any, is_root: bool) -> None:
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


def _any_of(options: list[Schema | None]) -> Schema | None:
    possible = [option for option in options if option is not None]
    return {"anyOf": possible} if len(possible) > 1 else possible[0] if possible else None


def _range(whole: _All, what: str) -> tuple[int, int | None]:
    return int(max(whole.each(f"min{what}"), default=0)), min(map(int, whole.each(f"max{what}")), default=None)


def _counts(what: str, least: int, most: int | None) -> Schema:
    if least > MAX_REPEAT:
        raise GrammarError(f"min{what} is above the limit of {MAX_REPEAT:,}")
    return ({f"min{what}": least} if least else {}) | ({} if most is None else {f"max{what}": min(most, MAX_REPEAT)})


def _only(whole: _All, keyword: str) -> Any:
    found = set(whole.each(keyword))
    if len(found) > 1:
        raise GrammarError(f"the schema gives one value more than one {keyword}, which is not supported")
    return found.pop() if found else None


def _string(whole: _All) -> Schema | None:
    least, most = _range(whole, "Length")
    schema = {"type": "string"} | _counts("Length", least, most)
    if (pattern := _only(whole, "pattern")) is not None:
        schema["pattern"] = pattern
    if (name := _only(whole, "format")) in _PATTERNS and pattern is None:
        schema["pattern"] = f"^{_PATTERNS[name]}$"
    elif name in _FORMATS:
        schema["format"] = name
    return None if most is not None and most < least else schema


def _number(whole: _All, kind: str) -> Schema | None:
    step = _only(whole, "multipleOf")
    lows = [
        (bound, keyword != "minimum") for keyword in ("minimum", "exclusiveMinimum") for bound in whole.each(keyword)
    ]
    highs = [
        (bound, keyword == "maximum") for keyword in ("maximum", "exclusiveMaximum") for bound in whole.each(keyword)
    ]
    (low, above), (high, up_to) = max(lows, default=(None, False)), min(highs, default=(None, True))
    if step is not None and step == int(step):
        kind, step = "integer", None if step == 1 else int(step)
    if kind == "integer":
        low = None if low is None else math.floor(low) + 1 if above else math.ceil(low)
        high = None if high is None else math.floor(high) if up_to else math.ceil(high) - 1
        above, up_to = False, True
    if (low is not None and low > MAX_NUMBER) or (high is not None and high < -MAX_NUMBER):
        raise GrammarError(f"a minimum or maximum that allows only numbers beyond {MAX_NUMBER:,} is not supported")
    low, high = low and max(low, -MAX_NUMBER), high and min(high, MAX_NUMBER)
    if low is not None and high is not None:
        if low > high or (low == high and (above or not up_to)) or (isinstance(step, int) and low + -low % step > high):
            return None
        if low == high and step is None:
            return {"enum": [low]}
        if 0 < high - low < 1:  # llguidance lets a whole number through as the open end of a range this narrow
            margin = 10.0 ** (math.floor(math.log10(high - low)) - 3)
            if above and low == int(low):
                low, above = low + margin, False
            if not up_to and high == int(high):
                high, up_to = high - margin, True
    bounds = {"exclusiveMinimum" if above else "minimum": low, "maximum" if up_to else "exclusiveMaximum": high}
    return {
        keyword: value for keyword, value in {"type": kind, "multipleOf": step, **bounds}.items() if value is not None
    }


def _type_of(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPE_OF[type(value)]


def _identity(value: Any) -> bytes:
    """Equal for values that JSON Schema holds equal: 1 and 1.0 are, 1 and true are not."""
    plain = msgspec.json.encode(value, order="sorted")
    return msgspec.json.encode(_WHOLE_FLOATS.decode(plain))


_WHOLE_FLOATS = msgspec.json.Decoder(float_hook=lambda text: int(f) if (f := float(text)).is_integer() else f)


def _is_huge(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_huge, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > MAX_NUMBER


def _allows(whole: _All, value: Any) -> bool:
    """For a member of an enum."""
    kind = _type_of(value)
    if _is_huge(value):
        raise GrammarError(f"a number beyond {MAX_NUMBER:,} in an enum or const is not supported")
    if kind not in whole.types():
        return False
    if kind == "string":
        least, most = _range(whole, "Length")
        fits = least <= len(value) <= (len(value) if most is None else most)
        return fits and all(re.search(pattern, value) for pattern in whole.each("pattern"))
    if kind in ("number", "integer"):
        within = all(holds(value, bound) for keyword, holds in _BOUNDS.items() for bound in whole.each(keyword))
        return within and all((value / step).is_integer() for step in whole.each("multipleOf"))
    for keyword in _KEYWORDS.get(kind, ()):
        if whole.each(keyword):
            raise GrammarError(f"the schema keyword {keyword} is not supported beside an enum or const")
    return True


def _can_end(root: Schema, definitions: dict[str, Schema | None]) -> bool:
    """Not so when every instance would have to contain another."""
    ending: set[str] = set()

    def ends(schema: Schema | None) -> bool:
        if schema is None or "$ref" in schema:
            return schema is not None and schema["$ref"].rpartition("/")[2] in ending
        if "anyOf" in schema:
            return any(map(ends, schema["anyOf"]))
        items = [*schema.get("prefixItems", []), schema.get("items", {})][: schema.get("minItems", 0)]
        return all(map(ends, items + [schema["properties"][name] for name in schema.get("required", [])]))

    while True:
        before = len(ending)
        for name in definitions:
            if name not in ending and ends(definitions[name]):
                ending.add(name)
        if len(ending) == before:
            return ends(root)
