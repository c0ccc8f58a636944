"""What a request asks of the sampler, and what it gets back."""

import struct
from typing import NamedTuple

import msgspec
import xxhash


class SamplingParams(msgspec.Struct, frozen=True):
    max_new_tokens: int
    min_new_tokens: int = 0
    choices: int = 1
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    top_logprobs: int | None = None  # None: no logprobs at all

    @property
    def penalizes(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)


class Draw(NamedTuple):
    """One token to be drawn."""

    row: int  # of the logits; a prompt's choices share one
    params: SamplingParams
    seed: int
    choice: int
    length: int
    prompt_length: int
    tokens: list[int]  # the `length` so far, where there are penalties. The last may be known to the device alone.


class Token(msgspec.Struct, frozen=True, array_like=True):
    id: int  # negative where the logits allowed no draw
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


def uniform(seed: int, choice: int, position: int) -> float:
    """The random number behind one token. It needs no generator state, so any worker can continue a request."""
    return (xxhash.xxh3_64_intdigest(struct.pack("<QII", seed, choice, position)) >> 11) / (1 << 53)
