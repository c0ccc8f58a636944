"""The `format` language of structural tags: its fields, and what each format means as an expression."""

import re
from itertools import pairwise
from typing import Annotated, Any

import msgspec

from pdserve.grammars import ir
from pdserve.grammars.errors import GrammarError
from pdserve.grammars.frontend.ebnf import parse_ebnf
from pdserve.grammars.frontend.json_schema import simplify
from pdserve.grammars.frontend.key_values import KeyValuesSpec, key_value_rules
from pdserve.grammars.frontend.regexes import parse_regex
from pdserve.grammars.vocabulary import Vocabulary

NonEmpty = Annotated[str, msgspec.Meta(min_length=1)]

MAX_TAGS_WITHOUT_BOUNDARY = 4


class ConstStringSpec(msgspec.Struct, tag="const_string"):
    value: str


class JsonSchemaSpec(msgspec.Struct, tag="json_schema"):
    json_schema: dict[str, Any] | bool
    style: str = "json"
    excludes: list[str] = []
    key_values: KeyValuesSpec | None = None  # our own addition: the object is written in this way, and not as JSON


class AnyTextSpec(msgspec.Struct, tag="any_text"):
    excludes: list[NonEmpty] = []
    max_tokens: int | None = None
    max_chars: int | None = None


class TokenSpec(msgspec.Struct, tag="token"):
    token: int | str


class LexemeBoundarySpec(msgspec.Struct, tag="cut"):
    """Our own addition: a place where the text so far can be read in only one way."""


class RulesSpec(msgspec.Struct, tag="grammar"):
    """A grammar in EBNF or Lark."""

    grammar: str
    syntax: str | None = None


class RegexSpec(msgspec.Struct, tag="regex"):
    pattern: str


class SequenceSpec(msgspec.Struct, tag="sequence"):
    elements: "list[AnySpec]"


class OrSpec(msgspec.Struct, tag="or"):
    elements: "list[AnySpec]"


class OptionalSpec(msgspec.Struct, tag="optional"):
    content: "AnySpec"


class PlusSpec(msgspec.Struct, tag="plus"):
    content: "AnySpec"


class StarSpec(msgspec.Struct, tag="star"):
    content: "AnySpec"


class RepeatSpec(msgspec.Struct, tag="repeat"):
    min: int
    max: int  # -1 is no limit
    content: "AnySpec"


class TagSpec(msgspec.Struct, tag="tag"):
    begin: str | TokenSpec
    content: "AnySpec"
    end: str | list[str] | TokenSpec


class TriggeredTagsSpec(msgspec.Struct, tag="triggered_tags"):
    """Free text, in which each trigger commits the model to one of the tags that begin with it."""

    triggers: list[NonEmpty]
    tags: list[TagSpec]
    at_least_one: bool = False
    stop_after_first: bool = False
    excludes: list[NonEmpty] = []


class TagsWithSeparatorSpec(msgspec.Struct, tag="tags_with_separator"):
    tags: list[TagSpec]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


_LeafSpec = ConstStringSpec | JsonSchemaSpec | AnyTextSpec | TokenSpec | LexemeBoundarySpec | RulesSpec | RegexSpec
_CombiningSpec = SequenceSpec | OrSpec | OptionalSpec | PlusSpec | StarSpec | RepeatSpec
AnySpec = _LeafSpec | _CombiningSpec | TagSpec | TriggeredTagsSpec | TagsWithSeparatorSpec
_DECODER = msgspec.json.Decoder(AnySpec)


