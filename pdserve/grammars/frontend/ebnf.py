"""A grammar in the EBNF of llama.cpp and xgrammar (`root ::= ...`) as an Expression."""

import re

from pdserve.grammars.interface import GrammarError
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

_WORD = re.compile(
    r"""\s+ | \#[^\n]* | (?P<head>[\w-]+)\s*::= | (?P<word>[\w-]+ | "(?:[^"\\]|\\.)*" | \[(?:[^\]\\]|\\.)*\]
    | \{\s*\d{1,20}\s*(?:,\s*\d{0,20}\s*)?\} | [()|*+?.]) | (?P<stray>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|\\.|."
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse_ebnf(text: str) -> Expression:
    bodies = _split(text)
    rules: dict[str, Expression] = {}
    unfinished: dict[str, RuleReference] = {}

    def rule(name: str) -> Expression:
        if name not in bodies:
            raise GrammarError(f"the grammar has no rule named {name}")
        if name in unfinished:
            return unfinished[name]
        if name not in rules:
            unfinished[name], words = RuleReference(Literal("")), bodies[name][::-1]
            rules[name] = choice(words, name)
            unfinished.pop(name).rule = rules[name]
            if words:
                raise GrammarError(f"the grammar's rule {name} has a ) too many")
        return rules[name]

    def choice(words: list[str], name: str) -> Expression:
        branches: list[list[Expression]] = [[]]
        while words and words[-1] != ")":
            word, parts = words.pop(), branches[-1]
            if word == "|":
                branches.append([])
            elif word == "(":
                parts.append(choice(words, name))
                if not words:
                    raise GrammarError(f"the grammar's rule {name} lacks a )")
                words.pop()
            elif word[0] in "*+?{":
                if not parts:
                    raise GrammarError(f"the grammar's rule {name} has {word} with nothing to repeat")
                parts.append(Repeat(parts.pop(), *_counts(word)))
            elif word[0] == '"':
                parts.append(Literal("".join(map(_unescape, re.findall(_CHARACTER, word[1:-1], re.DOTALL)))))
            elif word[0] in "[.":
                parts.append(_class("^" if word == "." else word[1:-1]))
            else:
                parts.append(rule(word))
        options = [parts[0] if len(parts) == 1 else Concatenation(parts) for parts in branches]
        return options[0] if len(options) == 1 else Alternation(options)

    root = rule("root")
    _check_that_all_end(rules)
    return root


def _check_that_all_end(rules: dict[str, Expression]) -> None:
    ending: set[Expression] = set()

    def ends(node: Expression) -> bool:
        return node in ending if node in named else ends_inside(node)

    def ends_inside(node: Expression) -> bool:
        if isinstance(node, RuleReference):
            return node.rule in ending
        if isinstance(node, Repeat) and node.min_count == 0:
            return True
        return (any if isinstance(node, Alternation) else all)(map(ends, parts_of(node)))

    named = set(rules.values())
    while endless := [name for name, node in rules.items() if node not in ending]:
        before = len(ending)
        for name in endless:
            if ends_inside(rules[name]):
                ending.add(rules[name])
        if len(ending) == before:
            raise GrammarError(f"the grammar's rule {endless[0]} can never end")


def _split(text: str) -> dict[str, list[str]]:
    bodies: dict[str, list[str]] = {}
    body = None
    for found in _WORD.finditer(text.removeprefix("\ufeff")):
        if found["head"] in bodies:
            raise GrammarError(f"the grammar defines {found['head']} twice")
        if found["head"]:
            body = bodies[found["head"]] = []
        elif found["word"] and body is not None:
            body.append(found["word"])
        elif found.lastgroup:
            line = text.count("\n", 0, found.start()) + 1
            raise GrammarError(
                f"the grammar has an unexpected {found[0][:20]!r} on line {line}; rules are `name ::= ...`"
            )
    return bodies


def _counts(word: str) -> tuple[int, int | None]:
    if word in _COUNTS:
        return _COUNTS[word]
    counts = word[1:-1].split(",")
    return int(counts[0]), int(counts[-1]) if counts[-1].strip() else None


def _class(inside: str) -> Expression:
    pairs = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", inside.removeprefix("^"), re.DOTALL)
    ranges = [(ord(_unescape(low)), ord(_unescape(high or low))) for low, high in pairs]
    if any(low > high for low, high in ranges):
        raise GrammarError(f"the grammar's class [{inside[:40]}] has a range that runs backwards")
    return character_class(ranges, negated=inside.startswith("^"))


def _unescape(written: str) -> str:
    if len(written) > 2:
        return chr(int(written[2:], 16))
    if len(written) == 2 and written[1].isalnum() and written[1] not in _ESCAPES:
        raise GrammarError(f"the grammar has the unknown escape {written}")
    return _ESCAPES.get(written[1], written[1]) if len(written) == 2 else written
