"""The default backend. It builds its automata as it goes, and each matcher has its own."""

import json
import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from pdserve.grammars import ir as e
from pdserve.grammars.backends import MAX_WHITESPACE, Library
from pdserve.grammars.interface import GrammarError, GrammarMatcher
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


class _TokenTable:
    """As TokenizerWrapper reads them. A first byte of 0xFF marks a token that no text matches."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        spellings = {token: spelling.encode() for spelling, token in vocabulary.special_tokens.items()}
        self.tokens = [
            data or b"\xff" + spellings.get(at, b"<[%d]>" % at) for at, data in enumerate(vocabulary.token_bytes)
        ]
        self.eos_token_id = vocabulary.eos_token_ids[0]

    def __call__(self, text: bytes) -> list[int]:
        return []


class LLGuidanceBackend(Library):
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = LLTokenizer(TokenizerWrapper(_TokenTable(vocabulary)), eos_token=vocabulary.eos_token_ids)
        self._mask_bytes = (len(vocabulary.token_bytes) + 31) // 32 * 4

    def translate(self, root: e.Expression, *, any_whitespace: bool) -> bytes:
        spacing: dict[str, object] = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        if any_whitespace:
            spacing = {"whitespace_pattern": rf"[ \n\r\t]{{1,{MAX_WHITESPACE}}}"}
        inner: list[dict[str, object]] = []

        def embed(node: e.JsonValue | e.LarkGrammar) -> str:
            name = f"g{len(inner)}"
            if isinstance(node, e.JsonValue):
                return "%json " + json.dumps(node.schema | {"x-guidance": spacing})
            inner.append({"name": name, "lark_grammar": node.text})
            return f"@{name}"

        outer = {"lark_grammar": _OPTIONS + LarkWriter(embed, any_whitespace=any_whitespace).write(root)}
        return json.dumps({"grammars": [outer, *inner]}).encode()

    def load(self, source: bytes) -> GrammarMatcher:
        matcher = _LLGuidanceMatcher(
            LLMatcher(self._tokenizer, source.decode(), log_level=0, limits=_LIMITS), self._mask_bytes
        )
        matcher.next_token_mask()  # every copy inherits the lexer states that this builds
        return matcher


class _LLGuidanceMatcher(GrammarMatcher):
    def __init__(self, inner: LLMatcher, mask_bytes: int) -> None:
        self._inner, self._mask_bytes = inner, mask_bytes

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
        """The later lines quote our translation, which the client has never seen."""
        lines = self._inner.get_error().splitlines()
        if lines[:1] == ["NoExtensionBias"]:
            return GrammarError("the grammar allows nothing here, not even the end")
        reasons = [line for line in lines[1:] if line.startswith("error: ")]
        return GrammarError(re.sub(r"^at \d+\(\d+\): ", "", " ".join(lines[:1] + reasons))[:300])
