"""The bytes that each token adds to an answer, which is all that a grammar needs of a tokenizer."""

import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import msgspec

from pdserve.errors import RequestError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_VISIBLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHER_BYTES = sorted(set(range(256)) - set(_VISIBLE_BYTES))
# Byte-level BPE writes a visible byte as itself, and the others in order from U+0100 on.
BYTE_LEVEL_ALPHABET = {
    **{chr(byte): byte for byte in _VISIBLE_BYTES},
    **{chr(256 + index): byte for index, byte in enumerate(_OTHER_BYTES)},
}
_BYTE_FALLBACK_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")

_DecoderConfig = dict[str, Any]  # as in tokenizer.json


class Vocabulary(msgspec.Struct, frozen=True):
    """A tokenizer as plain data, for the sandbox and the engine process, which do not load transformers."""

    token_bytes: list[bytes]  # one for each logit; empty for a token that is special, ends the text or does not exist
    special_tokens: dict[str, int]  # by spelling
    eos_token_ids: list[int]

    @staticmethod
    def from_tokenizer(hf_tokenizer: "PreTrainedTokenizerFast", size: int, eos_token_ids: set[int]) -> "Vocabulary":
        """For a model with `size` logits. Raises RequestError where structured output cannot work."""
        usable_eos_ids = sorted(token for token in eos_token_ids if 0 <= token < size)
        if not usable_eos_ids:
            raise RequestError("structured output needs an end-of-text token, and this model names none")
        tokenizer = hf_tokenizer.backend_tokenizer
        added = tokenizer.get_added_tokens_decoder()
        special_tokens = {token.content: index for index, token in added.items() if token.special and index < size}
        without_text = {*special_tokens.values(), *usable_eos_ids}
        decoder = msgspec.json.decode(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {"type": "none"}
        to_bytes = _token_decoder(decoder)
        spellings = ("" if index in without_text else tokenizer.id_to_token(index) or "" for index in range(size))
        return Vocabulary([to_bytes(spelling) for spelling in spellings], special_tokens, usable_eos_ids)


def _token_decoder(decoder: _DecoderConfig) -> Callable[[str], bytes]:
    """A function from a token's spelling in the vocabulary to its bytes, as this decoder would have it.

    Steps that only trim the start of a text are left out, since an answer continues its prompt.
    """
    steps = list(_flattened(decoder))
    kinds: set[str] = set()
    for step in steps:
        if not _is_token_by_token(step, fused="Fuse" in kinds):
            raise RequestError(
                f"structured output does not support this model's tokenizer, whose decoder has this {step['type']} step"
            )
        kinds.add(step["type"])
    replacements = [(step["replacement"], " ") for step in steps if step["type"] == "Metaspace"]
    replacements += [(step["pattern"]["String"], step["content"]) for step in steps if step["type"] == "Replace"]

    def to_bytes(spelling: str) -> bytes:
        for old, new in replacements:
            spelling = spelling.replace(old, new)
        if "ByteFallback" in kinds and (byte := _BYTE_FALLBACK_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        if "ByteLevel" in kinds and BYTE_LEVEL_ALPHABET.keys() >= set(spelling):
            return bytes(map(BYTE_LEVEL_ALPHABET.__getitem__, spelling))
        return spelling.encode()

    return to_bytes


def _is_token_by_token(step: _DecoderConfig, *, fused: bool) -> bool:
    """Whether under this step each token adds the same bytes wherever it stands, after the start of a text.

    `fused` says that an earlier step has joined the tokens into one text.
    """
    match step["type"]:
        case "Strip":
            return fused and not step["stop"]
        case "Replace":
            return "String" in step["pattern"] and (not fused or len(step["pattern"]["String"]) == 1)
    return step["type"] in ("ByteLevel", "ByteFallback", "Metaspace", "Fuse")


def _flattened(decoder: _DecoderConfig) -> Iterator[_DecoderConfig]:
    """A decoder's steps, in order."""
    if decoder["type"] == "Sequence":
        for step in decoder["decoders"]:
            yield from _flattened(step)
    else:
        yield decoder
