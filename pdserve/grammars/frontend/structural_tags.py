"""The `format` language of structural tags: its fields, and what each format means as an Expression."""

import re
from itertools import pairwise
from typing import Annotated, Any

import msgspec

from pdserve.grammars import ir as e
from pdserve.grammars.frontend.ebnf import parse_ebnf
from pdserve.grammars.frontend.json_schema import simplify
from pdserve.grammars.frontend.regexes import parse_regex
from pdserve.grammars.interface import GrammarError
from pdserve.grammars.vocabulary import Vocabulary

Word = Annotated[str, msgspec.Meta(min_length=1)]


class Node(msgspec.Struct, tag=lambda name: re.sub("(?<=.)(?=[A-Z])", "_", name).lower()):
    pass


class ConstString(Node):
    value: str


class JsonSchema(Node):
    json_schema: dict[str, Any] | bool
    style: str = "json"
    excludes: list[str] = []


class AnyText(Node):
    excludes: list[Word] = []
    max_tokens: int | None = None
    max_chars: int | None = None


class Token(Node):
    token: int | str


class Cut(Node):
    """Our own addition: a place where the text so far can be read in only one way."""


class Grammar(Node):
    grammar: str
    syntax: str | None = None


class Regex(Node):
    pattern: str


class Sequence(Node):
    elements: "list[Format]"


class Or(Node):
    elements: "list[Format]"


class Optional(Node):
    content: "Format"


class Plus(Node):
    content: "Format"


class Star(Node):
    content: "Format"


class Repeat(Node):
    min: int
    max: int
    content: "Format"


class Tag(Node):
    begin: str | Token
    content: "Format"
    end: str | list[str] | Token


class TriggeredTags(Node):
    triggers: list[Word]
    tags: list[Tag]
    at_least_one: bool = False
    stop_after_first: bool = False
    excludes: list[Word] = []


class TagsWithSeparator(Node):
    tags: list[Tag]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


Leaf = ConstString | JsonSchema | AnyText | Token | Cut | Grammar | Regex
Format = Leaf | Sequence | Or | Optional | Plus | Star | Repeat | Tag | TriggeredTags | TagsWithSeparator
_DECODER = msgspec.json.Decoder(Format)


