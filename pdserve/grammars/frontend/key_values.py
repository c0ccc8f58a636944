"""Makes an expression of a simplified schema, for a call whose arguments are written one by one and not as JSON.

That covers XML (`<parameter=city>Paris</parameter>`), Python's keywords (`city='Paris'`) and Gemma's `city:<|"|>…`.
xgrammar has such styles too, but llguidance has none, and they let a string with a `pattern` hold its own closing tag.
"""

import json
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Literal

import msgspec

from pdserve.grammars import ir
from pdserve.grammars.errors import GrammarError
from pdserve.grammars.frontend.regexes import parse_regex
from pdserve.grammars.frontend.schema_keywords import Schema, type_of
from pdserve.grammars.frontend.string_literals import python_string, string_text, text_other_than


class KeyValuesSpec(msgspec.Struct):
    """How the members of an object are written: `before_key KEY after_key VALUE after_value`, with separators.

    Under `syntax`, a "bare" string has no quotes, a "python" one has escapes, and a "quoted" one has `quote` around it.
    """

    syntax: Literal["bare", "python", "quoted"]
    before_key: str
    after_key: str
    after_value: str = ""
    separator: str = ""
    after_string_key: str = ""  # replaces `after_key` before a string
    quote: str = ""  # between which nothing is escaped
    value_ends: list[str] = []  # texts that would end a bare string
    python_literals: bool = False  # a bare value may be True, False or None
    python_containers: bool = False  # a bare list or object may be Python's
    sorts_keys: bool = False


