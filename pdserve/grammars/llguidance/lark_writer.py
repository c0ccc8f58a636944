"""Writes an expression in Lark for llguidance, whose lexer takes the longest match and never goes back.

Text followed by `</think>` would swallow `</think`, if each were a lexeme. So the grammar is made into a graph. Its
*junctions* are the places where a lexeme must end: JSON, a special token, a `LexemeBoundary`, a recursive grammar. All
that lies between two junctions becomes one terminal, and so one lexeme. That is exact, and masks inside one lexeme are
the cheap ones.

In the output, `s0` is a junction, `r0` a subrule or a rule that is written character by character, and `T0` a terminal.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache, lru_cache, reduce
from itertools import pairwise
from typing import NamedTuple

from pdserve.grammars import ir
from pdserve.grammars.errors import GrammarError
from pdserve.grammars.frontend.automata import build_automaton
from pdserve.grammars.llguidance.delimited import delimited_strings

ANY_TEXT = "/(?s:.*)/"
EMPTY = '""'
MAX_UNROLLED = 32  # copies of a repeat's part. Beyond that, the whole repeat is one junction.

_END = -1  # in the place of a junction's index: the end of the grammar
_NEED_JUNCTIONS = {ir.SpecialToken, ir.JsonValue, ir.LarkGrammar, ir.LexemeBoundary, ir.RuleReference, ir.Subrule}


class _Fragment(NamedTuple):
    """The paths through a part of the grammar. Each string is the name of a terminal, or empty for no text."""

    through: str | None  # from its start to its end, past no junction. None if there is no such path.
    entries: list[tuple[str, int]]  # from its start to a junction
    exits: list[tuple[int, str]]  # from a junction to its end


class _Junction(NamedTuple):
    matches: str  # in Lark, or empty for no text
    successors: list[str]  # each a terminal and the junction after it


class LarkWriter:
    """Writes one grammar. `embed` gives the Lark for a part that llguidance parses for itself."""

    def __init__(self, embed: Callable[[ir.JsonValue | ir.LarkGrammar], str], *, any_whitespace: bool) -> None:
        self._embed = embed
        self._any_whitespace = any_whitespace
        self._junctions: list[_Junction] = []
        self._rule_names: dict[ir.Expression, str] = {}
        self._rule_lines: list[str] = []
        self._unwritten: list[ir.Subrule] = []  # that have been referred to by name
        self._quoted_strings: dict[ir.Expression, int] = {}  # see `delimited_strings`
        self._terminal_names: dict[str, str] = {}  # by body
        self._terminal = cache(self._write_terminal)
        self._kinds_within = cache(self._find_kinds)

    def write(self, root: ir.Expression) -> str:
        start = self._graph(root)
        while self._unwritten:
            subrule = self._unwritten.pop()
            first_junction = self._graph(subrule.rule)
            self._rule_lines.append(f"{self._rule_names[subrule]}: {first_junction}")
        junctions = [
            f"s{index}: {junction.matches} ({' | '.join(dict.fromkeys(junction.successors))})"
            for index, junction in enumerate(self._junctions)
        ]
        terminals = [f"{name}: {body}" for body, name in self._terminal_names.items()]
        return "\n".join([f"start: {start}", *junctions, *self._rule_lines, *terminals])

    # The graph of junctions

    def _graph(self, node: ir.Expression) -> str:
        """Builds the graph of an expression from start to end, and returns the name of its first junction."""
        start_index = len(self._junctions)
        start = self._junction("")
        end = _Fragment(None, [("", _END)], [])
        self._join(self._join(start, self._fragment(node)), end)
        return f"s{start_index}"

    def _find_kinds(self, node: ir.Expression) -> frozenset[type]:
        """The types of an expression and of all that are inside it."""
        return frozenset({type(node)}).union(*map(self._kinds_within, ir.parts_of(node)))

    def _fragment(self, node: ir.Expression) -> _Fragment:
        """Adds an expression's junctions to the graph, with the paths into and out of it still to be linked."""
        kinds = self._kinds_within(node)
        if not kinds & _NEED_JUNCTIONS:
            return _Fragment(self._terminal(node), [], [])
        if ir.RuleReference in kinds and not kinds & {ir.FreeText, ir.JsonValue}:  # a recursive grammar
            self._quoted_strings |= delimited_strings(node)
            return self._junction(self._rule(node))
        match node:
            case ir.Concatenation():
                _check_text_before_json(node)
                return reduce(self._join, map(self._fragment, node.parts))
            case ir.Alternation():
                parts = node.parts
                if any(isinstance(part, ir.JsonValue) for part in parts):
                    parts = [self._cut_like_json(part) for part in parts]
                return self._either([self._fragment(part) for part in parts])
            case ir.Repeat() if (node.max_count or node.min_count) > MAX_UNROLLED:
                return self._junction(ir.format_repeat(self._graph(node.part), node))
            case ir.Repeat():
                return self._unrolled(node)
        return self._junction("" if isinstance(node, ir.LexemeBoundary) else self._rule(node))

    def _cut_like_json(self, node: ir.Expression) -> ir.Expression:
        """Cuts each literal that begins a JSON object into the lexemes that JSON would have there.

        As one lexeme, the `{"name": ` of a tool call would outrun the `{` of the JSON that is its alternative. While
        both are alive, the JSON's rule for skipping whitespace applies to both, and takes the call's spaces.
        """
        if isinstance(node, ir.Literal) and node.text.startswith("{"):
            lexeme = r'(?s)"[^"]*"|.' if self._any_whitespace else r'(?s)"[^"]*"|[:,] |.'
            parts: list[ir.Expression] = []
            for word in re.findall(lexeme, node.text):
                parts += [ir.optional(ir.Literal(word), required=word != " "), ir.LexemeBoundary()]
            return ir.Concatenation(parts)
        if isinstance(node, ir.Concatenation | ir.Alternation):
            return type(node)([self._cut_like_json(part) for part in node.parts])
        if isinstance(node, ir.Repeat):
            return ir.Repeat(self._cut_like_json(node.part), node.min_count, node.max_count)
        return node

    def _junction(self, matches: str) -> _Fragment:
        """A new junction, as a fragment of its own."""
        index = len(self._junctions)
        self._junctions.append(_Junction(matches, []))
        return _Fragment(None, [("", index)], [(index, "")])

    def _link(self, exits: list[tuple[int, str]], entries: list[tuple[str, int]]) -> None:
        """Adds an edge from each exit's junction to each entry's, with the text of both as one terminal."""
        for source, text_after in exits:
            for text_before, target in entries:
                terminal = self._concatenated(text_after, text_before)
                successor = terminal if target == _END else f"{terminal} s{target}".strip()
                self._junctions[source].successors.append(successor or EMPTY)

    def _join(self, first: _Fragment, second: _Fragment) -> _Fragment:
        """One fragment and then the other."""
        self._link(first.exits, second.entries)
        through = None
        if first.through is not None and second.through is not None:
            through = self._concatenated(first.through, second.through)
        entries = list(first.entries)
        if first.through is not None:
            entries += [(self._concatenated(first.through, text), target) for text, target in second.entries]
        exits = list(second.exits)
        if second.through is not None:
            exits += [(source, self._concatenated(text, second.through)) for source, text in first.exits]
        return _Fragment(through, entries, exits)

    def _either(self, fragments: list[_Fragment]) -> _Fragment:
        """Any one of the fragments."""
        sources_by_text: dict[str, list[int]] = defaultdict(list)
        for fragment in fragments:
            for source, text in fragment.exits:
                sources_by_text[text].append(source)
        exits = []
        for text, sources in sources_by_text.items():
            if len(sources) == 1:
                exits.append((sources[0], text))
                continue
            # Exits with the same text meet first, or n tags in a loop would need n * n links.
            meeting_index = len(self._junctions)
            self._link([(source, "") for source in sources], self._junction("").entries)
            exits.append((meeting_index, text))

        throughs = [fragment.through or EMPTY for fragment in fragments if fragment.through is not None]
        through = None
        if throughs:
            through = "" if set(throughs) == {EMPTY} else self._terminal_name(" | ".join(throughs))
        return _Fragment(through, [entry for fragment in fragments for entry in fragment.entries], exits)

    def _unrolled(self, node: ir.Repeat) -> _Fragment:
        """A repeat, built from its end: a loop or the optional copies, and before them those that are required."""
        empty = _Fragment("", [], [])
        if node.max_count is None:
            loop = self._one_or_more(node.part)
            rest = loop if node.min_count else self._either([loop, empty])
            num_required = node.min_count - 1
        else:
            rest = empty
            for _ in range(node.max_count - node.min_count):
                rest = self._either([self._join(self._fragment(node.part), rest), empty])
            num_required = node.min_count
        for _ in range(num_required):
            rest = self._join(self._fragment(node.part), rest)
        return rest

    def _one_or_more(self, part: ir.Expression) -> _Fragment:
        """A loop. Rounds that pass no junction become a star within the terminals on either side of those that do."""
        once = self._fragment(part)
        plain_rounds = _Fragment(self._terminal_name(f"{once.through}*") if once.through else "", [], [])
        entered = self._join(plain_rounds, once)
        self._link(once.exits, entered.entries)
        return self._join(entered, plain_rounds)

    # Rules

    def _rule(self, node: ir.Expression) -> str:
        """The name of a rule with a lexeme for each character, which is exact too, though slower."""
        if node not in self._rule_names:
            name = f"r{len(self._rule_names)}"
            self._rule_names[node] = name  # first, so that its body can refer to it
            if isinstance(node, ir.Subrule):
                self._unwritten.append(node)
            else:
                self._rule_lines.append(f"{name}: {self._rule_body(node) or EMPTY}")
        return self._rule_names[node]

    def _rule_body(self, node: ir.Expression) -> str:
        match node:
            case ir.JsonValue() | ir.LarkGrammar():
                return self._embed(node)
            case ir.SpecialToken():
                return f"<[{node.token}]>"
            case ir.RuleReference():
                return self._rule(node.rule)
            case ir.Literal():
                return " ".join(map(ir.format_literal, node.text))
            case ir.Concatenation() if node in self._quoted_strings:
                index = self._quoted_strings[node]
                before = list(map(self._rule, node.parts[:index]))
                string = self._terminal(ir.Concatenation(node.parts[index : index + 3]))
                return " ".join([*before, string, *map(self._rule, node.parts[index + 3 :])])
            case ir.Concatenation():
                return " ".join(map(self._rule, node.parts))
            case ir.Alternation():
                return " | ".join(map(self._rule, node.parts))
            case ir.Repeat():
                return ir.format_repeat(self._rule(node.part), node)
            case ir.LexemeBoundary():
                return ""
        return self._terminal(node)

    # Terminals

    def _write_terminal(self, node: ir.Expression) -> str:
        """The name of one terminal for an expression that holds no junction, or an empty string for no text."""
        match node:
            case ir.Literal():
                return self._terminal_name(ir.format_literal(node.text))
            case ir.CharacterClass():
                return self._terminal_name(f"/[{ir.format_ranges(node.ranges)}]/")
            case ir.FreeText():
                excludes = " | ".join(map(ir.format_literal, dict.fromkeys(node.excludes)))
                exclusion = f" & ~({ANY_TEXT} ({excludes}) {ANY_TEXT})" if excludes else ""
                return self._terminal_name(ANY_TEXT + exclusion)
            case ir.Concatenation():
                return self._concatenated(*map(self._terminal, node.parts))
            case ir.Alternation():
                return self._terminal_name(" | ".join(self._terminal(part) or EMPTY for part in node.parts))
            case ir.Intersection():
                return self._terminal_name(" & ".join(self._terminal(_positive(part)) or EMPTY for part in node.parts))
        assert isinstance(node, ir.Repeat)
        body = ir.format_repeat(self._terminal(node.part), node)
        return self._terminal_name(body) if body else ""

    def _concatenated(self, *terminals: str) -> str:
        """The name of one terminal for several in a row."""
        names = [name for name in terminals if name]
        return self._terminal_name(" ".join(names)) if len(names) > 1 else "".join(names)

    def _terminal_name(self, body: str) -> str:
        return self._terminal_names.setdefault(body, f"T{len(self._terminal_names)}")


def _positive(node: ir.Expression) -> ir.Expression:
    """Free text without `~`. Beside that, the lexer runs out of fuel on a length of a few hundred characters."""
    return _text_without(tuple(node.excludes)) if isinstance(node, ir.FreeText) else node


@lru_cache(maxsize=8)
def _text_without(excludes: tuple[str, ...]) -> ir.Expression:
    return build_automaton([ir.FreeText(list(excludes))]).as_regex()


def _check_text_before_json(node: ir.Concatenation) -> None:
    """Free text would swallow the JSON after it, unless it excludes some character, which may be that one's first."""
    for text, after in pairwise(node.parts):
        if isinstance(text, ir.FreeText) and isinstance(after, ir.JsonValue) and 1 not in map(len, text.excludes):
            raise GrammarError("llguidance cannot tell where any_text ends and JSON begins; exclude {")
