"""Parses a grammar in the EBNF of llama.cpp and xgrammar (`root ::= ...`) into an expression."""

import re

from pdserve.grammars.errors import GrammarError
from pdserve.grammars.ir import (
    Alternation,
    Concatenation,
    Expression,
    Literal,
    Repeat,
    RuleReference,
    character_class,
    parts_of,
)

_TOKEN = re.compile(
    r"""\s+ | \#[^\n]*                        # a comment
    | (?P<head>[\w-]+)\s*::=                  # the start of a rule
    | (?P<token>
        [\w-]+                                # a rule's name
        | "(?:[^"\\]|\\.)*"                   # a literal
        | \[(?:[^\]\\]|\\.)*\]                # a character class
        | \{\s*\d{1,20}\s*(?:,\s*\d{0,20}\s*)?\}
        | [()|*+?.]
    )
    | (?P<stray>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|\\.|."
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse_ebnf(text: str) -> Expression:
    """The rule `root`, with each rule that it uses written out in place, bar where that is recursive."""
    parser = _RuleParser(_tokenize(text))
    root = parser.rule("root")
    _check_that_all_end(parser.rules)
    return root


class _RuleParser:
    """Parses each rule when it is first used."""

    def __init__(self, bodies: dict[str, list[str]]) -> None:
        self._bodies = bodies
        self._in_progress: dict[str, RuleReference] = {}  # each is pointed at its rule once that is parsed
        self.rules: dict[str, Expression] = {}

    def rule(self, name: str) -> Expression:
        if name not in self._bodies:
            raise GrammarError(f"the grammar has no rule named {name}")
        if name in self._in_progress:
            return self._in_progress[name]
        if name not in self.rules:
            self._in_progress[name] = RuleReference(Literal(""))
            tokens = self._bodies[name][::-1]
            self.rules[name] = self._alternatives(tokens, name)
            self._in_progress.pop(name).rule = self.rules[name]
            if tokens:
                raise GrammarError(f"the grammar's rule {name} has a ) too many")
        return self.rules[name]

    def _alternatives(self, tokens: list[str], rule_name: str) -> Expression:
        """Pops from `tokens`, which are in reverse order, up to a closing parenthesis or their end."""
        branches: list[list[Expression]] = [[]]
        while tokens and tokens[-1] != ")":
            token = tokens.pop()
            parts = branches[-1]
            if token == "|":
                branches.append([])
            elif token == "(":
                parts.append(self._alternatives(tokens, rule_name))
                if not tokens:
                    raise GrammarError(f"the grammar's rule {rule_name} lacks a )")
                tokens.pop()
            elif token[0] in "*+?{":
                if not parts:
                    raise GrammarError(f"the grammar's rule {rule_name} has {token} with nothing to repeat")
                parts.append(Repeat(parts.pop(), *_counts(token)))
            elif token[0] == '"':
                parts.append(Literal("".join(map(_unescape, re.findall(_CHARACTER, token[1:-1], re.DOTALL)))))
            elif token[0] == "[":
                parts.append(_parse_class(token[1:-1]))
            elif token == ".":
                parts.append(character_class([], negated=True))
            else:
                parts.append(self.rule(token))
        options = [parts[0] if len(parts) == 1 else Concatenation(parts) for parts in branches]
        return options[0] if len(options) == 1 else Alternation(options)


def _check_that_all_end(rules: dict[str, Expression]) -> None:
    """Refuses a rule that matches no finite text. The set of rules that can end is grown until it stops changing."""
    named = set(rules.values())
    ending: set[Expression] = set()

    def can_end(node: Expression) -> bool:
        return node in ending if node in named else body_can_end(node)

    def body_can_end(node: Expression) -> bool:
        if isinstance(node, RuleReference):
            return node.rule in ending
        if isinstance(node, Repeat) and node.min_count == 0:
            return True
        if isinstance(node, Alternation):
            return any(map(can_end, node.parts))
        return all(map(can_end, parts_of(node)))

    while undecided := [name for name, node in rules.items() if node not in ending]:
        num_before = len(ending)
        for name in undecided:
            if body_can_end(rules[name]):
                ending.add(rules[name])
        if len(ending) == num_before:
            raise GrammarError(f"the grammar's rule {undecided[0]} can never end")


def _tokenize(text: str) -> dict[str, list[str]]:
    """The tokens of each rule's body, by the rule's name."""
    bodies: dict[str, list[str]] = {}
    body: list[str] | None = None
    for found in _TOKEN.finditer(text.removeprefix("\N{BYTE ORDER MARK}")):
        if found["head"] in bodies:
            raise GrammarError(f"the grammar defines {found['head']} twice")
        if found["head"]:
            body = []
            bodies[found["head"]] = body
        elif found["token"] and body is not None:
            body.append(found["token"])
        elif found.lastgroup:
            line = text.count("\n", 0, found.start()) + 1
            raise GrammarError(
                f"the grammar has an unexpected {found[0][:20]!r} on line {line}; rules are `name ::= ...`"
            )
    return bodies


def _counts(quantifier: str) -> tuple[int, int | None]:
    """The fewest and most matches that `*`, `+`, `?`, `{n}`, `{n,}` or `{n,m}` allows."""
    if quantifier in _QUANTIFIERS:
        return _QUANTIFIERS[quantifier]
    counts = quantifier[1:-1].split(",")
    return int(counts[0]), int(counts[-1]) if counts[-1].strip() else None


def _parse_class(inside: str) -> Expression:
    """A character class, from what stands between its brackets."""
    pairs = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", inside.removeprefix("^"), re.DOTALL)
    ranges = [(ord(_unescape(low)), ord(_unescape(high or low))) for low, high in pairs]
    if any(low > high for low, high in ranges):
        raise GrammarError(f"the grammar's class [{inside[:40]}] has a range that runs backwards")
    return character_class(ranges, negated=inside.startswith("^"))


def _unescape(written: str) -> str:
    """The character that one match of `_CHARACTER` stands for."""
    if len(written) == 1:
        return written
    if len(written) > 2:
        return chr(int(written[2:], 16))
    letter = written[1]
    if letter.isalnum() and letter not in _ESCAPES:
        raise GrammarError(f"the grammar has the unknown escape {written}")
    return _ESCAPES.get(letter, letter)