_EMPTY = ir.Literal("")
_ANY_TYPE: list[Schema] = [{"type": kind} for kind in ("string", "number", "boolean", "null", "array", "object")]
_NUMBER = parse_regex(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_PYTHON_COMMA = parse_regex(", ?")
_PYTHON_COLON = parse_regex(": ?")
_INITIALS = {"object": "{", "array": "[", "number": "-0123456789", "integer": "-0123456789"}
_NOT_IN_BARE_KEYS = "<>(){}[],'\":"  # of a key that nothing stands before
_WHITESPACE = [(code, code) for code in range(0x3001) if chr(code).isspace()]


def key_value_rules(schema: Schema, spec: KeyValuesSpec, literal: Callable[[str], ir.Expression]) -> ir.Expression:
    """The arguments that are valid for a schema. `literal` makes an expression of a text with special tokens."""
    return _KeyValueRules(schema.get("$defs", {}), spec, literal).arguments(schema)


class _KeyValueRules:
    """The expressions for one schema and its definitions."""

    def __init__(
        self, definitions: dict[str, Schema], spec: KeyValuesSpec, literal: Callable[[str], ir.Expression]
    ) -> None:
        self._definitions = definitions
        self._spec = spec
        self._literal = cache(literal)
        self._is_quoted = spec.syntax == "quoted"
        self._comma = ir.Literal(",") if self._is_quoted else _PYTHON_COMMA
        self._containers: dict[int, tuple[Schema, ir.Subrule]] = {}  # by the id of the schema, which this keeps alive

    def arguments(self, schema: Schema) -> ir.Expression:
        spec = self._spec
        reserved = "<" + spec.after_key.strip()[:1] + ("" if spec.before_key.strip() else _NOT_IN_BARE_KEYS)
        keys = _Keys(reserved)

        def listed_key(name: str) -> ir.Expression | None:
            return ir.Literal(name) if keys.can_spell(name) else None

        def pair(key: ir.Expression, value: Schema) -> ir.Expression:
            closing = self._literal(spec.after_value)
            if spec.syntax == "bare" and value in ({}, {"type": "string"}) and spec.after_value.strip():
                # A model that leaves out the line break before a closing tag would otherwise be stuck inside that tag.
                closing = _any_of([closing, self._literal(spec.after_value.lstrip())])
            return _row(self._literal(spec.before_key), key, self._argument(value), closing)

        separator = self._literal(spec.separator)
        objects = [option for option in self._options(schema) if option["type"] == "object"]
        if not objects:
            raise GrammarError("the arguments of a call must be an object")
        return _any_of([self._members(option, listed_key, keys.matching, pair, separator) for option in objects])

    def _options(self, schema: Schema) -> Iterator[Schema]:
        """A schema's alternatives, each with one `type`. A member of an enum has a `const`."""
        if "$ref" in schema:
            yield from self._options(self._definitions[_name_of(schema["$ref"])])
        elif "anyOf" in schema:
            for option in schema["anyOf"]:
                yield from self._options(option)
        elif "enum" in schema:
            yield from map(_only, schema["enum"])
        else:
            yield from [schema] if "type" in schema else _ANY_TYPE

    # Arguments

    def _argument(self, schema: Schema) -> ir.Expression:
        """All from the end of a key to the end of its value."""
        spec = self._spec
        after_key = self._literal(spec.after_key)
        options = list(self._options(schema))
        if spec.syntax != "bare":
            return _row(after_key, _any_of([self._value(option, is_argument=True) for option in options]))

        strings = [option for option in options if option["type"] == "string"]
        others = [option for option in options if option["type"] != "string"]
        if spec.after_string_key:
            marked = [_row(self._literal(spec.after_string_key), text) for text in self._bare_strings(strings, "")]
            return _any_of(marked + [_row(after_key, value) for value in self._bare_values(others)])
        if options == _ANY_TYPE:  # however the text is read, that is valid
            return _row(after_key, ir.FreeText(spec.value_ends))
        # A string that looks like one of the other values would be read as that, without having met its schema.
        checked = (option for option in others if len(option) > 1 or option["type"] in ("object", "array"))
        taken_initials = "".join(_INITIALS.get(option["type"], "") for option in checked)
        return _row(after_key, _any_of(self._bare_strings(strings, taken_initials) + self._bare_values(others)))

    def _bare_strings(self, options: list[Schema], taken_initials: str) -> list[ir.Expression]:
        return [self._unescaped(option, self._spec.value_ends, taken_initials) for option in options]

    def _bare_values(self, options: list[Schema]) -> list[ir.Expression]:
        """Values other than strings. Lists and objects are left to the backend, as JSON."""
        if self._spec.python_containers:
            return [self._value(option) for option in options]
        containers = [_as_simplified(option) for option in options if option["type"] in ("object", "array")]
        values = [self._value(option) for option in options if option["type"] not in ("object", "array")]
        if containers:
            schema = containers[0] if len(containers) == 1 else {"anyOf": containers}
            values.append(ir.JsonValue(schema | {"$defs": self._definitions_used_by(schema)}))
        return values

    def _definitions_used_by(self, schema: Schema) -> dict[str, Schema]:
        used: dict[str, Schema] = {}
        to_visit: list[Any] = [schema]
        while to_visit:
            part = to_visit.pop()
            if not isinstance(part, dict):
                continue
            if "$ref" in part and (name := _name_of(part["$ref"])) not in used:
                used[name] = self._definitions[name]
                to_visit.append(used[name])
            to_visit += [part.get("items"), part.get("additionalProperties")]
            to_visit += [*part.get("anyOf", []), *part.get("prefixItems", [])]
            to_visit += [*part.get("properties", {}).values(), *part.get("patternProperties", {}).values()]
        return used

    # Values in the format's own syntax

    def _any_value(self, schema: Schema) -> ir.Expression:
        return _any_of([self._value(option) for option in self._options(schema)])

    def _value(self, option: Schema, *, is_argument: bool = False) -> ir.Expression:
        match option["type"]:
            case "string":
                return self._string(option, is_argument)
            case "object" | "array":
                return self._container(option)
            case "number" | "integer" if "const" in option:
                return ir.Literal(json.dumps(option["const"]))
            case "number" | "integer":
                return _NUMBER if option == {"type": "number"} else ir.JsonValue(option)
        constants = [option["const"]] if "const" in option else [None] if option["type"] == "null" else [True, False]
        spellings = [json.dumps(constant) for constant in constants]
        if self._spec.python_literals or self._spec.syntax != "bare":
            spellings += map(repr, constants)
        return _any_of([ir.Literal(spelling) for spelling in spellings])

    def _string(self, option: Schema, is_argument: bool) -> ir.Expression:
        quote = self._spec.quote
        if self._is_quoted:
            return _row(self._literal(quote), self._unescaped(option, [quote], ""), self._literal(quote))
        unescaped_quote = quote if is_argument else ""
        return _any_of([python_string(option, [], mark, escapes=mark != unescaped_quote) for mark in "\"'"])

    def _unescaped(self, option: Schema, ends: list[str], taken_initials: str) -> ir.Expression:
        """The text of a string, which cannot hold what ends it."""
        if "const" in option:
            if any(end in option["const"] for end in ends):
                raise GrammarError(f"a string in this format of calls cannot contain {ends[0]}")
            return ir.Literal(option["const"])
        conditions: list[ir.Expression] = [ir.FreeText(ends)]
        if taken_initials:
            initial = ir.character_class([(code, code) for code in map(ord, taken_initials)], negated=True)
            conditions.append(ir.optional(_row(initial, ir.any_characters())))
        return string_text(option, conditions)

    def _container(self, option: Schema) -> ir.Expression:
        """An object or a list, as a rule, since it may contain itself."""
        if id(option) not in self._containers:
            rule = ir.Subrule(_EMPTY)
            self._containers[id(option)] = option, rule
            rule.rule = self._object(option) if option["type"] == "object" else self._array(option)
        return self._containers[id(option)][1]

    def _array(self, schema: Schema) -> ir.Expression:
        """The prefix items in their order, and then any others. It is built from its end."""
        prefix = [self._any_value(item) for item in schema.get("prefixItems", [])]
        min_count = schema.get("minItems", 0)
        max_count = schema.get("maxItems")
        if max_count == 0:
            return ir.Literal("[]")
        item = self._any_value(schema.get("items", {}))
        leading = prefix or [item]
        max_further = None if max_count is None else max_count - len(leading)
        rest: ir.Expression = ir.Repeat(_row(self._comma, item), max(min_count - len(leading), 0), max_further)
        for index in reversed(range(len(leading))):
            rest = ir.optional(_row(self._comma if index else _EMPTY, leading[index], rest), required=index < min_count)
        return _row(ir.Literal("["), rest, ir.Literal("]"))

    def _object(self, schema: Schema) -> ir.Expression:
        keys = _Keys(_NOT_IN_BARE_KEYS)

        def listed_key(name: str) -> ir.Expression:
            if self._is_quoted and keys.can_spell(name):
                return ir.Literal(name)
            return self._string(_only(name), is_argument=False)

        def other_key(conditions: list[ir.Expression]) -> ir.Expression:
            if self._is_quoted:
                return keys.matching(conditions)
            return _any_of([python_string({}, conditions, mark, escapes=True) for mark in "\"'"])

        def pair(key: ir.Expression, value: Schema) -> ir.Expression:
            return _row(key, ir.Literal(":") if self._is_quoted else _PYTHON_COLON, self._any_value(value))

        return _row(ir.Literal("{"), self._members(schema, listed_key, other_key, pair, self._comma), ir.Literal("}"))

    def _members(
        self,
        schema: Schema,
        listed_key: Callable[[str], ir.Expression | None],
        other_key: Callable[[list[ir.Expression]], ir.Expression],
        pair: Callable[[ir.Expression, Schema], ir.Expression],
        separator: ir.Expression,
    ) -> ir.Expression:
        """An object's listed properties in their order, and then any others.

        It is built from its end. `first` is the members from some place on if none came before, and `later` if one did.
        """
        properties = schema.get("properties", {})
        required = set(schema.get("required", []))
        names = sorted(properties, key=str.lower) if self._spec.sorts_keys else list(properties)
        min_others, max_others = _counts_of_others(schema)
        key_conditions, additional = _other_properties(schema)

        first: ir.Expression = _EMPTY
        later: ir.Expression = _EMPTY
        if additional is not None and max_others != 0:
            key_conditions += [text_other_than(names)] if names else []
            member = pair(other_key(key_conditions), additional)
            further = ir.Subrule(_row(separator, member))
            later = ir.Repeat(further, min_others, max_others)
            after_one = ir.Repeat(further, max(min_others - 1, 0), max_others and max_others - 1)
            first = ir.Subrule(ir.optional(_row(member, after_one), required=min_others > 0))
        for name in reversed(names):
            key = listed_key(name)
            if key is None and name in required:
                raise GrammarError(f"this format of calls cannot spell the name {name[:80]!r}")
            if key is not None:
                member = pair(key, properties[name])
                as_first, as_later = _row(member, later), _row(separator, member, later)
                first = ir.Subrule(as_first if name in required else _any_of([as_first, first]))
                later = ir.Subrule(as_later if name in required else _any_of([as_later, later]))
        return first


class _Keys:
    """The keys that can stand without quotes: words with one space between them, and no `reserved` character."""

    def __init__(self, reserved: str) -> None:
        self._letter = ir.character_class([*_WHITESPACE, *((code, code) for code in map(ord, reserved))], negated=True)

    def can_spell(self, name: str) -> bool:
        return all(word and all(ord(letter) in self._letter for letter in word) for word in name.split(" "))

    def matching(self, conditions: list[ir.Expression]) -> ir.Expression:
        """Those that meet the conditions."""
        any_key = _row(self._letter, ir.Repeat(_row(parse_regex(" ?"), self._letter), 0, None))
        return string_text({}, [any_key, *conditions])


def _other_properties(schema: Schema) -> tuple[list[ir.Expression], Schema | None]:
    """What the keys of unlisted properties must match, and the schema of their values. None if there may be none."""
    additional = schema.get("additionalProperties", {})
    patterns = dict(schema.get("patternProperties", {}))
    if not patterns:
        return [], None if additional is False else additional
    if len(patterns) > 1 or additional is not False:
        raise GrammarError("this format of calls supports patternProperties only with one pattern, and no other names")
    pattern, value = patterns.popitem()
    return [parse_regex(pattern, search=True)], None if value is False else value


def _counts_of_others(schema: Schema) -> tuple[int, int | None]:
    """The fewest and the most unlisted properties that an object may have."""
    num_required = len(schema.get("required", []))
    has_optional = len(schema.get("properties", {})) > num_required
    if has_optional and schema.keys() & {"minProperties", "maxProperties"}:
        raise GrammarError("this format of calls supports no count of properties beside optional ones")
    max_count = schema.get("maxProperties")
    return max(schema.get("minProperties", 0) - num_required, 0), max_count and max_count - num_required


def _only(value: Any) -> Schema:
    """An option that allows only this value. For a list or an object, it spells that out too."""
    option = {"type": type_of(value), "const": value}
    if isinstance(value, dict):
        properties = {name: {"enum": [item]} for name, item in value.items()}
        option |= {"properties": properties, "required": list(value), "additionalProperties": False}
    elif isinstance(value, list):
        option |= {"prefixItems": [{"enum": [item]} for item in value], "minItems": len(value), "maxItems": len(value)}
    return option


def _as_simplified(option: Schema) -> Schema:
    return {"enum": [option["const"]]} if "const" in option else option


def _name_of(reference: str) -> str:
    return reference.rpartition("/")[2]


def _row(*parts: ir.Expression) -> ir.Expression:
    return ir.Concatenation(list(parts))


def _any_of(options: list[ir.Expression]) -> ir.Expression:
    return options[0] if len(options) == 1 else ir.Alternation(options)