class SpecParser:
    """Parses grammar specs for one vocabulary.

    In a constant, tag or separator, a special token's spelling stands for that token. It is allowed nowhere else.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._schemas: dict[bytes, ir.Expression] = {}  # so that one which stands in several places is compiled once
        spellings = sorted(filter(None, vocabulary.special_tokens), key=len, reverse=True)
        self._special_token = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    def parse(self, spec_json: bytes) -> ir.Expression:
        """The expression for a GrammarSpec, which is given as JSON."""
        self._schemas.clear()
        try:
            return self._expression(_DECODER.decode(spec_json), [])
        except msgspec.ValidationError as error:
            raise GrammarError(f"the format is invalid or not supported: {error}") from None

    def _expression(self, spec: AnySpec, ends: list[str]) -> ir.Expression:
        """Free text in `spec` stops at `ends`, those of the tag around it."""
        match spec:
            case ConstStringSpec():
                return self._literal(spec.value)
            case TokenSpec():
                return self._literal(self._spelling(spec))
            case LexemeBoundarySpec():
                return ir.LexemeBoundary()
            case JsonSchemaSpec():
                return self._json_value(spec)
            case AnyTextSpec():
                if spec.max_tokens is not None or spec.max_chars is not None:
                    raise GrammarError("any_text with max_tokens or max_chars is not supported; use a regex")
                return ir.FreeText(spec.excludes + ends)
            case RulesSpec():
                is_lark = spec.syntax == "lark" or _looks_like_lark(spec.grammar)
                return ir.LarkGrammar(spec.grammar) if is_lark else parse_ebnf(spec.grammar)
            case RegexSpec():
                return parse_regex(spec.pattern)
            case SequenceSpec():
                return ir.Concatenation([self._expression(element, ends) for element in spec.elements])
            case OrSpec():
                return _one_of([self._expression(element, ends) for element in spec.elements], "`or` needs an element")
            case OptionalSpec():
                return ir.optional(self._expression(spec.content, ends))
            case PlusSpec():
                return ir.Repeat(self._expression(spec.content, ends), 1, None)
            case StarSpec():
                return ir.Repeat(self._expression(spec.content, ends), 0, None)
            case RepeatSpec():
                return ir.Repeat(self._expression(spec.content, ends), spec.min, None if spec.max == -1 else spec.max)
            case TagSpec():
                return ir.Concatenation([self._literal(self._spelling(spec.begin)), self._content_and_end(spec, ends)])
            case TriggeredTagsSpec():
                return self._triggered_tags(spec, ends)
            case TagsWithSeparatorSpec():
                return self._tags_with_separator(spec, ends)

    def _json_value(self, spec: JsonSchemaSpec) -> ir.Expression:
        if spec.style != "json" or spec.excludes:
            what = "excludes" if spec.excludes else f"the style {spec.style}"
            raise GrammarError(f"json_schema with {what} is not supported")
        key = msgspec.json.encode(spec)
        if key not in self._schemas:
            schema = simplify(spec.json_schema)
            if spec.key_values:
                self._schemas[key] = key_value_rules(schema, spec.key_values, self._literal)
            else:
                self._schemas[key] = ir.JsonValue(schema)
        return self._schemas[key]

    def _content_and_end(self, tag: TagSpec, outer_ends: list[str]) -> ir.Expression:
        """A tag after its `begin`. With an empty end, its free text stops where that of the tag around it would."""
        ends = tag.end if isinstance(tag.end, list) else [self._spelling(tag.end)]
        any_end = _one_of([self._literal(end) for end in ends], "a tag needs an end, which may be an empty string")
        content = self._expression(tag.content, [end for end in ends if end] or outer_ends)
        return ir.Concatenation([content, any_end])

    def _tags_with_separator(self, spec: TagsWithSeparatorSpec, ends: list[str]) -> ir.Expression:
        any_tag = _one_of([self._expression(tag, ends) for tag in spec.tags], "tags_with_separator needs a tag")
        if spec.stop_after_first:
            return ir.optional(any_tag, required=spec.at_least_one)
        further_tags = ir.Repeat(ir.Concatenation([self._literal(spec.separator), any_tag]), 0, None)
        return ir.optional(ir.Concatenation([any_tag, further_tags]), required=spec.at_least_one)

    def _triggered_tags(self, spec: TriggeredTagsSpec, ends: list[str]) -> ir.Expression:
        """Text and tags by turns. With `at_least_one`, a tag comes first."""
        tags = self._tags_by_trigger(spec, ends)
        text = ir.FreeText(spec.triggers + spec.excludes + ends)
        if not tags and not spec.at_least_one:
            return text
        any_tag = _one_of(tags, "triggered_tags with at_least_one needs a tag")
        if spec.stop_after_first:
            return any_tag if spec.at_least_one else ir.Concatenation([text, ir.optional(any_tag)])
        tag_and_text = ir.Concatenation([any_tag, text])
        if spec.at_least_one:
            return ir.Repeat(tag_and_text, 1, None)
        return ir.Concatenation([text, ir.Repeat(tag_and_text, 0, None)])

    def _tags_by_trigger(self, spec: TriggeredTagsSpec, ends: list[str]) -> list[ir.Expression]:
        """For each trigger, that trigger and then the rest of any of its tags."""
        rests: dict[str, list[ir.Expression]] = {}
        begins = []
        for tag in spec.tags:
            begin = self._spelling(tag.begin)
            length = min((len(trigger) for trigger in spec.triggers if begin.startswith(trigger)), default=0)
            if not length:
                raise GrammarError(f"the tag that begins with {begin[:60]!r} starts with none of the triggers")
            # A trigger that ends inside a special token takes the whole of it.
            token_ends = [found.end() for found in self._special_token.finditer(begin) if found.start() < length]
            length = max([length, *token_ends])
            rest = ir.Concatenation([self._literal(begin[length:]), self._content_and_end(tag, ends)])
            rests.setdefault(begin[:length], []).append(rest)
            begins.append(begin)
        # After a boundary, many tags share the text before them, where each would otherwise need its own copy of it.
        has_boundary = len(begins) > MAX_TAGS_WITHOUT_BOUNDARY and _are_unambiguous(list(rests), begins)
        boundary = [ir.LexemeBoundary()] if has_boundary else []
        return [
            ir.Concatenation([self._literal(trigger), *boundary, ir.Alternation(rests[trigger])]) for trigger in rests
        ]

    def _literal(self, text: str) -> ir.Expression:
        """A fixed text, with the special tokens that it spells."""
        parts: list[ir.Expression] = []
        for index, piece in enumerate(self._special_token.split(text)):  # text and special tokens alternate
            if index % 2:
                parts.append(ir.SpecialToken(self._vocabulary.special_tokens[piece]))
            elif piece:
                parts.append(ir.Literal(piece))
        return ir.Concatenation(parts)

    def _spelling(self, given: str | TokenSpec) -> str:
        """The text of a marker that may be given as a token's id."""
        token = given if isinstance(given, str) else given.token
        if isinstance(token, str):
            return token
        for spelling, token_id in self._vocabulary.special_tokens.items():
            if token_id == token:
                return spelling
        token_bytes = self._vocabulary.token_bytes
        data = token_bytes[token] if 0 <= token < len(token_bytes) else b""
        if not data or data.decode(errors="ignore").encode() != data:
            raise GrammarError(f"token {token} is not in the vocabulary, or is only a part of a character")
        return data.decode()


def _looks_like_lark(grammar: str) -> bool:
    return bool(re.search(r"(?m)^\s*start\s*:", grammar)) and not re.search(r"root\s*::=", grammar)


def _are_unambiguous(triggers: list[str], begins: list[str]) -> bool:
    """Whether it is certain that no trigger can start inside another, and no tag's `begin` is a prefix of another's."""
    initials = {trigger[0] for trigger in triggers}
    later_letters = {letter for trigger in triggers for letter in trigger[1:]}
    has_prefix = any(after.startswith(before) for before, after in pairwise(sorted(begins)))
    return initials.isdisjoint(later_letters) and not has_prefix


def _one_of(parts: list[ir.Expression], error_if_empty: str) -> ir.Expression:
    if not parts:
        raise GrammarError(error_if_empty)
    return ir.Alternation(parts)
