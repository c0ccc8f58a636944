"""The backend of the extra `xgrammar`. A grammar's matchers share the masks that any of them has worked out."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import xgrammar

from pdserve.grammars import ir
from pdserve.grammars.errors import GrammarError
from pdserve.grammars.interface import GrammarBackend, GrammarMatcher
from pdserve.grammars.vocabulary import Vocabulary
from pdserve.grammars.xgrammar.ebnf_writer import EbnfWriter

MAX_MASK_SECONDS = 2.0  # of CPU time; xgrammar has no limit of its own on an ambiguous grammar

# A token without bytes is never allowed, so special tokens get these, which no text matches: no character holds 0xFF,
# and free text, which xgrammar matches by the byte, is told to exclude NUL.
_UNMATCHED = b"\xff\x00" * 8


class XGrammarBackend(GrammarBackend):
    """Its source is EBNF. The library never hears of the end-of-text tokens, which the matcher handles itself."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._mask_words = (len(vocabulary.token_bytes) + 31) // 32
        tokens = vocabulary.token_bytes + [b""] * (self._mask_words * 32 - len(vocabulary.token_bytes))
        for token in vocabulary.special_tokens.values():
            tokens[token] = _UNMATCHED
        # A tag may end with an end-of-text token, which it could not if xgrammar knew those. It gets a spare one.
        self._tokenizer_info = xgrammar.TokenizerInfo([*tokens, b"end"], stop_token_ids=len(tokens))
        self._eos_token_ids = vocabulary.eos_token_ids

    def translate(self, root: ir.Expression, *, any_whitespace: bool) -> bytes:
        with _as_grammar_errors():
            return EbnfWriter(self._tokenizer_info, any_whitespace).write(root).encode()

    def load(self, source: bytes) -> GrammarMatcher:
        # Working every mask out in advance takes seconds and tens of MB, most of it for places that are never reached.
        compiler = xgrammar.GrammarCompiler(self._tokenizer_info, max_threads=1, enable_dynamic_compilation=True)
        with _as_grammar_errors():
            inner = xgrammar.GrammarMatcher(compiler.compile_grammar(source.decode()))
        return _XGrammarMatcher(inner, self._mask_words, self._eos_token_ids, ended=False)


@contextmanager
def _as_grammar_errors() -> Iterator[None]:
    """Turns the library's errors into ours, without their time and source line."""
    try:
        yield
    except RecursionError:
        raise
    except RuntimeError as error:
        message = re.sub(r"^\[.*?\] \S+: ", "", str(error))
        raise GrammarError(message.partition("\n")[0][:300]) from None


class _XGrammarMatcher(GrammarMatcher):
    def __init__(self, inner: xgrammar.GrammarMatcher, mask_words: int, eos_token_ids: list[int], ended: bool) -> None:
        self._inner = inner
        self._mask_words = mask_words
        self._eos_token_ids = eos_token_ids
        self._ended = ended  # it has accepted an end-of-text token, so only further ones may follow
        self._bitmask = np.zeros(mask_words + 1, np.int32)  # the last word holds only the spare end of text

    def copy(self) -> GrammarMatcher:
        return _XGrammarMatcher(self._inner.fork(), self._mask_words, self._eos_token_ids, self._ended)

    def accept_token(self, token: int) -> None:
        if token in self._eos_token_ids and self._inner.is_completed():
            self._ended = True
        elif self._ended or not self._inner.accept_token(token):
            raise GrammarError(f"the grammar does not allow token {token} here")

    def next_token_mask(self) -> bytes:
        mask = bytearray(4 * self._mask_words) if self._ended else self._library_mask()
        if self._ended or self._inner.is_completed():
            for token in self._eos_token_ids:
                mask[token // 8] |= 1 << token % 8
        elif mask == bytes(len(mask)):
            raise GrammarError("the grammar allows nothing here, not even the end")
        return bytes(mask)

    def _library_mask(self) -> bytearray:
        started_at = time.thread_time()
        self._inner.fill_next_token_bitmask(self._bitmask)
        if time.thread_time() - started_at > MAX_MASK_SECONDS:
            raise GrammarError(f"the grammar is too ambiguous: one token took over {MAX_MASK_SECONDS:g} s")
        return bytearray(self._bitmask[:-1].data)
