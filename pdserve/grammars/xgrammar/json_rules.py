"""A simplified JSON schema as an Expression, for xgrammar, whose own translation lets invalid JSON through.

Only numbers and the named formats of strings are left to it, each as a Json of its own.
"""

import json
import math
from collections.abc import Iterable
from typing import Any

from pdserve.grammars.backends import MAX_WHITESPACE
from pdserve.grammars.frontend.regexes import parse_regex
from pdserve.grammars.frontend.schema_keywords import Schema
from pdserve.grammars.interface import GrammarError
from pdserve.grammars.ir import (
    Alternation,
    CharacterClass,
    Concatenation,
    Expression,
    JsonValue,
    Literal,
    Repeat,
    RuleReference,
    character_class,
)

_MUST_ESCAPE = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C), (0x7F, 0x7F)]
_PLAIN = character_class(_MUST_ESCAPE, negated=True)
_ESCAPE = parse_regex(r'\\(["\\bfnrt]|u00[01][0-9a-fA-F])')
_QUOTE, _NOTHING = Literal('"'), Literal("")
_NUMBER = parse_regex(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_MAX_MULTIPLES = 10_000


# One rule for all schemas of a grammar, since xgrammar works out a mask for each count of each copy.
_SPACE = RuleReference(Repeat(character_class([(9, 10), (13, 13), (32, 32)]), 0, MAX_WHITESPACE))
_REST_OF_STRING = RuleReference(_NOTHING)
_REST_OF_STRING.rule = Alternation(
    [_QUOTE, Concatenation([_PLAIN, _REST_OF_STRING]), Concatenation([_ESCAPE, _REST_OF_STRING])]
)


def json_rules(schema: Schema, *, any_whitespace: bool) -> Expression:
    return _Rules(schema, any_whitespace).root


class _Rules:
    def __init__(self, schema: Schema, any_whitespace: bool) -> None:
        self._space = _SPACE if any_whitespace else _NOTHING
        self._comma, self._colon = (
            Concatenation([self._space, Literal(mark), self._space]) if any_whitespace else Literal(f"{mark} ")
            for mark in ",:"
        )
        self._definitions = {f"#/$defs/{name}": RuleReference(_NOTHING) for name in schema.get("$defs", {})}
        self._any = RuleReference(_NOTHING)
        kinds = ("object", "array", "string", "number", "boolean", "null")
        self._any.rule = Alternation([self._value({"type": kind}) for kind in kinds])
        for name, definition in schema.get("$defs", {}).items():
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
        return self._any

    def _constant(self, value: Any) -> Expression:
        if not isinstance(value, dict | list):
            return Literal(json.dumps(value, ensure_ascii=False))
        if isinstance(value, list):
            brackets, items = "[]", [self._constant(item) for item in value]
        else:
            brackets, items = "{}", [self._member(self._constant(key), self._constant(value[key])) for key in value]
        return self._within(
            brackets,
            Concatenation([part for item in items for part in (self._comma, item)][1:]) if items else None,
            empty=not items,
        )

    def _member(self, key: Expression, value: Expression) -> Expression:
        return Concatenation([key, self._colon, value])

    def _within(self, brackets: str, inside: Expression | None, *, empty: bool) -> Expression:
        full = [] if inside is None else [Repeat(Concatenation([inside, self._space]), int(not empty), 1)]
        return Concatenation([Literal(brackets[0]), self._space, *full, Literal(brackets[1])])

    def _run(self, item: Expression, least: int, most: int | None) -> Expression | None:
        """At least one."""
        more = Concatenation([self._comma, item])
        return None if most == 0 else Concatenation([item, Repeat(more, max(least - 1, 0), most and most - 1)])

    def _object(self, schema: Schema) -> Expression:
        properties, required = schema.get("properties", {}), set(schema.get("required", []))
        _refuse(schema, ["patternProperties"], "")
        if len(properties) > len(required):
            _refuse(schema, ["minProperties", "maxProperties"], " beside optional properties")
        least, most = max(schema.get("minProperties", 0) - len(required), 0), schema.get("maxProperties")
        others = schema.get("additionalProperties", {})
        first = None  # the members from here on, of which there is at least one
        if others is not False:
            key = Concatenation(
                [_QUOTE, _other_than([json.dumps(name, ensure_ascii=False)[1:] for name in properties])]
            )
            first = self._run(self._member(key, self._value(others)), least, most and most - len(required))
        empty = not least
        for name in reversed(properties):
            rest = [] if first is None else [Repeat(Concatenation([self._comma, first]), int(not empty), 1)]
            here = Concatenation([self._member(self._constant(name), self._value(properties[name])), *rest])
            first = RuleReference(here if name in required or first is None else Alternation([here, first]))
            empty = empty and name not in required
        return self._within("{}", first, empty=empty)

    def _array(self, schema: Schema) -> Expression:
        fixed, least, most = schema.get("prefixItems", []), schema.get("minItems", 0), schema.get("maxItems")
        first = self._run(self._value(schema.get("items", {})), least - len(fixed), most and most - len(fixed))
        for at in reversed(range(len(fixed))):
            rest = [] if first is None else [Repeat(Concatenation([self._comma, first]), int(least > at + 1), 1)]
            first = Concatenation([self._value(fixed[at]), *rest])
        return self._within("[]", first, empty=not least)


def _other_than(names: list[str]) -> Expression:
    """The rest of a string that is none of `names`, which include their closing quote."""
    if not names:
        return _REST_OF_STRING
    letters = sorted({name[0] for name in names})
    stray = character_class([*_MUST_ESCAPE, *((ord(letter),) * 2 for letter in letters)], negated=True)
    options: list[Expression] = [Concatenation([stray, _REST_OF_STRING]), *([] if '"' in letters else [_QUOTE])]
    for letter in letters:
        if letter not in '"\\':
            options.append(
                Concatenation([Literal(letter), _other_than([name[1:] for name in names if name[0] == letter])])
            )
    return Alternation(options)


def _string(schema: Schema) -> Expression:
    if "format" in schema:
        _refuse(schema, ["minLength", "maxLength", "pattern"], " beside format")
        return JsonValue(schema)
    if "pattern" in schema:
        _refuse(schema, ["minLength", "maxLength"], " beside pattern")
        return Concatenation([_QUOTE, _escaped(parse_regex(schema["pattern"], search=True)), _QUOTE])
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    # Counting anything but a plain class costs xgrammar tens of milliseconds a mask, so what is counted has no escapes.
    counted = Repeat(_PLAIN, least, least if most is None else most)
    return Concatenation([_QUOTE, counted, _REST_OF_STRING if most is None else _QUOTE])


def _escaped(node: Expression) -> Expression:
    if isinstance(node, Concatenation | Alternation):
        return type(node)([_escaped(part) for part in node.parts])
    if isinstance(node, Repeat):
        return Repeat(_escaped(node.part), node.min_count, node.max_count)
    assert isinstance(node, CharacterClass)
    plain = [(max(a, c), min(b, d)) for a, b in node.ranges for c, d in _PLAIN.ranges if max(a, c) <= min(b, d)]
    if sum(high - low for low, high in plain) > 1000:  # see _string
        return CharacterClass(plain)
    codes = (code for low, high in node.ranges for code in range(low, min(high, 0x5C) + 1))
    escapes = [Literal(written) for code in codes if len(written := json.dumps(chr(code))[1:-1]) > 1]
    return Alternation([*([CharacterClass(plain)] if plain else []), *escapes])


def _number(schema: Schema) -> Expression:
    low: Any = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf))
    high: Any = schema.get("maximum", schema.get("exclusiveMaximum", math.inf))
    step = schema.get("multipleOf")
    if step is not None and (schema["type"] == "number" or step > 1024 or len(schema) > 2):  # xgrammar would ignore it
        if schema["type"] == "integer" and high - low < step * _MAX_MULTIPLES:
            return Alternation([Literal(str(value)) for value in range(low + -low % step, high + 1, step)])
        _refuse(schema, ["multipleOf"], " with a fraction, or in a wide or half-open range")
    if high - low < 1e-5:
        raise GrammarError("xgrammar cannot enforce a minimum and a maximum that are this close")
    return _NUMBER if schema == {"type": "number"} else JsonValue(schema)


def _refuse(schema: Schema, keywords: Iterable[str], where: str) -> None:
    for keyword in keywords:
        if keyword in schema:
            raise GrammarError(f"xgrammar cannot enforce {keyword}{where}; try --grammar-backend llguidance")
