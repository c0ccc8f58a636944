"""What a request asks of the sampler, and what it gets back."""

import struct
from typing import NamedTuple

import msgspec
import xxhash

SCORED_ROWS = 128
"""The most prompt tokens that one step scores. Each takes a row of logits."""

SCORE = struct.Struct("<if")
"""A token and its logprob. A scored prompt token has one for itself, for each of the top and for each that is asked
for. They stay packed until the HTTP process, since there may be a million."""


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
    logprob_ids: tuple[int, ...] = ()  # whose logprobs are wanted wherever the chosen token's is
    score_from: int | None = None  # the prompt's tokens from this position on, which is above 0, get logprobs too
    grammar: bytes = b""  # its key

    @property
    def penalizes(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)

    def scored_rows(self, prompt_length: int) -> range:
        """The positions whose logits score the prompt's next token."""
        return range(0) if self.score_from is None else range(self.score_from - 1, prompt_length - 1)

    @property
    def score_width(self) -> int:
        return 1 + (self.top_logprobs or 0) + len(self.logprob_ids)


class Draw(NamedTuple):
    """One token to be drawn."""

    row: int  # of the logits; a prompt's choices share one
    params: SamplingParams
    seed: int
    choice: int
    length: int
    prompt_length: int
    tokens: list[int]  # the `length` so far, where there are penalties. The last may be known to the device alone.
    mask: bytes = b""  # a bit for each token that its grammar allows


class Scoring(NamedTuple):
    """Prompt tokens to be scored."""

    row: int  # of the logits, for the first of them
    params: SamplingParams
    tokens: list[int]


class Token(msgspec.Struct, frozen=True, array_like=True):
    id: int  # negative where the logits allowed no draw
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    asked: tuple[float, ...] = ()  # for `logprob_ids`

    @classmethod
    def of(cls, scores: tuple[tuple[int, float], ...], params: SamplingParams) -> "Token":
        """From its row of unpacked `SCORE`s."""
        top = 1 + (params.top_logprobs or 0)
        return cls(*scores[0], scores[1:top], tuple(logprob for _, logprob in scores[top:]))


def uniform(seed: int, choice: int, position: int) -> float:
    """The random number behind one token. It needs no generator state, so any worker can continue a request."""
    return (xxhash.xxh3_64_intdigest(struct.pack("<QII", seed, choice, position)) >> 11) / (1 << 53)
