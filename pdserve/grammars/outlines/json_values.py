"""Makes a regular expression of a simplified JSON schema.

The library's own translation is not used. It ignores `minimum`, `maximum` and `multipleOf`, and writes a `pattern` or
an e-mail address into the JSON without escapes.
"""

import json
from collections import defaultdict
from collections.abc import Collection
from functools import cache

from pdserve.grammars.errors import GrammarError
from pdserve.grammars.frontend.automata import build_automaton
from pdserve.grammars.frontend.schema_keywords import Schema
from pdserve.grammars.frontend.schema_scalars import string_conditions
from pdserve.grammars.ir import Alternation, Concatenation, Expression, Literal, Repeat, character_class, optional
from pdserve.grammars.json_strings import ESCAPE, MUST_ESCAPE, UNESCAPED, json_escaped
from pdserve.grammars.outlines.errors import cannot_enforce
from pdserve.grammars.outlines.json_numbers import json_number

MAX_OPEN_DEPTH = 2  # of the objects and arrays in a value that may be anything. Each level has four times the states.
MAX_LENGTH = 5000  # of a string. Each character that is counted takes 13 states.

_QUOTE = Literal('"')
_CHARACTER = Alternation([UNESCAPED, ESCAPE])
_REST_OF_STRING = Concatenation([Repeat(_CHARACTER, 0, None), _QUOTE])


def json_value(schema: Schema, *, any_whitespace: bool) -> Expression:
    """JSON texts that are valid for a schema, as `json_schema.simplify` leaves it."""
    return _JsonValues(schema.get("$defs", {}), any_whitespace).value(schema)


class _JsonValues:
    """The expressions for one schema and its definitions."""

    def __init__(self, definitions: dict[str, Schema], any_whitespace: bool) -> None:
        # Every count of a longer run of whitespace would be a state of its own, at every place.
        self._space = optional(Literal(" ")) if any_whitespace else Literal("")
        self._comma, self._colon = (
            Concatenation([self._space, Literal(mark), self._space]) if any_whitespace else Literal(f"{mark} ")
            for mark in ",:"
        )
        self._definitions = definitions
        self._definition = cache(self._make_definition)
        self._begun_definitions: set[str] = set()
        self._any_value = self._open_value(MAX_OPEN_DEPTH)

    def value(self, schema: Schema) -> Expression:
        if "$ref" in schema:
            return self._definition(schema["$ref"].rpartition("/")[2])
        if "anyOf" in schema:
            return Alternation([self.value(option) for option in schema["anyOf"]])
        if "enum" in schema:
            return Alternation([_constant(value) for value in schema["enum"]])
        match schema.get("type"):
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
            case "string":
                return _string(schema)
            case "number" | "integer":
                return json_number(schema)
            case "boolean":
                return Alternation([Literal("true"), Literal("false")])
            case "null":
                return Literal("null")
        return self._any_value

    def _make_definition(self, name: str) -> Expression:
        if name in self._begun_definitions:
            raise cannot_enforce("a recursive $ref")
        self._begun_definitions.add(name)
        return self.value(self._definitions[name])

    def _open_value(self, depth: int) -> Expression:
        """Any value whose objects and arrays are nested at most so deeply."""
        options = [self.value({"type": kind}) for kind in ("string", "number", "boolean", "null")]
        if depth:
            inner = self._open_value(depth - 1)
            member = Concatenation([_QUOTE, _REST_OF_STRING, self._colon, inner])
            options.append(self._bracketed("{}", self._list_of(member, 1, None), may_be_empty=True))
            options.append(self._bracketed("[]", self._list_of(inner, 1, None), may_be_empty=True))
        return Alternation(options)

    def _bracketed(self, brackets: str, contents: Expression, *, may_be_empty: bool) -> Expression:
        inside = optional(Concatenation([contents, self._space]), required=not may_be_empty)
        return Concatenation([Literal(brackets[0]), self._space, inside, Literal(brackets[1])])

    def _after_comma(self, item: Expression) -> Expression:
        return Concatenation([self._comma, item])

    def _list_of(self, item: Expression, min_count: int, max_count: int | None) -> Expression:
        """Items with commas between them. There is at least one, whatever `min_count` is."""
        max_further = None if max_count is None else max_count - 1
        return Concatenation([item, Repeat(self._after_comma(item), max(min_count - 1, 0), max_further)])

    def _object(self, schema: Schema) -> Expression:
        """The listed properties in their order, and then any others."""
        for keyword in ("patternProperties", "minProperties", "maxProperties"):
            if keyword in schema:
                raise cannot_enforce(keyword)
        properties = schema.get("properties", {})
        required = set(schema.get("required", []))
        members: list[Expression] = [
            Concatenation([_constant(name), self._colon, self.value(value)]) for name, value in properties.items()
        ]
        is_required = [name in required for name in properties]
        additional = schema.get("additionalProperties", {})
        if additional is not False:
            other = Concatenation([_string_other_than(properties), self._colon, self.value(additional)])
            members.append(self._list_of(other, 1, None))
            is_required.append(False)
        if not members:
            return Concatenation([Literal("{"), self._space, Literal("}")])
        return self._bracketed("{}", self._some_of(members, is_required), may_be_empty=not required)

    def _some_of(self, members: list[Expression], is_required: list[bool]) -> Expression:
        """At least one of the members, in order. A regex cannot share a part, so halving keeps the copies few."""
        if len(members) == 1:
            return members[0]
        middle = len(members) // 2
        from_first_half = [self._some_of(members[:middle], is_required[:middle])]
        for index in range(middle, len(members)):
            from_first_half.append(optional(self._after_comma(members[index]), required=is_required[index]))
        if any(is_required[:middle]):
            return Concatenation(from_first_half)
        return Alternation([Concatenation(from_first_half), self._some_of(members[middle:], is_required[middle:])])

    def _array(self, schema: Schema) -> Expression:
        """The prefix items in their order, and then any others. It is built from its end."""
        prefix = schema.get("prefixItems", [])
        min_count = schema.get("minItems", 0)
        max_count = schema.get("maxItems")
        if max_count == 0:
            return Concatenation([Literal("["), self._space, Literal("]")])
        max_others = None if max_count is None else max_count - len(prefix)
        items = self._list_of(self.value(schema.get("items", {})), min_count - len(prefix), max_others)
        for index in reversed(range(len(prefix))):
            rest = optional(self._after_comma(items), required=min_count > index + 1)
            items = Concatenation([self.value(prefix[index]), rest])
        return self._bracketed("[]", items, may_be_empty=not min_count)


