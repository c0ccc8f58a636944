"""Makes an expression of a simplified JSON schema for xgrammar, whose own translation lets invalid JSON through.

Only numbers and the named formats of strings are left to the library, each as a JsonValue of its own.
"""

import json
import math
from collections.abc import Iterable
from typing import Any

from pdserve.grammars.errors import GrammarError
from pdserve.grammars.frontend.automata import build_automaton
from pdserve.grammars.frontend.regexes import parse_regex
from pdserve.grammars.frontend.schema_keywords import Schema
from pdserve.grammars.frontend.schema_scalars import string_conditions
from pdserve.grammars.interface import MAX_WHITESPACE
from pdserve.grammars.ir import (
    Alternation,
    Concatenation,
    Expression,
    JsonValue,
    Literal,
    Repeat,
    RuleReference,
    character_class,
    optional,
)
from pdserve.grammars.json_strings import ESCAPE, MUST_ESCAPE, UNESCAPED, json_escaped

_NUMBER = parse_regex(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_QUOTE = Literal('"')
_EMPTY = Literal("")
_MAX_MULTIPLES = 10_000  # that are listed one by one

# These are one rule for all schemas of a grammar, since xgrammar works out a mask for each count of each copy.
_WHITESPACE = RuleReference(Repeat(character_class([(9, 10), (13, 13), (32, 32)]), 0, MAX_WHITESPACE))
_REST_OF_STRING = RuleReference(_EMPTY)
_REST_OF_STRING.rule = Alternation(
    [_QUOTE, Concatenation([UNESCAPED, _REST_OF_STRING]), Concatenation([ESCAPE, _REST_OF_STRING])]
)


def json_rules(schema: Schema, *, any_whitespace: bool) -> Expression:
    """The JSON texts that are valid for a schema, as `json_schema.simplify` leaves it."""
    return _JsonRules(schema, any_whitespace).root


class _JsonRules:
    """The expressions for one schema and its definitions."""

    def __init__(self, schema: Schema, any_whitespace: bool) -> None:
        self._space = _WHITESPACE if any_whitespace else _EMPTY
        self._comma, self._colon = (
            Concatenation([self._space, Literal(mark), self._space]) if any_whitespace else Literal(f"{mark} ")
            for mark in ",:"
        )
        # Rules may be recursive, so all their references exist before any has its body.
        definitions = schema.get("$defs", {})
        self._definitions = {f"#/$defs/{name}": RuleReference(_EMPTY) for name in definitions}
        self._any_value = RuleReference(_EMPTY)
        kinds = ("object", "array", "string", "number", "boolean", "null")
        self._any_value.rule = Alternation([self._value({"type": kind}) for kind in kinds])
        for name, definition in definitions.items():
            self._definitions[f"#/$defs/{name}"].rule = self._value(definition)
        self.root = self._value(schema)

    def _value(self, schema: Schema) -> Expression:
        if "$ref" in schema:
            return self._definitions[schema["$ref"]]
        if "anyOf" in schema:
            return Alternation([self._value(option) for option in schema["anyOf"]])
        if "enum" in schema:
            return Alternation([self._constant(value) for value in schema["enum"]])
        match schema.get("type"):
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
            case "string":
                return _string(schema)
            case "number" | "integer":
                return _number(schema)
            case "boolean":
                return Alternation([Literal("true"), Literal("false")])
            case "null":
                return Literal("null")
        return self._any_value

    def _constant(self, value: Any) -> Expression:
        """One JSON value, with the whitespace that is allowed inside it."""
        if isinstance(value, list):
            brackets = "[]"
            items = [self._constant(item) for item in value]
        elif isinstance(value, dict):
            brackets = "{}"
            items = [self._member(self._constant(key), self._constant(value[key])) for key in value]
        else:
            return Literal(json.dumps(value, ensure_ascii=False))
        separated = [part for item in items for part in (self._comma, item)][1:]
        return self._bracketed(brackets, Concatenation(separated) if items else None, may_be_empty=not items)

    def _member(self, key: Expression, value: Expression) -> Expression:
        return Concatenation([key, self._colon, value])

    def _bracketed(self, brackets: str, contents: Expression | None, *, may_be_empty: bool) -> Expression:
        """An object or array. With no `contents`, it is always empty."""
        inside: list[Expression] = [self._space]
        if contents is not None:
            inside.append(optional(Concatenation([contents, self._space]), required=not may_be_empty))
        return Concatenation([Literal(brackets[0]), *inside, Literal(brackets[1])])

    def _comma_separated(self, item: Expression, min_count: int, max_count: int | None) -> Expression | None:
        """A list of at least one item, or None if there may be none."""
        if max_count == 0:
            return None
        further = Concatenation([self._comma, item])
        return Concatenation([item, Repeat(further, max(min_count - 1, 0), _minus(max_count, 1))])

    def _followed_by(self, item: Expression, rest: Expression | None, *, required: bool) -> Expression:
        """An item, and then a comma and the `rest` of its list, which may be left out unless it is `required`."""
        if rest is None:
            return Concatenation([item])
        return Concatenation([item, optional(Concatenation([self._comma, rest]), required=required)])

    def _object(self, schema: Schema) -> Expression:
        """The listed properties in their order, and then any others."""
        properties = schema.get("properties", {})
        required = set(schema.get("required", []))
        patterns = schema.get("patternProperties", {})
        additional = schema.get("additionalProperties", {})
        if properties or len(patterns) > 1 or additional is not False:
            _refuse(schema, ["patternProperties"], " beside other properties")
        if len(properties) > len(required):
            _refuse(schema, ["minProperties", "maxProperties"], " beside optional properties")

        # It is built from its end. `rest` is the members from some place on, of which there is at least one.
        rest = None
        min_others = max(schema.get("minProperties", 0) - len(required), 0)
        listed = [json.dumps(name, ensure_ascii=False)[1:] for name in properties]
        other_name: Expression = Concatenation([_QUOTE, _string_other_than(listed)])
        for pattern, value in patterns.items():
            other_name, additional = _string({"pattern": pattern}), value
        if additional is not False:
            other = self._member(other_name, self._value(additional))
            rest = self._comma_separated(other, min_others, _minus(schema.get("maxProperties"), len(required)))
        rest_is_required = min_others > 0
        for name in reversed(properties):
            member = self._member(self._constant(name), self._value(properties[name]))
            with_member = self._followed_by(member, rest, required=rest_is_required)
            rest = RuleReference(with_member if name in required or rest is None else Alternation([with_member, rest]))
            rest_is_required = rest_is_required or name in required
        return self._bracketed("{}", rest, may_be_empty=not rest_is_required)

    def _array(self, schema: Schema) -> Expression:
        """The prefix items in their order, and then any others. It too is built from its end."""
        prefix = schema.get("prefixItems", [])
        min_count = schema.get("minItems", 0)
        item = self._value(schema.get("items", {}))
        rest = self._comma_separated(item, min_count - len(prefix), _minus(schema.get("maxItems"), len(prefix)))
        for index in reversed(range(len(prefix))):
            rest = self._followed_by(self._value(prefix[index]), rest, required=min_count > index + 1)
        return self._bracketed("[]", rest, may_be_empty=not min_count)


def _minus(max_count: int | None, taken: int) -> int | None:
    """What is left of a limit. None is no limit."""
    return max_count - taken if max_count else max_count


def _string_other_than(names: list[str]) -> Expression:
    """The rest of a string that is none of `names`, which include their closing quote. It follows them as a trie."""
    if not names:
        return _REST_OF_STRING
    initials = sorted({name[0] for name in names})
    other_letter = character_class([*MUST_ESCAPE, *((ord(letter), ord(letter)) for letter in initials)], negated=True)
    options: list[Expression] = [Concatenation([other_letter, _REST_OF_STRING])]
    if '"' not in initials:
        options.append(_QUOTE)
    for letter in initials:
        if letter not in '"\\':
            tails = [name[1:] for name in names if name[0] == letter]
            options.append(Concatenation([Literal(letter), _string_other_than(tails)]))
    return Alternation(options)


def _string(schema: Schema) -> Expression:
    conditions = string_conditions(schema)
    if len(conditions) > 1:
        return Concatenation([_QUOTE, build_automaton(conditions).as_rules(json_escaped), _QUOTE])
    if "format" in schema:
        return JsonValue(schema)
    if "pattern" in schema:
        return Concatenation([_QUOTE, json_escaped(conditions[0]), _QUOTE])
    # Counting anything but a plain class costs xgrammar tens of milliseconds a mask, so what is counted has no escapes.
    min_length = schema.get("minLength", 0)
    if "maxLength" in schema:
        return Concatenation([_QUOTE, Repeat(UNESCAPED, min_length, schema["maxLength"]), _QUOTE])
    return Concatenation([_QUOTE, Repeat(UNESCAPED, min_length, min_length), _REST_OF_STRING])


def _number(schema: Schema) -> Expression:
    low: Any = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf))
    high: Any = schema.get("maximum", schema.get("exclusiveMaximum", math.inf))
    step = schema.get("multipleOf")
    # xgrammar ignores multipleOf, bar a small one for integers that have no bounds.
    if step is not None and (schema["type"] == "number" or step > 1024 or schema.keys() > {"type", "multipleOf"}):
        if schema["type"] == "integer" and high - low < step * _MAX_MULTIPLES:
            first_multiple = low + -low % step
            return Alternation([Literal(str(value)) for value in range(first_multiple, high + 1, step)])
        _refuse(schema, ["multipleOf"], " with a fraction, or in a wide or half-open range")
    if high - low < 1e-5:
        raise GrammarError("xgrammar cannot enforce a minimum and a maximum that are this close")
    return _NUMBER if schema == {"type": "number"} else JsonValue(schema)


def _refuse(schema: Schema, keywords: Iterable[str], where: str) -> None:
    """Raises GrammarError if the schema has any of these keywords."""
    for keyword in keywords:
        if keyword in schema:
            raise GrammarError(f"xgrammar cannot enforce {keyword}{where}; try --grammar-backend llguidance")
