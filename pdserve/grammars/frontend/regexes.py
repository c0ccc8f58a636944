r"""Parses a regex into an expression. The syntax is Python's with re.ASCII, plus \p{...}, \z and (?<name>...)."""

import re
from collections.abc import Iterator

import regex

from pdserve.grammars.errors import GrammarError
from pdserve.grammars.frontend import regex_syntax as syntax
from pdserve.grammars.frontend.automata import TEXT_END, TEXT_START, Lookahead, build_automaton
from pdserve.grammars.ir import (
    LAST_CHARACTER,
    Alternation,
    CharacterClass,
    Concatenation,
    Expression,
    Ranges,
    Repeat,
    any_characters,
    character_class,
    complement,
    format_repeat,
)

MAX_PATTERN_LENGTH = 200_000  # of a regex that we write

_ASCII_CATEGORIES = {
    r"\d": [(48, 57)],
    r"\s": [(9, 13), (32, 32)],
    r"\w": [(48, 57), (65, 90), (95, 95), (97, 122)],
}
_LINE_FEED = (10, 10)
_START_ANCHORS = (syntax.Anchor("^"), syntax.Anchor(r"\A"))
_END_ANCHORS = (syntax.Anchor("$"), syntax.Anchor(r"\Z"))
_UNSUPPORTED: dict[type, str] = {
    syntax.Lookaround: "a lookbehind",
    syntax.Anchor: "an inner anchor or \\b",
    syntax.Backreference: "a backreference",
    syntax.Quantified: "possessive_repeat",
    syntax.AtomicGroup: "atomic_group",
    syntax.Conditional: "groupref_exists",
}


def parse_regex(pattern: str, *, search: bool = False) -> Expression:
    """The texts that match as a whole. With `search`, any text may stand at an end that has no anchor."""
    translator = _RegexTranslator(keeps_anchors=has_lookahead(pattern))
    try:
        tree = syntax.parse_tree(pattern, extended=True)
        body = translator.row(tree.nodes, frozenset(tree.flags), at_start=True, at_end=True)
    except (re.error, regex.error, OverflowError) as error:
        raise GrammarError(f"the regex is invalid: {error}") from None
    any_text = any_characters()
    before = [any_text] if search and not translator.has_start_anchor else []
    after = [any_text] if search and not translator.has_end_anchor else []
    whole = Concatenation([*before, body, *after])
    return build_automaton([whole]).as_regex() if has_lookahead(pattern) else whole


def has_lookahead(pattern: str) -> bool:
    """False if the pattern certainly has none."""
    return "(?=" in pattern or "(?!" in pattern


def format_regex(node: Expression) -> str:
    """A regex's expression as a pattern again, in the syntax that Python, ECMAScript and Rust share."""
    match node:
        case CharacterClass():
            spans = (dict.fromkeys(map(_escaped, span)) for span in node.ranges)
            return f"[{''.join('-'.join(ends) for ends in spans)}]"
        case Repeat():
            pattern = format_repeat(f"(?:{format_regex(node.part)})", node)
        case Alternation():
            pattern = f"(?:{'|'.join(map(format_regex, node.parts))})"
        case _:
            assert isinstance(node, Concatenation)
            pattern = "".join(map(format_regex, node.parts))
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise GrammarError("the pattern is too complex to be rewritten without lookaheads")
    return pattern


def _escaped(code: int) -> str:
    return chr(code) if code > 0x7F or chr(code).isalnum() else f"\\x{code:02x}"


class _RegexTranslator:
    """Makes expressions of one regex's nodes. `at_start` and `at_end` say that no text can come before or after one.

    With `keeps_anchors`, anchors and lookaheads stay in the expression, for an automaton to decide.
    """

    def __init__(self, *, keeps_anchors: bool) -> None:
        self._keeps_anchors = keeps_anchors
        self.has_start_anchor = False
        self.has_end_anchor = False
        self._properties: dict[str, Ranges] = {}

    def row(self, nodes: list[syntax.RegexNode], flags: frozenset[str], at_start: bool, at_end: bool) -> Expression:
        """The nodes in turn. An anchor always holds at its own end of the text, so there it is dropped."""
        if self._keeps_anchors:
            at_start = at_end = False
        start, stop = 0, len(nodes)
        while at_start and start < stop and nodes[start] in _START_ANCHORS:
            self.has_start_anchor = True
            start += 1
        while at_end and start < stop and nodes[stop - 1] in _END_ANCHORS:
            self.has_end_anchor = True
            stop -= 1
        parts = []
        for index in range(start, stop):
            parts.append(self._node(nodes[index], flags, at_start and index == start, at_end and index == stop - 1))
        return Concatenation(parts)

    def _node(self, node: syntax.RegexNode, flags: frozenset[str], at_start: bool, at_end: bool) -> Expression:
        match node:
            case syntax.CharacterSet():
                ranges = [span for member in node.members for span in self._ranges(member, ignore_case="i" in flags)]
                return character_class(ranges, negated=node.negated)
            case syntax.AnyCharacter():
                return character_class([] if "s" in flags else [_LINE_FEED], negated=True)
            case syntax.Alternatives():
                return Alternation([self.row(option, flags, at_start, at_end) for option in node.options])
            case syntax.Subpattern():
                return self.row(node.body, flags.union(node.flags_on).difference(node.flags_off), at_start, at_end)
            case syntax.Quantified(possessive=False):
                at_most_once = node.max_count == 1
                part = self.row(node.body, flags, at_start and at_most_once, at_end and at_most_once)
                return Repeat(part, node.min_count, node.max_count)
            case syntax.Lookaround(ahead=True):
                return Lookahead(self.row(node.body, flags, False, False), node.negated)
            case syntax.Anchor() if self._keeps_anchors and "m" not in flags and node in _START_ANCHORS + _END_ANCHORS:
                return TEXT_START if node in _START_ANCHORS else TEXT_END
        raise GrammarError(f"the regex uses {_UNSUPPORTED[type(node)]}, which is not supported")

    def _ranges(self, member: syntax.SetMember, *, ignore_case: bool) -> Iterator[tuple[int, int]]:
        """The code points of one member of a set. Only ASCII letters have another case."""
        if isinstance(member, syntax.ClassEscape):
            yield from self._category(member.escape)
            return
        low, high = (member, member) if isinstance(member, int) else member
        yield low, high
        if ignore_case:
            for code in range(low, min(high, 127) + 1):
                other_case = ord(chr(code).swapcase())
                yield other_case, other_case

    def _category(self, escape: str) -> Ranges:
        if escape in _ASCII_CATEGORIES:
            return _ASCII_CATEGORIES[escape]
        if escape.lower() in _ASCII_CATEGORIES:
            return complement(_ASCII_CATEGORIES[escape.lower()])
        if escape not in self._properties:  # `regex` knows Unicode's properties, and shows them only by matching
            every_character = "".join(map(chr, range(LAST_CHARACTER + 1)))
            runs = regex.finditer(f"{escape}+", every_character)
            self._properties[escape] = [(run.start(), run.end() - 1) for run in runs]
        return self._properties[escape]
