"""The sampling parameters of a request, and the sampled token that comes back. Nothing here imports torch."""

import math
import struct
from itertools import starmap

import msgspec
import xxhash

MAX_PROMPT_LOGPROB_ROWS = 128
"""The most prompt tokens whose logprobs one step computes. Each takes a row of logits."""

PACKED_LOGPROB = struct.Struct("<if")
"""A token id and its logprob, as bytes. Logprobs stay packed until they are written as JSON, since there may be
millions. A position has a row of them: its own token, then the likeliest tokens, then those of `logprob_ids`.
An entry of a logit bias is packed likewise."""


class SamplingParams(msgspec.Struct, frozen=True):
    """How a request's tokens are chosen, when it stops, and which logprobs it wants. The API has validated all of it.

    CONTRIBUTING.md says how to add a parameter.
    """

    max_new_tokens: int
    min_new_tokens: int = 0
    num_choices: int = 1  # OpenAI's `n`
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
    logprob_ids: tuple[int, ...] = ()  # tokens whose logprobs are wanted wherever the chosen token's is
    prompt_logprobs_from: int | None = None  # the first prompt position that gets logprobs, which is above 0
    grammar_key: bytes = b""  # names the request's compiled grammar, if it has one

    def __post_init__(self) -> None:
        if not isinstance(self.logit_bias, bytes):
            msgspec.structs.force_setattr(self, "logit_bias", _pack(self.logit_bias))

    @property
    def packed_bias(self) -> bytes:
        """The logit bias as bytes, so that a long one costs a copy wherever it goes, and no object for each entry."""
        return self.logit_bias if isinstance(self.logit_bias, bytes) else _pack(self.logit_bias)

    @property
    def needs_token_history(self) -> bool:
        """Whether the sampler needs the sequence's earlier tokens. They are sent to it only if so."""
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)

    def prompt_logprob_rows(self, prompt_length: int) -> range:
        """The prompt positions whose logits are needed: each gives the logprobs of the token after it."""
        if self.prompt_logprobs_from is None:
            return range(0)
        return range(self.prompt_logprobs_from - 1, prompt_length - 1)

    @property
    def logprobs_per_token(self) -> int:
        """How many packed logprobs a position's row has."""
        return 1 + (self.top_logprobs or 0) + len(self.logprob_ids)


class SampledToken(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A token id, with its logprobs if the request wants any."""

    id: int  # negative if the logits were not finite, so that nothing could be sampled
    logprob: float | None = None
    packed_top_logprobs: bytes = b""  # of the likeliest tokens
    packed_requested_logprobs: bytes = b""  # of `logprob_ids`

    @classmethod
    def unpack(cls, row: bytes, params: SamplingParams) -> "SampledToken":
        """The token whose row of packed logprobs this is."""
        requested_start = (1 + (params.top_logprobs or 0)) * PACKED_LOGPROB.size
        token_id, logprob = PACKED_LOGPROB.unpack_from(row)
        return cls(token_id, logprob, row[PACKED_LOGPROB.size : requested_start], row[requested_start:])

    @property
    def top_logprobs(self) -> tuple[tuple[int, float], ...]:
        return tuple(PACKED_LOGPROB.iter_unpack(self.packed_top_logprobs))

    def is_within(self, vocab_size: int) -> bool:
        """Whether every token id in it is in a vocabulary of this size. Its packed logprobs must be whole entries."""
        packed = self.packed_top_logprobs + self.packed_requested_logprobs
        token_ids = [self.id, *memoryview(packed).cast("i")[::2]]
        return 0 <= min(token_ids) <= max(token_ids) < vocab_size


def has_nan(packed_logprobs: bytes) -> bool:
    """Whether any of these packed logprobs is not a number."""
    return math.isnan(sum(memoryview(packed_logprobs).cast("f")[1::2]))


def keyed_uniform(seed: int, choice: int, position: int) -> float:
    """The random number in [0, 1) behind one token. With no generator state, any worker can continue a request."""
    digest = xxhash.xxh3_64_intdigest(struct.pack("<QII", seed, choice, position))
    return (digest >> 11) / (1 << 53)  # the 53 bits that a float holds


def _pack(pairs: tuple[tuple[int, float], ...]) -> bytes:
    return b"".join(starmap(PACKED_LOGPROB.pack, pairs))
