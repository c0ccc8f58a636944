"""The backend of the extra `xgrammar`. A grammar's matchers share the masks that any of them has worked out."""

import itertools
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import xgrammar

from pdserve.grammars import ir as e
from pdserve.grammars.backends import Library
from pdserve.grammars.interface import GrammarError, GrammarMatcher
from pdserve.grammars.ir import format_literal, format_ranges, format_repeat
from pdserve.grammars.vocabulary import Vocabulary
from pdserve.grammars.xgrammar.json_rules import json_rules

MAX_MASK_SECONDS = 2.0  # of CPU; xgrammar has no limit of its own on an ambiguous grammar

# A token without bytes is never allowed, so special tokens get these, which no text matches: no character holds 0xFF,
# and free text, which xgrammar matches by the byte, is told to exclude NUL.
_UNMATCHED = b"\xff\x00" * 8


class XGrammarBackend(Library):
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._words = (len(vocabulary.token_bytes) + 31) // 32
        tokens = vocabulary.token_bytes + [b""] * (self._words * 32 - len(vocabulary.token_bytes))
        for token in vocabulary.special_tokens.values():
            tokens[token] = _UNMATCHED
        # A tag may end with an end-of-text token, which it could not if xgrammar knew those. It gets a spare one.
        self._info = xgrammar.TokenizerInfo([*tokens, b"end"], stop_token_ids=len(tokens))
        self._ends = vocabulary.eos_token_ids

    def translate(self, root: e.Expression, *, any_whitespace: bool) -> bytes:
        with _reporting():
            return _EbnfWriter(self._info, any_whitespace).write(root).encode()

    def load(self, source: bytes) -> GrammarMatcher:
        # Working every mask out in advance takes seconds and tens of MB, most of it for places that are never reached.
        compiler = xgrammar.GrammarCompiler(self._info, max_threads=1, enable_dynamic_compilation=True)
        with _reporting():
            inner = xgrammar.GrammarMatcher(compiler.compile_grammar(source.decode()))
        return _XGrammarMatcher(inner, self._words, self._ends, False)


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise
    except RuntimeError as error:
        raise GrammarError(re.sub(r"^\[.*?\] \S+: ", "", str(error)).partition("\n")[0][:300]) from None


class _EbnfWriter:
    """Short parts are written in place: a token that crosses the end of a rule is checked anew for every mask."""

    def __init__(self, info: xgrammar.TokenizerInfo, any_whitespace: bool) -> None:
        self._info, self._any_whitespace = info, any_whitespace
        self._text = cache(self._write)
        self._numbers = itertools.count()
        self._rules: dict[str, str] = {}  # the name for each body
        self._lines: list[str] = []
        self._unwritten: list[tuple[str, e.Expression]] = []

    def write(self, root: e.Expression) -> str:
        self._unwritten.append(("root", root))
        while self._unwritten:
            name, node = self._unwritten.pop()
            self._lines.append(f"{name} ::= {self._text(node)}")
        return "\n".join(self._lines + [f"{name} ::= {body}" for body, name in self._rules.items()])

    def _write(self, node: e.Expression) -> str:
        match node:
            case e.Literal():
                return format_literal(node.text)
            case e.CharacterClass():  # it counts wide classes quickly only if they are negated
                wide = node.ranges[-1][1] == e.LAST_CHARACTER
                return f"[^{format_ranges(e.complement(node.ranges))}]" if wide else f"[{format_ranges(node.ranges)}]"
            case e.SpecialToken():
                return self._rule(f"Token({node.token})")
            case e.FreeText():
                excludes = ", ".join(map(format_literal, dict.fromkeys([*node.excludes, "\0"])))
                return self._rule(f"TagDispatch(excludes=({excludes}))")
            case e.RuleReference():
                self._unwritten.append((f"r{next(self._numbers)}", node.rule))
                return self._unwritten[-1][0]
            case e.LarkGrammar():
                return self._embed(xgrammar.Grammar.from_lark(node.text, tokenizer_info=self._info))
            case e.JsonValue():
                value = json_rules(node.schema, any_whitespace=self._any_whitespace)
                own = isinstance(value, e.JsonValue)
                return self._embed(xgrammar.Grammar.from_json_schema(node.schema)) if own else self._text(value)
            case e.Repeat(
                part=e.Alternation() as choice, max_count=None
            ):  # with a star, a mask can cost a thousand times more
                name, options = f"r{next(self._numbers)}", [self._text(part) for part in choice.parts]
                self._lines.append(f'{name} ::= "" | ' + " | ".join(f"{option} {name}" for option in options))
                body = f"{self._text(e.Repeat(choice, node.min_count, node.min_count))} {name}"
            case e.Repeat():
                body = format_repeat(self._text(node.part), node)
            case _:
                body = (" | " if isinstance(node, e.Alternation) else " ").join(map(self._text, e.parts_of(node)))
        if len(e.parts_of(node)) == 1 and not isinstance(node, e.Repeat):
            return body
        return '""' if not body else f"({body})" if len(body) < 1000 else self._rule(body)

    def _rule(self, body: str) -> str:
        return self._rules.setdefault(body, f"r{next(self._numbers)}")

    def _embed(self, grammar: xgrammar.Grammar) -> str:
        text, prefix = str(grammar), f"g{next(self._numbers)}_"
        names = set(re.findall(r"(?m)^[\w.-]+", text))
        words = r'"(?:[^"\\]|\\.)*"|\[(?:[^\]\\]|\\.)*\]|[\w.-]+'
        self._lines.append(re.sub(words, lambda word: prefix * (word[0] in names) + word[0], text))
        return f"{prefix}root"


class _XGrammarMatcher(GrammarMatcher):
    def __init__(self, inner: xgrammar.GrammarMatcher, words: int, ends: list[int], ended: bool) -> None:
        self._inner, self._ends, self._ended = inner, ends, ended
        self._mask = np.zeros(words + 1, np.int32)  # the last holds only the spare end of text

    def copy(self) -> GrammarMatcher:
        return _XGrammarMatcher(self._inner.fork(), len(self._mask) - 1, self._ends, self._ended)

    def accept_token(self, token: int) -> None:
        if token in self._ends and self._inner.is_completed():
            self._ended = True
        elif self._ended or not self._inner.accept_token(token):
            raise GrammarError(f"the grammar does not allow token {token} here")

    def next_token_mask(self) -> bytes:
        if not self._ended:
            start = time.thread_time()
            self._inner.fill_next_token_bitmask(self._mask)
            if time.thread_time() - start > MAX_MASK_SECONDS:
                raise GrammarError(f"the grammar is too ambiguous: one token took over {MAX_MASK_SECONDS:g} s")
        mask = bytearray(self._mask.nbytes - 4) if self._ended else bytearray(self._mask[:-1].data)
        if self._ended or self._inner.is_completed():
            for token in self._ends:
                mask[token // 8] |= 1 << token % 8
        elif mask == bytes(len(mask)):
            raise GrammarError("the grammar allows nothing here, not even the end")
        return bytes(mask)
