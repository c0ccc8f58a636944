"""Writes an Expression in Lark for llguidance, whose lexer takes the longest match and never goes back.

Text followed by `</think>` would swallow `</think`, if each were a lexeme. So all that lies between two stops (JSON, a
special token, a recursive grammar) becomes one lexeme. That is exact, and masks inside one lexeme are the cheap ones.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache, reduce
from itertools import pairwise
from typing import NamedTuple

from pdserve.grammars import ir as e
from pdserve.grammars.interface import GrammarError
from pdserve.grammars.ir import format_literal, format_ranges, format_repeat
from pdserve.grammars.llguidance.delimited import delimited_strings

ANY, NOTHING = "/(?s:.*)/", '""'
MAX_UNROLLED = 32


class _Piece(NamedTuple):
    """The ways through a part of the grammar. Each string is the name of a terminal, or empty for no text."""

    through: str | None  # from end to end, past no stop
    heads: list[tuple[str, int]]  # from its start to a stop
    tails: list[tuple[int, str]]  # from a stop to its end


class LarkWriter:
    def __init__(self, embed: Callable[[e.JsonValue | e.LarkGrammar], str], *, any_whitespace: bool) -> None:
        self._embed, self._any_whitespace = embed, any_whitespace
        self._rules: dict[e.Expression, str] = {}
        self._lines: list[str] = []
        self._strings: dict[e.Expression, int] = {}
        self._terminals: dict[str, str] = {}
        self._stops: list[tuple[str, list[str]]] = []  # what each matches, and the ways on from it
        self._terminal, self._holds = cache(self._write_terminal), cache(self._find_contents)

    def write(self, root: e.Expression) -> str:
        start = self._whole(root)
        stops = [f"s{at}: {text} ({' | '.join(dict.fromkeys(ways))})" for at, (text, ways) in enumerate(self._stops)]
        terminals = [f"{name}: {body}" for body, name in self._terminals.items()]
        return "\n".join([f"start: {start}", *stops, *self._lines, *terminals])

    def _whole(self, node: e.Expression) -> str:
        start = self._stop("")
        self._join(self._join(start, self._piece(node)), _Piece(None, [("", -1)], []))
        return f"s{start.tails[0][0]}"

    def _rule(self, node: e.Expression) -> str:
        """With a lexeme for each character, which is exact too, though slower."""
        if node not in self._rules:
            name = self._rules[node] = f"r{len(self._rules)}"
            self._lines.append(f"{name}: {self._body(node) or NOTHING}")
        return self._rules[node]

    def _body(self, node: e.Expression) -> str:
        match node:
            case e.JsonValue() | e.LarkGrammar():
                return self._embed(node)
            case e.SpecialToken():
                return f"<[{node.token}]>"
            case e.RuleReference():
                return self._rule(node.rule)
            case e.Literal():
                return " ".join(map(format_literal, node.text))
            case e.Concatenation() if (at := self._strings.get(node)) is not None:
                before, after = (map(self._rule, parts) for parts in (node.parts[:at], node.parts[at + 3 :]))
                return " ".join([*before, self._terminal(e.Concatenation(node.parts[at : at + 3])), *after])
            case e.Concatenation() | e.Alternation():
                return (" " if isinstance(node, e.Concatenation) else " | ").join(map(self._rule, node.parts))
            case e.Repeat():
                return format_repeat(self._rule(node.part), node)
        return "" if isinstance(node, e.Cut) else self._terminal(node)

    def _find_contents(self, node: e.Expression) -> frozenset[type]:
        return frozenset({type(node)}).union(*map(self._holds, e.parts_of(node)))

    def _piece(self, node: e.Expression) -> _Piece:
        holds = self._holds(node)
        if not holds & {e.SpecialToken, e.JsonValue, e.LarkGrammar, e.Cut, e.RuleReference}:
            return _Piece(self._terminal(node), [], [])
        if e.RuleReference in holds and not holds & {e.FreeText, e.JsonValue}:
            self._strings |= delimited_strings(node)
            return self._stop(self._rule(node))
        match node:
            case e.Concatenation():
                for text, after in pairwise(node.parts):
                    if (
                        isinstance(text, e.FreeText)
                        and isinstance(after, e.JsonValue)
                        and 1 not in map(len, text.excludes)
                    ):
                        raise GrammarError("llguidance cannot tell where any_text ends and JSON begins; exclude {")
                return reduce(self._join, map(self._piece, node.parts))
            case e.Alternation():
                rival = any(isinstance(part, e.JsonValue) for part in node.parts)
                return self._either([self._piece(self._cut_like_json(part) if rival else part) for part in node.parts])
            case e.Repeat() if (node.max_count or node.min_count) > MAX_UNROLLED:
                return self._stop(format_repeat(self._whole(node.part), node))
            case e.Repeat():
                return self._repeat(node)
        return self._stop("" if isinstance(node, e.Cut) else self._rule(node))

    def _cut_like_json(self, node: e.Expression) -> e.Expression:
        """As one lexeme, the `{"name": ` of a tool call would outrun the `{` of the JSON that is its alternative.

        While both are alive, the JSON's rule for skipping whitespace applies to both, and takes the call's spaces.
        """
        if isinstance(node, e.Literal) and node.text.startswith("{"):
            words = re.findall(r'(?s)"[^"]*"|.' if self._any_whitespace else r'(?s)"[^"]*"|[:,] |.', node.text)
            lexemes = [e.Repeat(e.Literal(word), int(word != " "), 1) for word in words]
            return e.Concatenation([part for lexeme in lexemes for part in (lexeme, e.Cut())])
        if isinstance(node, e.Concatenation | e.Alternation):
            return type(node)([self._cut_like_json(part) for part in node.parts])
        return (
            e.Repeat(self._cut_like_json(node.part), node.min_count, node.max_count)
            if isinstance(node, e.Repeat)
            else node
        )

    def _stop(self, text: str) -> _Piece:
        self._stops.append((text, []))
        return _Piece(None, [("", len(self._stops) - 1)], [(len(self._stops) - 1, "")])

    def _link(self, tails: list[tuple[int, str]], heads: list[tuple[str, int]]) -> None:
        for stop, tail in tails:
            ways = (f"{self._both(tail, head)} {f's{to}' if to >= 0 else ''}".strip() for head, to in heads)
            self._stops[stop][1].extend(way or NOTHING for way in ways)

    def _join(self, a: _Piece, b: _Piece) -> _Piece:
        self._link(a.tails, b.heads)
        return _Piece(
            None if a.through is None or b.through is None else self._both(a.through, b.through),
            a.heads + ([] if a.through is None else [(self._both(a.through, head), to) for head, to in b.heads]),
            b.tails + ([] if b.through is None else [(at, self._both(tail, b.through)) for at, tail in a.tails]),
        )

    def _either(self, pieces: list[_Piece]) -> _Piece:
        throughs = [piece.through or NOTHING for piece in pieces if piece.through is not None]
        alike: dict[str, list[int]] = defaultdict(list)
        for piece in pieces:
            for stop, tail in piece.tails:
                alike[tail].append(stop)
        tails = []
        for tail, stops in alike.items():
            if len(stops) > 1:  # they meet first, or n tags in a loop would need n * n links
                meeting = self._stop("")
                self._link([(stop, "") for stop in stops], meeting.heads)
                stops = [meeting.tails[0][0]]
            tails.append((stops[0], tail))
        through = None if not throughs else "" if set(throughs) == {NOTHING} else self._name(" | ".join(throughs))
        return _Piece(through, [head for piece in pieces for head in piece.heads], tails)

    def _repeat(self, node: e.Repeat) -> _Piece:
        nothing = rest = _Piece("", [], [])
        if node.max_count is None:
            once = self._piece(node.part)
            between = _Piece(self._name(f"{once.through}*") if once.through else "", [], [])
            entered = self._join(between, once)
            self._link(once.tails, entered.heads)
            rest = self._join(entered, between)
            rest = rest if node.min_count else self._either([rest, nothing])
        for _ in range(0 if node.max_count is None else node.max_count - node.min_count):
            rest = self._either([self._join(self._piece(node.part), rest), nothing])
        for _ in range(node.min_count - (node.max_count is None)):
            rest = self._join(self._piece(node.part), rest)
        return rest

    def _write_terminal(self, node: e.Expression) -> str:
        match node:
            case e.Literal():
                return self._name(format_literal(node.text))
            case e.CharacterClass():
                return self._name(f"/[{format_ranges(node.ranges)}]/")
            case e.FreeText():
                excludes = " | ".join(map(format_literal, dict.fromkeys(node.excludes)))
                return self._name(f"{ANY} & ~({ANY} ({excludes}) {ANY})" if excludes else ANY)
            case e.Concatenation():
                return self._both(*map(self._terminal, node.parts))
            case e.Alternation():
                return self._name(" | ".join(self._terminal(part) or NOTHING for part in node.parts))
        assert isinstance(node, e.Repeat)
        body = format_repeat(self._terminal(node.part), node)
        return body and self._name(body)

    def _both(self, *parts: str) -> str:
        names = [part for part in parts if part]
        return self._name(" ".join(names)) if len(names) > 1 else "".join(names)

    def _name(self, body: str) -> str:
        return self._terminals.setdefault(body, f"T{len(self._terminals)}")
