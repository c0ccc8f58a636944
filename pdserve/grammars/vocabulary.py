"""The bytes that each token adds to an answer, which is all that a grammar needs of a tokenizer."""

import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import msgspec

from pdserve.errors import RequestError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level BPE writes a visible byte as itself, and the others in order from U+0100 on.
BYTE_LEVEL_ALPHABET = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


class Vocabulary(msgspec.Struct, frozen=True):
    token_bytes: list[bytes]  # one for each logit; empty for a token that is special, ends the text or does not exist
    special_tokens: dict[str, int]  # by spelling
    eos_token_ids: list[int]

    @staticmethod
    def from_tokenizer(hf_tokenizer: "PreTrainedTokenizerFast", size: int, end_of_text: set[int]) -> "Vocabulary":
        ends = sorted(token for token in end_of_text if 0 <= token < size)
        if not ends:
            raise RequestError("structured output needs an end-of-text token, and this model names none")
        inner = hf_tokenizer.backend_tokenizer
        added = inner.get_added_tokens_decoder()
        special = {token.content: index for index, token in added.items() if token.special and index < size}
        silent = {*special.values(), *ends}
        spell = _speller(msgspec.json.decode(inner.decoder.__getstate__()) if inner.decoder else {"type": "none"})
        words = ("" if index in silent else inner.id_to_token(index) or "" for index in range(size))
        return Vocabulary([spell(word) for word in words], special, ends)


def _speller(decoder: dict[str, Any]) -> Callable[[str], bytes]:
    """Steps that only trim the start of a text are left out, since an answer continues its prompt."""
    steps = list(_steps(decoder))
    kinds = {step["type"] for step in steps}
    for at, step in enumerate(steps):
        if not _is_token_by_token(step, fused=any(before["type"] == "Fuse" for before in steps[:at])):
            raise RequestError(
                f"structured output does not support this model's tokenizer, whose decoder has this {step['type']} step"
            )
    swaps = [(step["replacement"], " ") for step in steps if step["type"] == "Metaspace"]
    swaps += [(step["pattern"]["String"], step["content"]) for step in steps if step["type"] == "Replace"]

    def spell(word: str) -> bytes:
        for old, new in swaps:
            word = word.replace(old, new)
        if "ByteFallback" in kinds and (byte := _BYTE_TOKEN.fullmatch(word)):
            return bytes.fromhex(byte[1])
        if "ByteLevel" in kinds and BYTE_LEVEL_ALPHABET.keys() >= set(word):
            return bytes(map(BYTE_LEVEL_ALPHABET.__getitem__, word))
        return word.encode()

    return spell


def _is_token_by_token(step: dict[str, Any], *, fused: bool) -> bool:
    """Whether each token adds the same bytes wherever it stands, after the start of a text."""
    match step["type"]:
        case "Strip":
            return fused and not step["stop"]
        case "Replace":
            return "String" in step["pattern"] and (not fused or len(step["pattern"]["String"]) == 1)
    return step["type"] in ("ByteLevel", "ByteFallback", "Metaspace", "Fuse")


def _steps(decoder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if decoder["type"] == "Sequence":
        for step in decoder["decoders"]:
            yield from _steps(step)
    else:
        yield decoder
