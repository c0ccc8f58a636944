"""Rewrites a JSON schema in the few forms that both backends enforce, or refuses it by keyword.

What comes out allows only instances of the original. It allows fewer in two ways, both of which keep a model to the
point: an object that lists properties gets no others unless the schema says that it may, and a schema without `type`
has the type that its keywords speak of.
"""

import itertools
from typing import Any
from urllib.parse import unquote

from pdserve.grammars.frontend.schema_keywords import (
    CONSTRAINTS,
    Conjunction,
    Schema,
    check_keywords,
    count_keywords,
    count_range,
    type_of,
)
from pdserve.grammars.frontend.schema_scalars import allows_member, number_schema, string_schema
from pdserve.grammars.interface import GrammarError


def simplify(root: Schema | bool) -> Schema:
    simplifier = _Simplifier(root)
    schema = simplifier.all_of([root])
    if schema is None or not _can_end(schema, simplifier.definitions):
        raise GrammarError("no JSON value satisfies the schema")
    if None in simplifier.definitions.values():
        raise GrammarError("no JSON value satisfies a recursive part of the schema")
    return schema | ({"$defs": simplifier.definitions} if simplifier.definitions else {})


class _Simplifier:
    """None stands for a schema that nothing satisfies."""

    def __init__(self, root: Schema | bool) -> None:
        self._root = root
        self._names: dict[tuple[int, ...], str] = {}
        self.definitions: dict[str, Schema | None] = {}
        self._used: set[str] = set()
        self._numbers = itertools.count()

    def all_of(self, schemas: list[Any], given: Conjunction = Conjunction()) -> Schema | None:  # noqa: B008 (it is immutable)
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

    def _gather(self, schemas: list[Any], given: Conjunction, path: tuple[int, ...] = ()) -> Conjunction:
        for schema in schemas:
            schema = _NOTHING if schema is False else {} if schema is True else schema
            check_keywords(schema, schema is self._root)
            if id(schema) in path:
                raise GrammarError("the schema has a $ref that leads only to itself")
            parts, choices = given
            if schema.keys() & CONSTRAINTS and not any(part is schema for part in parts):
                parts += (schema,)
            choices += tuple((keyword, schema[keyword]) for keyword in ("anyOf", "oneOf") if keyword in schema)
            inner = [self._follow(schema["$ref"])] if "$ref" in schema else []
            given = self._gather(inner + schema.get("allOf", []), Conjunction(parts, choices), (*path, id(schema)))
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

    def _choose(self, whole: Conjunction) -> Schema | None:
        (keyword, branches), rest = whole.choices[0], Conjunction(whole.parts, whole.choices[1:])
        if keyword == "oneOf":
            gathered = [self._gather([branch], rest) for branch in branches]
            if not all(self._apart(*pair) for pair in itertools.permutations(gathered, 2)):
                raise GrammarError("oneOf is supported only where no value can match two branches; use anyOf")
        return _any_of([self.all_of([branch], rest) for branch in branches])

    def _apart(self, ours: Conjunction, theirs: Conjunction, depth: int = 0) -> bool:
        """Whether it is certain that nothing written for `ours` is valid for `theirs`."""
        if depth > 6:
            return False
        for side in (ours, theirs):
            if side.choices:
                options = (self._gather([one], Conjunction(side.parts, side.choices[1:])) for one in side.choices[0][1])
                pairs = ((option, theirs) if side is ours else (ours, option) for option in options)
                return all(self._apart(*pair, depth + 1) for pair in pairs)
        values, others = ours.enum_members(), theirs.enum_members()
        if values is not None and others is not None:
            return not values.keys() & others.keys()
        shared = set(ours.types(infer=values is None)) & set(theirs.types())
        if (listed := others if values is None else values) is not None:
            shared &= {type_of(value) for value in listed.values()}
        if shared != {"object"} or values is not None:
            return not shared
        if ours.is_closed() and set(theirs.required()) - set(ours.property_names()):
            return True
        for name in dict.fromkeys(ours.required() + theirs.required()):
            our_value, their_value = (
                self._gather(side.property_schemas(name), Conjunction()) for side in (ours, theirs)
            )
            if self._apart(our_value, their_value, depth + 1):
                return True
        return False

    def _plain(self, whole: Conjunction) -> Schema | None:
        if (values := whole.enum_members()) is not None:
            allowed = [value for value in values.values() if allows_member(whole, value)]
            return {"enum": allowed} if allowed else None
        types = whole.types(infer=True)
        makers = {"object": self._object, "array": self._array, "string": string_schema}
        options = [makers[kind](whole) for kind in types if kind in makers]
        options += [number_schema(whole, kind) for kind in types if kind in ("number", "integer")][:1]
        return _any_of(options + [{"type": kind} for kind in types if kind in ("boolean", "null")])

    def _object(self, whole: Conjunction) -> Schema | None:
        properties = {name: self.all_of(whole.property_schemas(name)) for name in whole.property_names()}
        required, others = (
            whole.required(),
            None if whole.is_closed() else self.all_of(whole.values_of("additionalProperties")),
        )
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
        least, most = count_range(whole, "Properties")
        open_ended = schema["additionalProperties"] is not False or bool(patterned)
        if least > len(required) + 1 and open_ended:
            raise GrammarError("minProperties is not supported this far above the required, since a name could repeat")
        if (most is not None and most < max(least, len(required))) or (
            least > len(schema["properties"]) and not open_ended
        ):
            return None
        return schema | count_keywords("Properties", least if least > len(required) else 0, most)

    def _array(self, whole: Conjunction) -> Schema | None:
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
        least, most = count_range(whole, "Items")
        if None in items:
            most = min(items.index(None), length if most is None else most)
        if most is not None and most < least:
            return None
        if most == 0:
            return {"type": "array", "items": {}, "maxItems": 0}
        *first, rest = items[:most]
        return (
            {"type": "array", "items": rest}
            | ({"prefixItems": first} if first else {})
            | count_keywords("Items", least, most)
        )


_NOTHING: Schema = {"enum": []}


def _any_of(options: list[Schema | None]) -> Schema | None:
    possible = [option for option in options if option is not None]
    return {"anyOf": possible} if len(possible) > 1 else possible[0] if possible else None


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
