"""The intermediate form of a grammar: the few kinds of expression that every constraint is parsed into.

Each backend translates these. Expressions may be shared, and compare by identity.
"""

import json
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pdserve.grammars.errors import GrammarError

Ranges = list[tuple[int, int]]  # of code points, both ends included

MAX_REPEAT = 100_000
LAST_CHARACTER = 0x10FFFF
SURROGATES = (0xD800, 0xDFFF)


class Expression:
    """A part of a grammar, which matches a set of texts."""


@dataclass(eq=False)
class Literal(Expression):
    """Exactly this text."""

    text: str


@dataclass(eq=False)
class CharacterClass(Expression):
    """One character out of these ranges. `character_class` makes one in normal form."""

    ranges: Ranges

    def __contains__(self, code: int) -> bool:
        index = bisect_right(self.ranges, (code, LAST_CHARACTER))
        return index > 0 and code <= self.ranges[index - 1][1]


@dataclass(eq=False)
class FreeText(Expression):
    """Any text in which none of `excludes` occurs."""

    excludes: list[str]


@dataclass(eq=False)
class SpecialToken(Expression):
    """One token, by its id. No text matches a special token."""

    token: int


@dataclass(eq=False)
class JsonValue(Expression):
    """A JSON value that is valid for a schema."""

    schema: dict[str, Any]  # as `json_schema.simplify` leaves it


@dataclass(eq=False)
class LarkGrammar(Expression):
    """A client's grammar in Lark, which each backend parses for itself."""

    text: str


@dataclass(eq=False)
class LexemeBoundary(Expression):
    """The empty text, at a place where what came before is certainly over. A lexeme may end there."""


@dataclass(eq=False)
class Concatenation(Expression):
    """Each of the parts in turn."""

    parts: list[Expression]


@dataclass(eq=False)
class Alternation(Expression):
    """Any one of the parts."""

    parts: list[Expression]


@dataclass(eq=False)
class Intersection(Expression):
    """The texts that match all of the parts. Each is FreeText, or has only the expressions of a regex."""

    parts: list[Expression]


@dataclass(eq=False)
class BoundedText(Intersection):
    """An intersection whose last part only limits the length of the others, which can end wherever that is reached."""


@dataclass(eq=False)
class Repeat(Expression):
    """The part, from `min_count` to `max_count` times. None is no limit."""

    part: Expression
    min_count: int
    max_count: int | None

    def __post_init__(self) -> None:
        highest = self.min_count if self.max_count is None else self.max_count
        if not 0 <= self.min_count <= highest <= MAX_REPEAT:
            raise GrammarError(f"the counts of a repeat must be in order, and from 0 to {MAX_REPEAT:,}")


@dataclass(eq=False)
class RuleReference(Expression):
    """A rule that is not written out in place, as a recursive one cannot be."""

    rule: Expression


@dataclass(eq=False)
class Subrule(RuleReference):
    """A rule with a `LexemeBoundary` at both ends, so that llguidance need not read it character by character."""


ANY_CHARACTER = CharacterClass([(0, SURROGATES[0] - 1), (SURROGATES[1] + 1, LAST_CHARACTER)])


def optional(part: Expression, *, required: bool = False) -> Repeat:
    """The part or nothing, or just the part if it is `required` after all."""
    return Repeat(part, 1 if required else 0, 1)


def any_characters(min_count: int = 0, max_count: int | None = None) -> Repeat:
    """Any text of such a length."""
    return Repeat(ANY_CHARACTER, min_count, max_count)


def parts_of(node: Expression) -> list[Expression]:
    """The expressions directly inside one. A reference is not followed."""
    if isinstance(node, Concatenation | Alternation | Intersection):
        return node.parts
    return [node.part] if isinstance(node, Repeat) else []


def character_class(ranges: Iterable[tuple[int, int]], *, negated: bool = False) -> CharacterClass:
    """A class whose ranges are sorted, merged, and without the surrogates, which UTF-8 cannot hold."""
    excluded = ranges if negated else complement(ranges)
    included = complement([*excluded, SURROGATES])
    if not included:
        raise GrammarError("a character class matches nothing")
    return CharacterClass(included)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """All the other code points, in order. `ranges` may overlap."""
    gaps = []
    start = 0
    for low, high in [*sorted(ranges), (LAST_CHARACTER + 1, 0)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps


# Lark and EBNF write these three alike.


def format_literal(text: str) -> str:
    """A text in quotes."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def format_ranges(ranges: Ranges) -> str:
    """What stands between the brackets of a character class."""

    def escaped(code: int) -> str:
        return f"\\u{code:04x}" if code <= 0xFFFF else chr(code)

    return "".join(escaped(low) if low == high else f"{escaped(low)}-{escaped(high)}" for low, high in ranges)


_QUANTIFIERS = {(0, None): "*", (1, None): "+", (0, 1): "?", (1, 1): ""}


def format_repeat(part: str, node: Repeat) -> str:
    """The source of a repeat's part with its quantifier, or an empty string if it can match only the empty text."""
    if not part or node.max_count == 0:
        return ""
    upper = "" if node.max_count is None else node.max_count
    return part + _QUANTIFIERS.get((node.min_count, node.max_count), f"{{{node.min_count},{upper}}}")