class SpecParser:
    """In a constant, tag or separator, a special token's spelling stands for it. It is allowed nowhere else."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._schemas: dict[bytes, e.JsonValue] = {}  # so that one which stands in several places is compiled once
        spellings = sorted(filter(None, vocabulary.special_tokens), key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    def parse(self, format_json: bytes) -> e.Expression:
        self._schemas.clear()
        try:
            return self._read(_DECODER.decode(format_json), [])
        except msgspec.ValidationError as error:
            raise GrammarError(f"the format is invalid or not supported: {error}") from None

    def _read(self, node: Format, ends: list[str]) -> e.Expression:
        """Free text stops at `ends`, those of the tag around it."""
        match node:
            case ConstString():
                return self._literal(node.value)
            case Token():
                return self._literal(self._spell(node))
            case Cut():
                return e.Cut()
            case JsonSchema():
                if node.style != "json" or node.excludes:
                    what = "excludes" if node.excludes else f"the style {node.style}"
                    raise GrammarError(f"json_schema with {what} is not supported")
                key = msgspec.json.encode(node.json_schema)
                if key not in self._schemas:
                    self._schemas[key] = e.JsonValue(simplify(node.json_schema))
                return self._schemas[key]
            case AnyText():
                if node.max_tokens is not None or node.max_chars is not None:
                    raise GrammarError("any_text with max_tokens or max_chars is not supported; use a regex")
                return e.FreeText(node.excludes + ends)
            case Grammar():
                guess = re.search(r"(?m)^\s*start\s*:", node.grammar) and not re.search(r"root\s*::=", node.grammar)
                return e.LarkGrammar(node.grammar) if node.syntax == "lark" or guess else parse_ebnf(node.grammar)
            case Regex():
                return parse_regex(node.pattern)
            case Sequence():
                return e.Concatenation([self._read(element, ends) for element in node.elements])
            case Or():
                return _choice([self._read(element, ends) for element in node.elements], "`or` needs an element")
            case Optional() | Plus() | Star():
                most = 1 if isinstance(node, Optional) else None
                return e.Repeat(self._read(node.content, ends), int(isinstance(node, Plus)), most)
            case Repeat():
                return e.Repeat(self._read(node.content, ends), node.min, None if node.max == -1 else node.max)
            case Tag():
                return e.Concatenation([self._literal(self._spell(node.begin)), self._after_begin(node, ends)])
            case TriggeredTags():
                return self._triggered(node, ends)
            case TagsWithSeparator():
                tag = _choice([self._read(tag, ends) for tag in node.tags], "tags_with_separator needs a tag")
                more = e.Repeat(e.Concatenation([self._literal(node.separator), tag]), 0, None)
                return e.Repeat(
                    tag if node.stop_after_first else e.Concatenation([tag, more]), int(node.at_least_one), 1
                )

    def _after_begin(self, tag: Tag, outer: list[str]) -> e.Expression:
        ends = tag.end if isinstance(tag.end, list) else [self._spell(tag.end)]
        end = _choice([self._literal(end) for end in ends], "a tag needs an end, which may be an empty string")
        return e.Concatenation([self._read(tag.content, [end for end in ends if end] or outer), end])

    def _triggered(self, node: TriggeredTags, ends: list[str]) -> e.Expression:
        groups: dict[str, list[e.Expression]] = {}
        for tag in node.tags:
            begin = self._spell(tag.begin)
            length = min((len(trigger) for trigger in node.triggers if begin.startswith(trigger)), default=0)
            if not length:
                raise GrammarError(f"the tag that begins with {begin[:60]!r} starts with none of the triggers")
            length = max([length, *(found.end() for found in self._special.finditer(begin) if found.start() < length)])
            rest = e.Concatenation([self._literal(begin[length:]), self._after_begin(tag, ends)])
            groups.setdefault(begin[:length], []).append(rest)
        cut = (
            [e.Cut()]
            if len(node.tags) > 4 and _are_distinct([*groups], [self._spell(t.begin) for t in node.tags])
            else []
        )
        tags: list[e.Expression] = [
            e.Concatenation([self._literal(trigger), *cut, e.Alternation(rests)]) for trigger, rests in groups.items()
        ]
        text = e.FreeText(node.triggers + node.excludes + ends)
        if not tags and not node.at_least_one:
            return text
        one = _choice(tags, "triggered_tags with at_least_one needs a tag")
        if node.stop_after_first:
            return one if node.at_least_one else e.Concatenation([text, e.Repeat(one, 0, 1)])
        calls = e.Repeat(e.Concatenation([one, text]), int(node.at_least_one), None)
        return calls if node.at_least_one else e.Concatenation([text, calls])

    def _literal(self, text: str) -> e.Expression:
        pieces = enumerate(self._special.split(text))
        special = self._vocabulary.special_tokens
        return e.Concatenation(
            [e.SpecialToken(special[piece]) if at % 2 else e.Literal(piece) for at, piece in pieces if piece]
        )

    def _spell(self, given: str | Token) -> str:
        token = given if isinstance(given, str) else given.token
        if isinstance(token, str):
            return token
        spelled = [spelling for spelling, index in self._vocabulary.special_tokens.items() if index == token]
        data = self._vocabulary.token_bytes[token] if 0 <= token < len(self._vocabulary.token_bytes) else b""
        if not spelled and (not data or data.decode(errors="ignore").encode() != data):
            raise GrammarError(f"token {token} is not in the vocabulary, or is only a part of a character")
        return spelled[0] if spelled else data.decode()


def _are_distinct(triggers: list[str], begins: list[str]) -> bool:
    """Then many tags can share the text before them, where each would otherwise need its own copy of it."""
    overlap = {trigger[0] for trigger in triggers} & {letter for trigger in triggers for letter in trigger[1:]}
    return not overlap and not any(after.startswith(before) for before, after in pairwise(sorted(begins)))


def _choice(parts: list[e.Expression], complaint: str) -> e.Expression:
    if not parts:
        raise GrammarError(complaint)
    return e.Alternation(parts)
