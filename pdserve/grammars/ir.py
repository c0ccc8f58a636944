"""What a Format means, in a few kinds of node for both backends. Nodes are shared, and compare by identity."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pdserve.grammars.interface import GrammarError

Ranges = list[tuple[int, int]]  # of code points, both ends included

MAX_REPEAT = 100_000
LAST_CHARACTER = 0x10FFFF


class Expression:
    pass


@dataclass(eq=False)
class Literal(Expression):
    text: str


@dataclass(eq=False)
class CharacterClass(Expression):
    """One of them."""

    ranges: Ranges


@dataclass(eq=False)
class FreeText(Expression):
    excludes: list[str]


@dataclass(eq=False)
class SpecialToken(Expression):
    token: int


@dataclass(eq=False)
class JsonValue(Expression):
    schema: dict[str, Any]  # as `schemas.simplify` leaves it


@dataclass(eq=False)
class LarkGrammar(Expression):
    text: str


@dataclass(eq=False)
class Cut(Expression):
    """Matches nothing, at a place where what came before is certainly over."""


@dataclass(eq=False)
class Concatenation(Expression):
    parts: list[Expression]


@dataclass(eq=False)
class Alternation(Expression):
    parts: list[Expression]


@dataclass(eq=False)
class Repeat(Expression):
    part: Expression
    min_count: int
    max_count: int | None

    def __post_init__(self) -> None:
        if not 0 <= self.min_count <= (self.min_count if self.max_count is None else self.max_count) <= MAX_REPEAT:
            raise GrammarError(f"the counts of a repeat must be in order, and from 0 to {MAX_REPEAT:,}")


@dataclass(eq=False)
class RuleReference(Expression):
    """A rule that is not written out in place, as it cannot be from inside itself."""

    rule: Expression


def parts_of(node: Expression) -> list[Expression]:
    return (
        node.parts if isinstance(node, Concatenation | Alternation) else [node.part] if isinstance(node, Repeat) else []
    )


def character_class(ranges: Iterable[tuple[int, int]], *, negated: bool = False) -> CharacterClass:
    """Sorted, merged, and without the surrogates, which UTF-8 cannot hold."""
    found = complement([*(ranges if negated else complement(ranges)), (0xD800, 0xDFFF)])
    if not found:
        raise GrammarError("a character class matches nothing")
    return CharacterClass(found)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (LAST_CHARACTER + 1, 0)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps


# Lark and EBNF write these three alike.


def format_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def format_ranges(ranges: Ranges) -> str:
    def one(code: int) -> str:
        return f"\\u{code:04x}" if code <= 0xFFFF else chr(code)

    return "".join(one(low) if low == high else f"{one(low)}-{one(high)}" for low, high in ranges)


def format_repeat(part: str, node: Repeat) -> str:
    usual = {(0, None): "*", (1, None): "+", (0, 1): "?", (1, 1): ""}
    counts = usual.get(
        (node.min_count, node.max_count), f"{{{node.min_count},{'' if node.max_count is None else node.max_count}}}"
    )
    return part + counts if part and node.max_count != 0 else ""
