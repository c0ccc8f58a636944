"""Expressions for the strings of a schema, as bare text or as Python's literals."""

from collections.abc import Callable, Sequence
from functools import cache

from pdserve.grammars import ir
from pdserve.grammars.frontend.regexes import parse_regex
from pdserve.grammars.frontend.schema_keywords import Schema
from pdserve.grammars.frontend.schema_scalars import string_conditions

_SHORT_ESCAPES = dict(zip("\\'\"\b\f\n\r\t", "\\'\"bfnrt", strict=True))
_NUMERIC_ESCAPE = parse_regex(r"(?i)\\((?-i:x)[\da-f]{2}|(?-i:u)([\da-cef][\da-f]|d[0-7])[\da-f]{2})")  # no surrogate


def string_text(
    schema: Schema,
    further: Sequence[ir.Expression],
    spell: Callable[[ir.Expression], ir.Expression] = lambda same: same,
) -> ir.Expression:
    """The texts that meet a string's schema and the `further` conditions. `spell` adds escapes to a condition."""
    if "const" in schema:
        own: list[ir.Expression] = [ir.Concatenation([_character(letter) for letter in schema["const"]])]
    elif "maxLength" in schema and not schema.keys() & {"pattern", "format"}:  # here an escape counts as it is written
        unbounded = [*further, ir.any_characters(schema.get("minLength", 0))]
        return ir.BoundedText([*map(spell, unbounded), ir.any_characters(0, schema["maxLength"])])
    else:
        own = string_conditions(schema)
    conditions = [spell(condition) for condition in [*further, *own] or [ir.any_characters()]]
    return conditions[0] if len(conditions) == 1 else ir.Intersection(conditions)


def python_string(schema: Schema, further: Sequence[ir.Expression], quote: str, *, escapes: bool) -> ir.Expression:
    """A string between two `quote`. Without `escapes`, it may hold its quote only where that cannot be its end."""
    if not escapes:
        text = string_text(schema, [_without_closing_quote(quote), *further])
    elif further or schema.keys() - {"type"}:
        text = string_text(schema, further, lambda condition: _escaped(condition, quote))
    else:
        text = ir.Repeat(ir.Alternation([_escaped(ir.ANY_CHARACTER, quote), _NUMERIC_ESCAPE]), 0, None)
    return ir.Concatenation([ir.Literal(quote), text, ir.Literal(quote)])


def text_other_than(names: list[str]) -> ir.Expression:
    """Any text but these. It follows them as a trie."""
    initials = sorted({name[0] for name in names if name})
    other_initial = ir.character_class([(code, code) for code in map(ord, initials)], negated=True)
    options: list[ir.Expression] = [ir.Concatenation([other_initial, ir.any_characters()])]
    if "" not in names:
        options.append(ir.Concatenation([]))
    for letter in initials:
        tails = [name[1:] for name in names if name[:1] == letter]
        options.append(ir.Concatenation([_character(letter), text_other_than(tails)]))
    return ir.Alternation(options)


def _character(letter: str) -> ir.Expression:
    return ir.CharacterClass([(ord(letter), ord(letter))])


@cache
def _without_closing_quote(quote: str) -> ir.Expression:
    return parse_regex(rf"(?s)(?!.*{quote}\s*[,)]).*")


def _escaped(root: ir.Expression, quote: str) -> ir.Expression:
    """A regex's texts as they are written between these quotes."""

    @cache
    def spell(node: ir.Expression) -> ir.Expression:
        if isinstance(node, ir.Concatenation | ir.Alternation):
            return type(node)([spell(part) for part in node.parts])
        if isinstance(node, ir.Repeat):
            return ir.Repeat(spell(node.part), node.min_count, node.max_count)
        assert isinstance(node, ir.CharacterClass)
        plain = ir.complement([*ir.complement(node.ranges), *((code, code) for code in map(ord, quote + "\\"))])
        options: list[ir.Expression] = [ir.CharacterClass(plain)] if plain else []
        if letters := [ord(letter) for meant, letter in _SHORT_ESCAPES.items() if ord(meant) in node]:
            options.append(ir.Concatenation([_character("\\"), ir.character_class((code, code) for code in letters)]))
        return ir.Alternation(options)

    return spell(root)
