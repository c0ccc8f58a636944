"""Finds the tokens that a grammar forces, from its masks alone. That works with any backend, and takes bounded time."""

import numpy as np

from pdserve.grammars.vocabulary import Vocabulary

MAX_SPLITS = 32  # the most tokens that are taken to be the beginnings of one text


class ForcedTokenFinder:
    """Guesses the tokens in which one sequence will write the text that its grammar forces.

    For the key `name` a mask may allow `n`, `na` and `name`. The longest is nearly always the tokenizer's own split,
    and so the one that a model draws. Where the sequence has drawn another, the guess is that it will again. So it soon
    tells whether the model ends a key with `":"`, or with `":` and a space.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._longest_by_position: dict[int, int] = {}  # of the guesses since the last `observe`
        self._drawn_for_longest: dict[int, int] = {}

    def guess(self, mask: bytes, position: int) -> int | None:
        """The likeliest token at this position of the output, or None if its mask leaves a choice of text."""
        allowed = _few_allowed_tokens(mask)
        longest = _longest_of_one_text(allowed, self._vocabulary.token_bytes)
        if longest is None:
            return None
        self._longest_by_position[position] = longest
        drawn = self._drawn_for_longest.get(longest, longest)
        return drawn if drawn in allowed else longest

    def observe(self, token_ids: list[int], start: int) -> None:
        """Learns from the sequence's new tokens, of which the first is at position `start`."""
        guessed = self._longest_by_position
        self._longest_by_position = {}
        for position, token in enumerate(token_ids, start):
            if position in guessed:
                self._drawn_for_longest[guessed[position]] = token


def _few_allowed_tokens(mask: bytes) -> list[int]:
    """The tokens that a mask allows, or none if they are more than `MAX_SPLITS`."""
    words = np.frombuffer(mask, "<u4")
    if np.count_nonzero(words) > MAX_SPLITS:
        return []
    word_indices = np.flatnonzero(words)
    bits = np.flatnonzero(np.unpackbits(words[word_indices].view(np.uint8), bitorder="little"))
    allowed: list[int] = (32 * word_indices[bits // 32] + bits % 32).tolist()
    return allowed if len(allowed) <= MAX_SPLITS else []


def _longest_of_one_text(allowed: list[int], token_bytes: list[bytes]) -> int | None:
    """The longest of these tokens, if all the others are beginnings of it."""
    if len(allowed) <= 1:
        return allowed[0] if allowed else None  # which may be a special token
    # Of two tokens with the same bytes, the earlier is a fallback for single bytes, which models seldom draw.
    longest = max(allowed, key=lambda token: (len(token_bytes[token]), token))
    if all(token_bytes[token] and token_bytes[longest].startswith(token_bytes[token]) for token in allowed):
        return longest
    return None
