"""The llguidance backend. The library builds its automata as it goes, and each matcher has its own."""

import json
import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from pdserve.grammars import ir
from pdserve.grammars.errors import GrammarError
from pdserve.grammars.interface import MAX_WHITESPACE, GrammarBackend, GrammarMatcher
from pdserve.grammars.llguidance.lark_writer import LarkWriter
from pdserve.grammars.vocabulary import Vocabulary

# Forcing would allow only the tokenizer's own split of a fixed text, and call back into Python to find it.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# `consume_token` keeps the GIL, but does no more than the mask before it, which step_max_items holds to milliseconds.
_LIMITS = LLParserLimits(
    verbose_errors=False,
    max_lexer_states=100_000,
    max_items_in_row=10_000,
    step_max_items=100_000,
    step_lexer_fuel=1_000_000,
)
_FREE_SPACING = {"whitespace_pattern": rf"[ \n\r\t]{{1,{MAX_WHITESPACE}}}"}
_FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class _TokenTable:
    """A vocabulary as TokenizerWrapper reads it. A first byte of 0xFF marks a token that no text matches."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        spellings = {token: spelling.encode() for spelling, token in vocabulary.special_tokens.items()}
        self.tokens = [
            data or b"\xff" + spellings.get(token, b"<[%d]>" % token)
            for token, data in enumerate(vocabulary.token_bytes)
        ]
        self.eos_token_id = vocabulary.eos_token_ids[0]

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes nothing: only forcing would need it."""
        return []


class LLGuidanceBackend(GrammarBackend):
    """Its source is JSON: our grammar in Lark, and then those of the client's Lark that it refers to."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = LLTokenizer(TokenizerWrapper(_TokenTable(vocabulary)), eos_token=vocabulary.eos_token_ids)
        self._mask_bytes = (len(vocabulary.token_bytes) + 31) // 32 * 4

    def translate(self, root: ir.Expression, *, any_whitespace: bool) -> bytes:
        subgrammars: list[dict[str, object]] = []

        def embed(node: ir.JsonValue | ir.LarkGrammar) -> str:
            if isinstance(node, ir.JsonValue):
                spacing = _FREE_SPACING if any_whitespace else _FIXED_SPACING
                return "%json " + json.dumps(node.schema | {"x-guidance": spacing})
            name = f"g{len(subgrammars)}"
            subgrammars.append({"name": name, "lark_grammar": node.text})
            return f"@{name}"

        lark = LarkWriter(embed, any_whitespace=any_whitespace).write(root)
        return json.dumps({"grammars": [{"lark_grammar": _OPTIONS + lark}, *subgrammars]}).encode()

    def load(self, source: bytes) -> GrammarMatcher:
        inner = LLMatcher(self._tokenizer, source.decode(), log_level=0, limits=_LIMITS)
        matcher = _LLGuidanceMatcher(inner, self._mask_bytes)
        matcher.next_token_mask()  # every copy inherits the lexer states that this builds
        return matcher


class _LLGuidanceMatcher(GrammarMatcher):
    def __init__(self, inner: LLMatcher, mask_bytes: int) -> None:
        self._inner = inner
        self._mask_bytes = mask_bytes

    def copy(self) -> GrammarMatcher:
        return _LLGuidanceMatcher(self._inner.deep_copy(), self._mask_bytes)

    def accept_token(self, token: int) -> None:
        if not self._inner.consume_token(token):
            raise self._error()

    def next_token_mask(self) -> bytes:
        mask = self._inner.compute_bitmask()
        if self._inner.is_error():
            raise self._error()
        return mask[: self._mask_bytes]

    def _error(self) -> GrammarError:
        """The library's error, without the lines that quote our translation, which the client has never seen."""
        lines = self._inner.get_error().splitlines()
        if lines[:1] == ["NoExtensionBias"]:
            return GrammarError("the grammar allows nothing here, not even the end")
        reasons = [line for line in lines[1:] if line.startswith("error: ")]
        message = " ".join(lines[:1] + reasons)
        return GrammarError(re.sub(r"^at \d+\(\d+\): ", "", message)[:300])
