"""Finds the quoted strings of a recursive grammar that llguidance may take as one lexeme without losing a text.

Masks inside one cost microseconds, against milliseconds with a lexeme for each character. It is safe where every parse
that is alive must enter the string together and leave it together: nothing else matches its opening mark, and no whole
string is the start of another.
"""

from itertools import pairwise

from pdserve.grammars import ir as e


def delimited_strings(root: e.Expression) -> dict[e.Expression, int]:
    """For each Sequence that holds one, the index of its opening mark. The body and the closing mark follow."""
    found: dict[e.Expression, int] = {}
    marks: list[e.Ranges] = []
    outside: e.Ranges = []
    waiting, seen = [root], {root}
    while waiting:
        node = waiting.pop()
        parts = [node.rule] if isinstance(node, e.RuleReference) else e.parts_of(node)
        if isinstance(node, e.Concatenation):
            for at in range(len(parts) - 2):
                if mark := _opening(*parts[at : at + 3]):
                    found[node], parts = at, parts[:at] + parts[at + 3 :]
                    marks.append(mark)
                    break
        elif isinstance(node, e.CharacterClass):
            outside += node.ranges
        elif isinstance(node, e.Literal):
            outside += [(ord(letter), ord(letter)) for letter in set(node.text)]
        waiting += [part for part in dict.fromkeys(parts) if part not in seen]
        seen.update(parts)
    return found if _disjoint([*marks, outside]) else {}


def _opening(opening: e.Expression, body: e.Expression, closing: e.Expression) -> e.Ranges | None:
    if not isinstance(body, e.Repeat) or not _first(e.Alternation([body.part, closing])):
        return None
    wide = any(high - low > 64 for low, high in _first(body.part) or [])
    return _first(opening) if wide else None


def _first(node: e.Expression) -> e.Ranges | None:
    """The characters that it starts with, if it is certain that none of its texts is the start of another."""
    if isinstance(node, e.CharacterClass):
        return node.ranges
    if isinstance(node, e.Literal):
        return [(ord(node.text[0]),) * 2] if node.text else None
    firsts = [_first(part) or [] for part in e.parts_of(node)]
    if not firsts or not all(firsts) or (isinstance(node, e.Repeat) and not 0 < node.min_count == node.max_count):
        return None
    if isinstance(node, e.Alternation):
        return [one for first in firsts for one in first] if _disjoint(firsts) else None
    return firsts[0]


def _disjoint(sets: list[e.Ranges]) -> bool:
    merged = sorted(one for ranges in sets if ranges for one in e.character_class(ranges).ranges)
    return all(before[1] < after[0] for before, after in pairwise(merged))
