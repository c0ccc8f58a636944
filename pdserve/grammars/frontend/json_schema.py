"""Rewrites a JSON schema in the few forms that both backends enforce, or refuses it by keyword.

What comes out allows only instances of the original. It allows fewer in two ways, both of which keep a model to the
point: an object that lists properties gets no others unless the schema says that it may, and a schema without `type`
has the type that its keywords speak of.
"""

import itertools
from typing import Any
from urllib.parse import unquote

import msgspec

from pdserve.grammars.errors import GrammarError
from pdserve.grammars.frontend.schema_keywords import (
    CONSTRAINTS,
    Conjunction,
    Schema,
    check_keywords,
    count_keywords,
    count_range,
    type_of,
)
from pdserve.grammars.frontend.schema_rewrites import rewritten
from pdserve.grammars.frontend.schema_scalars import (
    allows_member,
    number_schema,
    one_pattern,
    string_conditions,
    string_schema,
)

MAX_DISJOINT_DEPTH = 6  # to which the branches of a oneOf are compared
MAX_UNIQUE_ARRAYS = 400  # that are listed one by one. Five values make 326.

_ANYTHING = Conjunction()
_NOTHING: Schema = {"enum": []}
_STRING: Schema = {"type": "string"}


def simplify(root: Schema | bool) -> Schema:
    """A schema without allOf and oneOf, in which each part has one type, and each $ref points into its `$defs`."""
    simplifier = _Simplifier(root)
    schema = simplifier.all_of([root])
    definitions = simplifier.definitions
    if schema is None or not _has_finite_instance(schema, definitions):
        raise GrammarError("no JSON value satisfies the schema")
    if None in definitions.values():
        raise GrammarError("no JSON value satisfies a recursive part of the schema")
    return schema | ({"$defs": definitions} if definitions else {})


