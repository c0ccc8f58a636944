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
class Characters(Expression):
    """One of them."""

    ranges: Ranges


@dataclass(eq=False)
class FreeText(Expression):
    excludes: list[str]


@dataclass(eq=False)
class Special(Expression):
    token: int


@dataclass(eq=False)
class Json(Expression):
    schema: dict[str, Any]  # as `schemas.simplify` leaves it


@dataclass(eq=False)
class Lark(Expression):
    text: str


@dataclass(eq=False)
class Cut(Expression):
    """Matches nothing, at a place where what came before is certainly over."""


@dataclass(eq=False)
class Sequence(Expression):
    parts: list[Expression]


@dataclass(eq=False)
class Choice(Expression):
    parts: list[Expression]


@dataclass(eq=False)
class Repeat(Expression):
    part: Expression
    least: int
    most: int | None

    def __post_init__(self) -> None:
        if not 0 <= self.least <= (self.least if self.most is None else self.most) <= MAX_REPEAT:
            raise GrammarError(f"the counts of a repeat must be in order, and from 0 to {MAX_REPEAT:,}")


@dataclass(eq=False)
class Reference(Expression):
    """A rule that is not written out in place, as it cannot be from inside itself."""

    rule: Expression


def parts_of(node: Expression) -> list[Expression]:
    return node.parts if isinstance(node, Sequence | Choice) else [node.part] if isinstance(node, Repeat) else []


def characters(ranges: Iterable[tuple[int, int]], *, negated: bool = False) -> Characters:
    """Sorted, merged, and without the surrogates, which UTF-8 cannot hold."""
    found = complement([*(ranges if negated else complement(ranges)), (0xD800, 0xDFFF)])
    if not found:
        raise GrammarError("a character class matches nothing")
    return Characters(found)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (LAST_CHARACTER + 1, 0)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps


# Lark and EBNF write these three alike.


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def members(ranges: Ranges) -> str:
    def one(code: int) -> str:
        return f"\\u{code:04x}" if code <= 0xFFFF else chr(code)

    return "".join(one(low) if low == high else f"{one(low)}-{one(high)}" for low, high in ranges)


def repeated(part: str, node: Repeat) -> str:
    usual = {(0, None): "*", (1, None): "+", (0, 1): "?", (1, 1): ""}
    counts = usual.get((node.least, node.most), f"{{{node.least},{'' if node.most is None else node.most}}}")
    return part + counts if part and node.most != 0 else ""
