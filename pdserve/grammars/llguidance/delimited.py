"""Finds the quoted strings of a recursive grammar that llguidance may take as one lexeme without losing a text.

Masks inside one cost microseconds, against milliseconds with a lexeme for each character. It is safe where every parse
that is alive must enter the string together and leave it together: nothing else matches its opening quote, and no whole
string is the start of another.
"""

from itertools import pairwise

from pdserve.grammars import ir

WIDE_RANGE = 64  # characters. Only a body with a range of more than these is worth it.


def delimited_strings(root: ir.Expression) -> dict[ir.Expression, int]:
    """For each Concatenation that holds one, the index of its opening quote. The body and the closing quote follow."""
    found: dict[ir.Expression, int] = {}
    opening_quotes: list[ir.Ranges] = []
    outside: ir.Ranges = []  # every character that the grammar has outside those strings
    to_visit = [root]
    seen = {root}
    while to_visit:
        node = to_visit.pop()
        parts = [node.rule] if isinstance(node, ir.RuleReference) else ir.parts_of(node)
        if isinstance(node, ir.Concatenation):
            for index in range(len(parts) - 2):
                if quote := _opening_quote(*parts[index : index + 3]):
                    found[node] = index
                    opening_quotes.append(quote)
                    parts = parts[:index] + parts[index + 3 :]
                    break
        elif isinstance(node, ir.CharacterClass):
            outside += node.ranges
        elif isinstance(node, ir.Literal):
            outside += [(ord(letter), ord(letter)) for letter in set(node.text)]
        to_visit += [part for part in dict.fromkeys(parts) if part not in seen]
        seen.update(parts)
    return found if _are_disjoint([*opening_quotes, outside]) else {}


def _opening_quote(opening: ir.Expression, body: ir.Expression, closing: ir.Expression) -> ir.Ranges | None:
    """The characters that these three begin with, if they are a quoted string whose end is never in doubt."""
    if not isinstance(body, ir.Repeat) or not _first_characters(ir.Alternation([body.part, closing])):
        return None
    is_wide = any(high - low > WIDE_RANGE for low, high in _first_characters(body.part) or [])
    return _first_characters(opening) if is_wide else None


def _first_characters(node: ir.Expression) -> ir.Ranges | None:
    """The characters that it starts with, if it is certain that none of its texts is the start of another."""
    if isinstance(node, ir.CharacterClass):
        return node.ranges
    if isinstance(node, ir.Literal):
        return [(ord(node.text[0]), ord(node.text[0]))] if node.text else None
    if isinstance(node, ir.Repeat) and not 0 < node.min_count == node.max_count:
        return None
    firsts = [_first_characters(part) or [] for part in ir.parts_of(node)]
    if not firsts or not all(firsts):
        return None
    if isinstance(node, ir.Alternation):
        return [span for first in firsts for span in first] if _are_disjoint(firsts) else None
    return firsts[0]


def _are_disjoint(sets: list[ir.Ranges]) -> bool:
    spans = sorted(span for ranges in sets if ranges for span in ir.character_class(ranges).ranges)
    return all(high < next_low for (_, high), (next_low, _) in pairwise(spans))