class _Simplifier:
    """Simplifies the parts of one root schema. None stands for a schema that nothing satisfies."""

    def __init__(self, root: Schema | bool) -> None:
        self.definitions: dict[str, Schema | None] = {}
        self._root = root
        self._names: dict[tuple[int, ...], str] = {}  # of the definition for each conjunction, by its parts' ids
        self._referenced: set[str] = set()
        self._numbers = itertools.count()
        # Parts are known by their ids, so each that we make is made once, and kept.
        self._rewritten: dict[int, Schema] = {}  # by the id of the original
        self._requiring: dict[str, Schema] = {}  # by the name that it requires

    def all_of(self, schemas: list[Any], given: Conjunction = _ANYTHING) -> Schema | None:
        """One schema for `schemas` and `given` together.

        All but a leaf becomes a definition, which ends recursion and keeps the result small.
        """
        conjunction = self._gather(schemas, given)
        if not conjunction.parts and not conjunction.choices:
            return {}
        key = (*map(id, conjunction.parts), *(id(branches) for _, branches in conjunction.choices))
        if key not in self._names:
            name = f"d{next(self._numbers)}"
            self._names[key] = name  # first, so that what is inside can refer to it
            schema = self._split_choice(conjunction) if conjunction.choices else self._merge(conjunction)
            is_leaf = schema is None or not schema.keys() & {"properties", "items", "anyOf"}
            if is_leaf and name not in self._referenced:
                del self._names[key]
                return schema
            self.definitions[name] = schema
        self._referenced.add(self._names[key])
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _gather(self, schemas: list[Any], given: Conjunction, ancestors: tuple[int, ...] = ()) -> Conjunction:
        """Adds `schemas` to a conjunction, and all that their $ref and allOf lead to."""
        for original in schemas:
            if original is True:
                continue
            schema = self._checked(_NOTHING if original is False else original)
            if id(schema) in ancestors:
                raise GrammarError("the schema has a $ref that leads only to itself")
            parts, choices = given
            if schema.keys() & CONSTRAINTS and not any(part is schema for part in parts):
                parts += (schema,)
            choices += tuple((keyword, schema[keyword]) for keyword in ("anyOf", "oneOf") if keyword in schema)
            inner = [self._resolve(schema["$ref"])] if "$ref" in schema else []
            inner += schema.get("allOf", [])
            given = self._gather(inner, Conjunction(parts, choices), (*ancestors, id(schema)))
        return given

    def _checked(self, original: Any) -> Schema:
        """A schema in the keywords that we merge. Raises GrammarError if it needs others."""
        if not isinstance(original, dict):
            shown = msgspec.json.encode(original)[:40].decode(errors="ignore")
            raise GrammarError(f"a schema must be an object or a boolean, not {shown}")
        if id(original) not in self._rewritten:
            self._rewritten[id(original)] = rewritten(original)
            check_keywords(self._rewritten[id(original)], is_root=original is self._root)
        return self._rewritten[id(original)]

    def _resolve(self, reference: str) -> Any:
        """What the JSON pointer of a $ref points to."""
        if reference != "#" and not reference.startswith("#/"):
            raise GrammarError(f"$ref {reference[:80]!r} is not supported: it must point into the schema, as #/$defs/a")
        target: Any = self._root
        try:
            for step in unquote(reference).split("/")[1:]:
                key = int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")
                target = target[key]
        except (LookupError, TypeError, ValueError):
            raise GrammarError(f"$ref {reference[:80]!r} points to nothing") from None
        return target

    def _split_choice(self, conjunction: Conjunction) -> Schema | None:
        """Decides the first anyOf or oneOf: all else that must hold goes into each of its branches."""
        keyword, branches = conjunction.choices[0]
        rest = Conjunction(conjunction.parts, conjunction.choices[1:])
        if keyword == "oneOf":  # a grammar cannot count matches, so it must mean the same as anyOf
            rest = self._making_disjoint(branches, rest)
        return _any_of([self.all_of([branch], rest) for branch in branches])

    def _making_disjoint(self, branches: list[Any], rest: Conjunction) -> Conjunction:
        """`rest`, with a tag of the branches required if only that tells them apart, as where it has a default."""
        gathered = [self._gather([branch], rest) for branch in branches]
        objects = [branch.property_names() for branch in gathered if "object" in branch.types(infer=True)]
        shared_names = [name for names in objects[:1] for name in names if all(name in other for other in objects)]
        for tag in (None, *shared_names):
            added = [] if tag is None else [self._requiring.setdefault(tag, {"required": [tag]})]
            tagged = [self._gather(added, branch) for branch in gathered]
            if all(self._are_disjoint(*pair) for pair in itertools.permutations(tagged, 2)):
                return self._gather(added, rest)
        raise GrammarError("oneOf is supported only where no value can match two branches; use anyOf")

    def _are_disjoint(self, ours: Conjunction, theirs: Conjunction, depth: int = 0) -> bool:
        """Whether it is certain that nothing which is generated for `ours` is valid for `theirs`."""
        if depth > MAX_DISJOINT_DEPTH:
            return False
        for side in (ours, theirs):
            if side.choices:
                _, branches = side.choices[0]
                rest = Conjunction(side.parts, side.choices[1:])
                options = (self._gather([branch], rest) for branch in branches)
                pairs = ((option, theirs) if side is ours else (ours, option) for option in options)
                return all(self._are_disjoint(*pair, depth + 1) for pair in pairs)

        # By their enums, and then by their types.
        our_members = ours.enum_members()
        their_members = theirs.enum_members()
        if our_members is not None and their_members is not None:
            return our_members.keys().isdisjoint(their_members)
        shared_types = set(ours.types(infer=our_members is None)) & set(theirs.types())
        members = their_members if our_members is None else our_members
        if members is not None:
            shared_types &= {type_of(value) for value in members.values()}
        if shared_types != {"object"} or our_members is not None:
            return not shared_types

        # Objects differ if ours lacks a property that theirs requires, or a required one tells them apart.
        if ours.is_closed() and set(theirs.required()) - set(ours.property_names()):
            return True
        for name in dict.fromkeys(ours.required() + theirs.required()):
            our_value = self._gather(ours.property_schemas(name), _ANYTHING)
            their_value = self._gather(theirs.property_schemas(name), _ANYTHING)
            if self._are_disjoint(our_value, their_value, depth + 1):
                return True
        return False

    def _merge(self, conjunction: Conjunction) -> Schema | None:
        """One schema for parts with no choice left: an enum, or one option for each type that they allow."""
        members = conjunction.enum_members()
        if members is not None:
            allowed = [value for value in members.values() if allows_member(conjunction, value)]
            return {"enum": allowed} if allowed else None
        types = conjunction.types(infer=True)
        mergers = {"object": self._object, "array": self._array, "string": string_schema}
        options = [mergers[kind](conjunction) for kind in types if kind in mergers]
        numbers = [number_schema(conjunction, kind) for kind in types if kind in ("number", "integer")]
        options += numbers[:1]  # numbers include the integers
        options += [{"type": kind} for kind in types if kind in ("boolean", "null")]
        return _any_of(options)

    def _object(self, conjunction: Conjunction) -> Schema | None:
        """One schema for the objects that all the parts allow."""
        allowed_names = self._gather([_STRING, *conjunction.values_of("propertyNames")], _ANYTHING)
        if allowed_names.choices:
            raise GrammarError("propertyNames with anyOf or oneOf is not supported")
        name_schema = self._merge(allowed_names) or _NOTHING
        names = conjunction.property_names()
        if "enum" in name_schema:
            names += [] if conjunction.is_closed() else name_schema["enum"]
            names = [name for name in names if name in name_schema["enum"]]
        properties = {
            name: self.all_of(conjunction.property_schemas(name)) if allows_member(allowed_names, name) else None
            for name in names
        }
        required = conjunction.required()
        is_closed = conjunction.is_closed() or "enum" in name_schema
        additional = None if is_closed else self.all_of(conjunction.values_of("additionalProperties"))
        if any(properties.get(name) is None for name in required):
            return None
        schema: Schema = {
            "type": "object",
            "properties": {name: value for name, value in properties.items() if value is not None},
            "required": required,
            "additionalProperties": False if additional is None else additional,
        }

        forbids_a_name = None in properties.values()
        by_pattern = {} if "enum" in name_schema else self._pattern_properties(conjunction, forbids_a_name)
        if conditions := string_conditions(name_schema):
            if by_pattern or (properties and additional is not None):
                raise GrammarError("propertyNames beside properties or patternProperties is supported only as an enum")
            by_pattern = {} if additional is None else {one_pattern(conditions): additional}
            schema["additionalProperties"] = False
        if by_pattern:
            schema["patternProperties"] = by_pattern
        elif forbids_a_name:  # or that name could come back as an additional one
            schema["additionalProperties"] = False

        min_count, max_count = count_range(conjunction, "Properties")
        allows_other_names = schema["additionalProperties"] is not False or bool(by_pattern)
        if allows_other_names and min_count > len(required) + 1:
            raise GrammarError("minProperties is not supported this far above the required, since a name could repeat")
        if max_count is not None and max_count < max(min_count, len(required)):
            return None
        if not allows_other_names and min_count > len(schema["properties"]):
            return None
        return schema | count_keywords("Properties", min_count if min_count > len(required) else 0, max_count)

    def _pattern_properties(self, conjunction: Conjunction, forbids_a_name: bool) -> dict[str, Schema | bool]:
        """The patternProperties of the one part that may have them."""
        owners = [part for part in conjunction.parts if part.get("patternProperties")]
        if not owners:
            return {}
        conflicts = any(part is not owners[0] and "additionalProperties" in part for part in conjunction.parts)
        if len(owners) > 1 or conflicts or forbids_a_name:
            raise GrammarError("patternProperties is not supported where object schemas are combined")
        values = {pattern: self.all_of([value]) for pattern, value in owners[0]["patternProperties"].items()}
        return {pattern: False if value is None else value for pattern, value in values.items()}

    def _array(self, conjunction: Conjunction) -> Schema | None:
        """One schema for the arrays that all the parts allow."""
        forms = [_prefix_and_rest(part) for part in conjunction.parts]
        prefix_length = max((len(prefix) for prefix, _ in forms), default=0)
        # One schema for each place of the longest prefix, and a last one for all further items.
        items = [
            self.all_of([prefix[index] if index < len(prefix) else rest for prefix, rest in forms])
            for index in range(prefix_length + 1)
        ]
        min_count, max_count = count_range(conjunction, "Items")
        if None in items:  # the array must end before a place that nothing can fill
            max_count = min(items.index(None), prefix_length if max_count is None else max_count)
        if max_count is not None and max_count < min_count:
            return None
        if max_count == 0:
            return {"type": "array", "items": {}, "maxItems": 0}
        *prefix_items, further_items = items[:max_count]
        if any(conjunction.values_of("uniqueItems")) and max_count != 1:
            return _unique_arrays({} if prefix_items else further_items or {}, min_count, max_count)
        schema: Schema = {"type": "array", "items": further_items}
        if prefix_items:
            schema["prefixItems"] = prefix_items
        return schema | count_keywords("Items", min_count, max_count)


