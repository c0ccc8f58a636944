"""A regex as an Expression. The syntax is Python's with re.ASCII, plus \\p{...} and (?<name>...)."""

import re
from collections.abc import Iterator
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import regex

from pdserve.grammars.interface import GrammarError
from pdserve.grammars.ir import LAST_CHARACTER, Alternation, Concatenation, Expression, Ranges, Repeat, character_class

_CATEGORIES = {
    "DIGIT": [(48, 57)],
    "SPACE": [(9, 13), (32, 32)],
    "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)],
}
_NAMES = {
    "ASSERT": "lookaround",
    "ASSERT_NOT": "lookaround",
    "AT": "an inner anchor or \\b",
    "GROUPREF": "a backreference",
}
_STAND_IN = 0xD800  # Python's parser lacks \p{...}, so it is shown a surrogate in the place of each


def parse_regex(pattern: str, *, search: bool = False) -> Expression:
    """With `search`, any text may stand at an end that has no anchor."""
    properties: list[Ranges] = []
    anything = Repeat(character_class([], negated=True), 0, None)
    padding: dict[str, list[Expression]] = {"start": [anything] * search, "end": [anything] * search}

    def respell(found: re.Match[str]) -> str:
        if found["property"]:
            everything = "".join(map(chr, range(LAST_CHARACTER + 1)))
            properties.append([(run.start(), run.end() - 1) for run in regex.finditer(found[0] + "+", everything)])
            return chr(_STAND_IN + len(properties) - 1)
        return {"(?<": "(?P<", r"\z": r"\Z"}.get(found[0], found[0])

    def members(items: list[tuple[Any, Any]], flags: int) -> Iterator[tuple[int, int]]:
        for kind, value in items:
            if kind.name == "CATEGORY":
                ranges = _CATEGORIES[value.name.rpartition("_")[2]]
                yield from character_class(ranges, negated="_NOT_" in value.name).ranges
            elif kind.name == "LITERAL" and 0 <= value - _STAND_IN < len(properties):
                yield from properties[value - _STAND_IN]
            elif kind.name != "NEGATE":
                low, high = value if kind.name == "RANGE" else (value, value)
                yield low, high
                if flags & re.IGNORECASE:
                    letters = (chr(code) for code in range(low, min(high, 127) + 1))
                    yield from ((ord(letter.swapcase()),) * 2 for letter in letters)

    def sequence(items: Any, flags: int, first: bool, last: bool) -> Expression:
        items = list(items)
        while first and items and items[0][0].name == "AT" and items[0][1].name.startswith("AT_BEGINNING"):
            del items[0], padding["start"][:]
        while last and items and items[-1][0].name == "AT" and items[-1][1].name.startswith("AT_END"):
            del items[-1], padding["end"][:]
        ends = len(items) - 1
        return Concatenation(
            [one(item, flags, first and at == 0, last and at == ends) for at, item in enumerate(items)]
        )

    def one(item: tuple[Any, Any], flags: int, first: bool, last: bool) -> Expression:
        kind, value = item
        match kind.name:
            case "LITERAL" | "NOT_LITERAL":
                return character_class(members([(_parser.LITERAL, value)], flags), negated=kind.name == "NOT_LITERAL")
            case "IN":
                return character_class(members(value, flags), negated=value[0][0].name == "NEGATE")
            case "ANY":
                return character_class([] if flags & re.DOTALL else [(10, 10)], negated=True)
            case "BRANCH":
                return Alternation([sequence(branch, flags, first, last) for branch in value[1]])
            case "SUBPATTERN":
                return sequence(value[3], (flags | value[1]) & ~value[2], first, last)
            case "MAX_REPEAT" | "MIN_REPEAT":
                most = None if value[1] == _parser.MAXREPEAT else value[1]
                return Repeat(sequence(value[2], flags, first and most == 1, last and most == 1), value[0], most)
        raise GrammarError(f"the regex uses {_NAMES.get(kind.name, kind.name.lower())}, which is not supported")

    try:
        parsed = _parser.parse(re.sub(r"(?P<property>\\[pP](\{[^}]*\}|\w))|\\.|\(\?<(?=\w+>)", respell, pattern))
    except (re.error, regex.error, OverflowError) as error:
        raise GrammarError(f"the regex is invalid: {error}") from None
    body = sequence(parsed, parsed.state.flags, True, True)
    return Concatenation([*padding["start"], body, *padding["end"]])
