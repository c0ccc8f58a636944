"""The characters inside a JSON string, for the backends that do not leave JSON to their library."""

import json

from pdserve.grammars.frontend.regexes import parse_regex
from pdserve.grammars.ir import Alternation, CharacterClass, Concatenation, Expression, Literal, Repeat, character_class

MUST_ESCAPE = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C), (0x7F, 0x7F)]
UNESCAPED = character_class(MUST_ESCAPE, negated=True)
ESCAPE = parse_regex(r'\\(["\\bfnrt]|u00[01][0-9a-fA-F])')
_WIDE_CLASS = 1000  # characters


def json_escaped(node: Expression) -> Expression:
    """A regex's texts as they are written inside a JSON string."""
    if isinstance(node, Concatenation | Alternation):
        return type(node)([json_escaped(part) for part in node.parts])
    if isinstance(node, Repeat):
        return Repeat(json_escaped(node.part), node.min_count, node.max_count)
    assert isinstance(node, CharacterClass)
    overlaps = (
        (max(low, plain_low), min(high, plain_high))
        for low, high in node.ranges
        for plain_low, plain_high in UNESCAPED.ranges
    )
    unescaped = [(low, high) for low, high in overlaps if low <= high]
    if sum(high - low for low, high in unescaped) > _WIDE_CLASS:  # it stays a plain class, which is cheap to count
        return CharacterClass(unescaped)
    options: list[Expression] = [CharacterClass(unescaped)] if unescaped else []
    for low, high in node.ranges:
        for code in range(low, min(high, ord("\\")) + 1):
            written = json.dumps(chr(code))[1:-1]
            if len(written) > 1:
                options.append(Literal(written))
    return Alternation(options)
