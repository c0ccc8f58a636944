"""What a request asks of the sampler, and what it gets back."""

import math
import struct
from itertools import starmap
from typing import NamedTuple

import msgspec
import xxhash

MAX_PROMPT_LOGPROB_ROWS = 128
"""The most prompt tokens that one step scores. Each takes a row of logits."""

PACKED_LOGPROB = struct.Struct("<if")
"""A token and its logprob. A scored prompt token has one for itself, for each of the top and for each that is asked
for. They stay packed until they are written as JSON, since there may be millions. A bias is packed likewise."""


class SamplingParams(msgspec.Struct, frozen=True):
    max_new_tokens: int
    min_new_tokens: int = 0
    num_choices: int = 1
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] | bytes = b""  # pairs are packed at once; read `packed_bias`
    stop_token_ids: tuple[int, ...] = ()
    top_logprobs: int | None = None  # None: no logprobs at all
    logprob_ids: tuple[int, ...] = ()  # whose logprobs are wanted wherever the chosen token's is
    prompt_logprobs_from: int | None = (
        None  # the prompt's tokens from this position on, which is above 0, get logprobs too
    )
    grammar_key: bytes = b""  # its key

    def __post_init__(self) -> None:
        if not isinstance(self.logit_bias, bytes):
            msgspec.structs.force_setattr(self, "logit_bias", _pack(self.logit_bias))

    @property
    def packed_bias(self) -> bytes:
        """As `SCORE`s, so that a long one costs a copy wherever it goes, and no Python object for each entry."""
        return self.logit_bias if isinstance(self.logit_bias, bytes) else _pack(self.logit_bias)

    @property
    def has_penalties(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)

    def prompt_logprob_rows(self, prompt_length: int) -> range:
        """The positions whose logits score the prompt's next token."""
        return (
            range(0) if self.prompt_logprobs_from is None else range(self.prompt_logprobs_from - 1, prompt_length - 1)
        )

    @property
    def logprobs_per_token(self) -> int:
        return 1 + (self.top_logprobs or 0) + len(self.logprob_ids)


class SampleRequest(NamedTuple):
    """One token to be drawn."""

    row: int  # of the logits; a prompt's choices share one
    params: SamplingParams
    seed: int
    choice: int
    length: int
    prompt_length: int
    tokens: list[int]  # the `length` so far, where there are penalties. The last may be known to the device alone.
    mask: bytes = b""  # a bit for each token that its grammar allows


class PromptLogprobRequest(NamedTuple):
    """Prompt tokens to be scored."""

    row: int  # of the logits, for the first of them
    params: SamplingParams
    tokens: list[int]


class SampledToken(msgspec.Struct, frozen=True, array_like=True, gc=False):
    id: int  # negative where the logits allowed no draw
    logprob: float | None = None
    packed_top_logprobs: bytes = b""  # `SCORE`s of the likeliest tokens
    packed_requested_logprobs: bytes = b""  # and of `logprob_ids`

    @classmethod
    def unpack(cls, row: bytes, params: SamplingParams) -> "SampledToken":
        """From its row of `SCORE`s."""
        asked_start = (1 + (params.top_logprobs or 0)) * PACKED_LOGPROB.size
        token, logprob = PACKED_LOGPROB.unpack_from(row)
        return cls(token, logprob, row[PACKED_LOGPROB.size : asked_start], row[asked_start:])

    @property
    def top_logprobs(self) -> tuple[tuple[int, float], ...]:
        return tuple(PACKED_LOGPROB.iter_unpack(self.packed_top_logprobs))

    def is_within(self, vocab: int) -> bool:
        """Whether every token that it names is in a vocabulary of this size. Its scores must be whole."""
        ids = [self.id, *memoryview(self.packed_top_logprobs + self.packed_requested_logprobs).cast("i")[::2]]
        return 0 <= min(ids) <= max(ids) < vocab


def has_nan(scores: bytes) -> bool:
    """Whether any of these packed `SCORE`s has a logprob that is not a number."""
    return math.isnan(sum(memoryview(scores).cast("f")[1::2]))


def _pack(pairs: tuple[tuple[int, float], ...]) -> bytes:
    return b"".join(starmap(PACKED_LOGPROB.pack, pairs))


def keyed_uniform(seed: int, choice: int, position: int) -> float:
    """The random number behind one token. It needs no generator state, so any worker can continue a request."""
    return (xxhash.xxh3_64_intdigest(struct.pack("<QII", seed, choice, position)) >> 11) / (1 << 53)