def _constant(value: object) -> Expression:
    return Literal(json.dumps(value, ensure_ascii=False))


def _string(schema: Schema) -> Expression:
    if max(schema.get("minLength", 0), schema.get("maxLength", 0)) > MAX_LENGTH:
        raise cannot_enforce(f"a minLength or maxLength above {MAX_LENGTH:,}")
    if schema.keys().isdisjoint(["pattern", "format"]):
        characters = Repeat(_CHARACTER, schema.get("minLength", 0), schema.get("maxLength"))
        return Concatenation([_QUOTE, characters, _QUOTE])
    conditions = string_conditions(schema)
    text = (
        conditions[0] if len(conditions) == 1 else intersection(conditions, "this pattern, format and length together")
    )
    return Concatenation([_QUOTE, json_escaped(text), _QUOTE])


def intersection(parts: list[Expression], what: str) -> Expression:
    """The texts that match all the parts, without the negation and intersection that the library's regexes lack."""
    try:
        return build_automaton(parts).as_regex()
    except GrammarError as error:
        raise cannot_enforce(f"{what} ({error})") from None


def _string_other_than(names: Collection[str]) -> Expression:
    """A string that is none of `names`. It follows one of them for a while, and then ends or goes another way."""
    if not names:
        return Concatenation([_QUOTE, _REST_OF_STRING])
    next_letters: dict[str, set[str]] = defaultdict(set, {"": set()})
    for name in names:
        written = json.dumps(name, ensure_ascii=False)[1:].partition("\\")[0]  # nothing follows it into an escape
        for length, letter in enumerate(written):
            next_letters[written[:length]].add(letter)

    departures: list[Expression] = []
    endings: list[Expression] = []
    for prefix, letters in next_letters.items():
        taken = [(ord(letter), ord(letter)) for letter in letters]
        departures.append(Concatenation([Literal(prefix), character_class([*MUST_ESCAPE, *taken], negated=True)]))
        if '"' not in letters:
            endings.append(Literal(f'{prefix}"'))
    return Concatenation([_QUOTE, Alternation([Concatenation([Alternation(departures), _REST_OF_STRING]), *endings])])