def _unique_arrays(item: Schema, min_count: int, max_count: int | None) -> Schema | None:
    """An enum of the arrays without a repeated item. A grammar has no other way to remember what it has written."""
    refusal = GrammarError("uniqueItems is supported only where the items are a short enum")
    values = [True, False] if item.get("type") == "boolean" else item.get("enum")
    if values is None:
        raise refusal
    counts = range(min_count, min(len(values), max_count or len(values)) + 1)
    every_array = (list(array) for count in counts for array in itertools.permutations(values, count))
    arrays = list(itertools.islice(every_array, MAX_UNIQUE_ARRAYS + 1))
    if len(arrays) > MAX_UNIQUE_ARRAYS:
        raise refusal
    return {"enum": arrays} if arrays else None


def _prefix_and_rest(schema: Schema) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and that of the others. Draft 7 gives the first as a list in `items`."""
    if isinstance(schema.get("items"), list):
        return schema["items"], schema.get("additionalItems", True)
    return schema.get("prefixItems", []), schema.get("items", True)


def _any_of(options: list[Schema | None]) -> Schema | None:
    possible = [option for option in options if option is not None]
    if len(possible) > 1:
        return {"anyOf": possible}
    return possible[0] if possible else None


def _has_finite_instance(root: Schema, definitions: dict[str, Schema | None]) -> bool:
    """False if every instance would have to contain another. The finite definitions are found in rounds."""
    finite: set[str] = set()

    def is_finite(schema: Schema | None) -> bool:
        if schema is None:
            return False
        if "$ref" in schema:
            return schema["$ref"].rpartition("/")[2] in finite
        if "anyOf" in schema:
            return any(map(is_finite, schema["anyOf"]))
        required_items = [*schema.get("prefixItems", []), schema.get("items", {})][: schema.get("minItems", 0)]
        required_properties = [schema["properties"][name] for name in schema.get("required", [])]
        return all(map(is_finite, required_items + required_properties))

    while True:
        num_before = len(finite)
        for name, definition in definitions.items():
            if name not in finite and is_finite(definition):
                finite.add(name)
        if len(finite) == num_before:
            return is_finite(root)
