"""Finite automata, for the regular languages that the libraries cannot spell: lookaheads and intersections.

An automaton is built from an expression's derivatives. Each state is a condition on the text that is still to come.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from pdserve.grammars import ir
from pdserve.grammars.errors import GrammarError

MAX_STATES = 4000
MAX_STATES_IN_REGEX = 400  # an automaton's regex can be exponentially longer


@dataclass(eq=False)
class Lookahead(ir.Expression):
    """The empty text, where what follows begins with `part`, or does not."""

    part: ir.Expression
    negated: bool


TEXT_START = ir.Expression()
TEXT_END = ir.Expression()


class _Rounds(NamedTuple):
    """What is left of a repeat."""

    part: ir.Expression
    min_count: int
    max_count: int | None


_Row = tuple[ir.Expression | _Rounds, ...]


_Claim = tuple[_Row, bool]  # that the text begins with a match of each item of the row in turn, or that it does not
_Condition = frozenset[frozenset[_Claim]]  # holds if all the claims of any one of its sets do

_TRUE: _Condition = frozenset({frozenset()})
_FALSE: _Condition = frozenset()


class Automaton(NamedTuple):
    """A deterministic automaton without dead ends. It starts in state 0."""

    edges: list[dict[int, ir.CharacterClass]]  # of each state, by the state that they lead to
    accepting: set[int]

    def as_rules(self, spell: Callable[[ir.CharacterClass], ir.Expression] = lambda same: same) -> ir.Expression:
        """A rule for each state. `spell` says how a character is written."""
        rules = [ir.RuleReference(ir.Literal("")) for _ in self.edges]
        for state, edges in enumerate(self.edges):
            options: list[ir.Expression] = [ir.Literal("")] if state in self.accepting else []
            options += [ir.Concatenation([spell(characters), rules[target]]) for target, characters in edges.items()]
            rules[state].rule = ir.Alternation(options)
        return rules[0]

    def as_regex(self) -> ir.Expression:
        """An expression without rules. The states are bypassed one by one, those with the fewest paths first."""
        if len(self.edges) > MAX_STATES_IN_REGEX:
            raise GrammarError("the pattern is too complex to be rewritten without lookaheads")
        start, end = -1, -2
        paths: dict[int, dict[int, ir.Expression]] = {state: dict(edges) for state, edges in enumerate(self.edges)}
        paths[start] = {0: ir.Concatenation([])}
        for state in self.accepting:
            paths[state][end] = ir.Concatenation([])
        sources: dict[int, set[int]] = defaultdict(set)
        for source, targets in paths.items():
            for target in targets.keys() - {source}:
                sources[target].add(source)

        while states := paths.keys() - {start}:
            state = min(sorted(states), key=lambda state: len(sources[state]) * len(paths[state].keys() - {state}))
            onward = paths.pop(state)
            loop = [ir.Repeat(onward.pop(state), 0, None)] if state in onward else []
            for source in sorted(sources[state]):
                before = paths[source].pop(state)
                for target, after in onward.items():
                    bypass = ir.Concatenation([before, *loop, after])
                    direct = paths[source].get(target)
                    paths[source][target] = ir.Alternation([direct, bypass]) if direct else bypass
            for target in onward:
                sources[target] = (sources[target] | sources[state]) - {state, target}
        return paths[start][end]


def build_automaton(parts: list[ir.Expression]) -> Automaton:
    """The automaton of the texts that match each of `parts` as a whole."""
    parts = [_without_free_text(part) for part in parts]
    alphabet = _alphabet(parts)
    letters = [None, *(ranges[0][0] for ranges in alphabet)]
    at_start, later = ([_Derivatives(letter, is_first=is_first) for letter in letters] for is_first in (True, False))
    states = [_all_of(_claiming((part, TEXT_END)) for part in parts)]
    accepting = set()
    numbers: dict[_Condition, int] = {}  # the first state is apart from the others, as only there `^` holds
    successors = []
    for number, state in enumerate(states):
        if number > MAX_STATES:
            raise GrammarError("the pattern is too complex to be combined with a lookahead, a length or another")
        may_end, *following = (derivatives.of(state) for derivatives in (later if number else at_start))
        if may_end:
            accepting.add(number)
        for condition in following:
            if numbers.setdefault(condition, len(states)) == len(states):
                states.append(condition)
        successors.append([numbers[condition] for condition in following])
    if not accepting:
        raise GrammarError("no text matches the pattern")
    return _minimal(alphabet, successors, accepting)


def _minimal(alphabet: list[ir.Ranges], successors: list[list[int]], accepting: set[int]) -> Automaton:
    """Merges the states that accept the same texts, and drops the one that accepts none."""
    groups = [int(state in accepting) for state in range(len(successors))]
    while True:
        numbers: dict[tuple[int, ...], int] = {}
        signatures = ((group, *map(groups.__getitem__, row)) for group, row in zip(groups, successors, strict=True))
        finer = [numbers.setdefault(signature, len(numbers)) for signature in signatures]
        if finer == groups:
            break
        groups = finer

    final = {groups[state] for state in accepting}
    rows = {group: [groups[target] for target in row] for group, row in zip(groups, successors, strict=True)}
    alive = [group for group, row in rows.items() if group in final or set(row) != {group}]
    states = {group: state for state, group in enumerate(alive)}
    edges = []
    for group in alive:
        ranges: dict[int, ir.Ranges] = defaultdict(list)
        for letters, target in zip(alphabet, rows[group], strict=True):
            if target in states:
                ranges[states[target]] += letters
        edges.append({target: ir.character_class(letters) for target, letters in ranges.items()})
    return Automaton(edges, {states[group] for group in final})


def _without_free_text(part: ir.Expression) -> ir.Expression:
    if not isinstance(part, ir.FreeText):
        return part
    words = [ir.Concatenation([ir.CharacterClass([(code, code)]) for code in map(ord, text)]) for text in part.excludes]
    holds_a_word = ir.Concatenation([ir.any_characters(), ir.Alternation([*words])])
    return ir.Concatenation([Lookahead(holds_a_word, negated=True), ir.any_characters()])


def _alphabet(parts: list[ir.Expression]) -> list[ir.Ranges]:
    """All characters, in groups whose members no class of `parts` tells apart."""
    classes = {tuple(node.ranges): node for node in _nodes(parts) if isinstance(node, ir.CharacterClass)}
    classes[()] = ir.ANY_CHARACTER
    borders = sorted({code for node in classes.values() for low, high in node.ranges for code in (low, high + 1)})
    groups: dict[tuple[bool, ...], ir.Ranges] = defaultdict(list)
    for low, stop in pairwise(borders):
        if low in classes[()]:
            groups[tuple(low in node for node in classes.values())].append((low, stop - 1))
    return list(groups.values())


def _nodes(roots: list[ir.Expression]) -> Iterator[ir.Expression]:
    to_visit = list(roots)
    seen = set()
    while to_visit:
        node = to_visit.pop()
        if node not in seen:
            seen.add(node)
            to_visit += [node.part] if isinstance(node, Lookahead) else ir.parts_of(node)
            yield node


def _claiming(row: _Row, holds: bool = True) -> _Condition:
    return frozenset({frozenset({(row, holds)})})


def _any_of(conditions: Iterable[_Condition]) -> _Condition:
    """A set of claims that includes another adds nothing. Without those, there are finitely many conditions."""
    options = frozenset().union(*conditions)
    return frozenset(claims for claims in options if not any(other < claims for other in options))


def _all_of(conditions: Iterable[_Condition]) -> _Condition:
    result = _TRUE
    for condition in conditions:
        result = _any_of([frozenset(ours | theirs for ours in result for theirs in condition)])
    return result


def _opposite(condition: _Condition) -> _Condition:
    return _all_of(_any_of(_claiming(row, not holds) for row, holds in claims) for claims in condition)


class _Derivatives:
    """Turns a condition into that on the text after `letter`. For None, the end of the text, it is true or false."""

    def __init__(self, letter: int | None, *, is_first: bool) -> None:
        self._letter = letter
        self._is_first = is_first
        self._of_claim = cache(self._derive_claim)

    def of(self, condition: _Condition) -> _Condition:
        return _any_of(_all_of(map(self._of_claim, claims)) for claims in condition)

    def _derive_claim(self, claim: _Claim) -> _Condition:
        row, holds = claim
        derivative = self._derive(row, frozenset())
        return derivative if holds else _opposite(derivative)

    def _derive(self, row: _Row, looping: frozenset[_Row]) -> _Condition:
        """`looping` holds the rows whose repeat has begun a round at this very place."""
        if not row:
            return _TRUE
        head, rest = row[0], row[1:]
        match head:
            case ir.CharacterClass():
                if self._letter is None or self._letter not in head:
                    return _FALSE
                return _claiming(rest) if rest else _TRUE
            case ir.Concatenation():
                return self._derive((*head.parts, *rest), looping)
            case ir.Alternation():
                return _any_of(self._derive((part, *rest), looping) for part in head.parts)
            case ir.Repeat():
                return self._derive((_Rounds(head.part, head.min_count, head.max_count), *rest), looping)
            case _Rounds(part, min_count, max_count):
                options = [] if min_count else [self._derive(rest, looping)]
                if max_count != 0 and row not in looping:
                    later = _Rounds(part, max(min_count - 1, 0), max_count and max_count - 1)
                    options.append(self._derive((part, later, *rest), looping | {row}))
                return _any_of(options)
            case Lookahead():
                return _all_of([self._of_claim(((head.part,), not head.negated)), self._derive(rest, looping)])
        assert head in (TEXT_START, TEXT_END)
        holds = self._is_first if head is TEXT_START else self._letter is None
        return self._derive(rest, looping) if holds else _FALSE
