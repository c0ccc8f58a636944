"""NGRAM: drafts that repeat earlier text, from the sequence itself or from recent answers with the same cache salt.

It finds where the sequence's last tokens stood before, and proposes what followed them there. Text is held as a string
with a character for each token, so that Python's substring search does the looking, and a prompt needs no index.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from pdserve.scheduler.sequence import Sequence
from pdserve.scheduler.speculation.proposer import Proposer
from pdserve.scheduler.speculation.settings import SpeculationSettings

MIN_MATCH = 2  # tokens
MAX_MATCH = 12  # a longer match counts as this long
MAX_SEARCHED_TOKENS = 1 << 17  # the latest of a sequence, which bounds the time of a search

# An edit changes a few tokens of a text that is being copied. Just after it, one token is enough to find the place.
MIN_COPIED_TOKENS = 4
MAX_EDITED_TOKENS = 8

ANSWER_KEY_TOKENS = 3  # the shortest match in another answer
MAX_ANSWER_TOKENS = 1 << 15  # in each of two generations of recent answers

# A match of `n` tokens is first taken to go on with a probability of n / (n + EVEN_ODDS_MATCH). That guess counts for
# PRIOR_WEIGHT of a sequence's own observations, and each of those counts OBSERVATION_DECAY times the next.
EVEN_ODDS_MATCH = 2
PRIOR_WEIGHT = 2.0
OBSERVATION_DECAY = 0.97


class _Match(NamedTuple):
    """The last `length` tokens of a sequence also stand in a text just before `position`."""

    answer: str | None  # that text, or None if it is the sequence's own
    position: int
    length: int


@dataclass(slots=True)
class _SequenceText:
    """A sequence's tokens, its present match, and how often its matches of each length have gone on."""

    text: str
    match: _Match | None = None
    last_copy: _Match | None = None  # the latest long match, where it ended
    hits: list[float] = field(default_factory=lambda: [0.0] * (MAX_MATCH + 1))
    trials: list[float] = field(default_factory=lambda: [0.0] * (MAX_MATCH + 1))

    def probability(self, match_length: int) -> float:
        """That a match of this length predicts the next token."""
        length = min(match_length, MAX_MATCH)
        prior = match_length / (match_length + EVEN_ODDS_MATCH)
        return (self.hits[length] + PRIOR_WEIGHT * prior) / (self.trials[length] + PRIOR_WEIGHT)

    def append(self, character: str) -> None:
        """Add a token. It shows whether the match was right, so the odds are learned even where no step verifies."""
        self.text += character
        if self.match is None:
            return
        answer, position, length = self.match
        is_hit = (answer or self.text)[position : position + 1] == character
        index = min(length, MAX_MATCH)
        self.hits[index] = OBSERVATION_DECAY * self.hits[index] + is_hit
        self.trials[index] = OBSERVATION_DECAY * self.trials[index] + 1
        self.match = _Match(answer, position + 1, length + 1) if is_hit else None
        if not is_hit and length >= MIN_COPIED_TOKENS:
            self.last_copy = _Match(answer, position, length)

    def find_after_edit(self) -> _Match | None:
        """The first place of the last token among the few that follow the end of the latest copy."""
        if self.last_copy is None:
            return None
        answer, position, _ = self.last_copy
        source = answer or self.text
        found = source.find(self.text[-1], position, min(position + MAX_EDITED_TOKENS, len(source) - 1))
        return None if found < 0 else _Match(answer, found + 1, _match_length(self.text, source, found + 1))

    def continuation(self, match: _Match, num_tokens: int) -> str:
        """What follows a match. One that reaches the sequence's own end is a loop, and goes round again."""
        if match.answer is not None:
            return match.answer[match.position : match.position + num_tokens]
        following = self.text[match.position : match.position + num_tokens]
        return (following * num_tokens)[:num_tokens]


class _RecentAnswers:
    """Finished answers, indexed by cache salt and by every run of `ANSWER_KEY_TOKENS` tokens in them."""

    def __init__(self) -> None:
        self._newer: dict[tuple[bytes, str], tuple[str, int]] = {}
        self._older: dict[tuple[bytes, str], tuple[str, int]] = {}
        self._num_newer_tokens = 0

    def add(self, salt: bytes, answer: str) -> None:
        answer = answer[-MAX_ANSWER_TOKENS // 8 :]  # the time to index one is bounded
        if self._num_newer_tokens + len(answer) > MAX_ANSWER_TOKENS:
            self._older = self._newer
            self._newer = {}
            self._num_newer_tokens = 0
        self._num_newer_tokens += len(answer)
        for position in range(ANSWER_KEY_TOKENS, len(answer)):
            self._newer[salt, answer[position - ANSWER_KEY_TOKENS : position]] = answer, position

    def find(self, salt: bytes, text: str) -> _Match | None:
        """The latest place where an answer had the last tokens of this text."""
        key = salt, text[-ANSWER_KEY_TOKENS:]
        found = self._newer.get(key) or self._older.get(key)
        if found is None:
            return None
        answer, position = found
        return _Match(answer, position, _match_length(text, answer, position))


class NgramProposer(Proposer):
    """Proposes drafts as soon as a sequence gets a token, so that it needs no step of its own."""

    def __init__(self, settings: SpeculationSettings) -> None:
        super().__init__(settings)
        self._texts: dict[Sequence, _SequenceText] = {}
        self._answers = _RecentAnswers()
        self._last_prompt: tuple[list[int], str] = [], ""  # with its text, which serves all its choices

    def on_new_tokens(self, sequence: Sequence, batch_size: int) -> None:
        if sequence.request.fake_transfer:  # its text means nothing, and its purpose is to time plain steps
            return
        state = self._texts.get(sequence)
        if state is None:
            state = self._texts[sequence] = _SequenceText(self._text_of(sequence))
        for token_id in sequence.token_ids[len(state.text) :]:
            state.append(chr(token_id))

        if state.match is None or state.match.length < MAX_MATCH:  # a longer one may have come up
            found = [state.match, state.find_after_edit(), _find_in_own_text(state.text)]
            found.append(self._answers.find(sequence.request.cache_salt, state.text))
            state.match = max(filter(None, found), key=lambda match: match.length, default=None)
        if state.match is not None:
            num_drafts = self._num_worthwhile(state, state.match, self.max_drafts(sequence), batch_size)
            sequence.draft_token_ids = list(map(ord, state.continuation(state.match, num_drafts)))

    def on_finished(self, sequence: Sequence) -> None:
        is_shared = bool(sequence.request.cache_salt) or self.settings.shares_unsalted_answers
        if self._texts.pop(sequence, None) is not None and is_shared:
            first = max(0, len(sequence.request.prompt) - ANSWER_KEY_TOKENS)  # so that its very start can be found
            self._answers.add(sequence.request.cache_salt, _as_text(sequence.token_ids[first:]))

    def flush_cache(self) -> None:
        self._answers = _RecentAnswers()

    def _text_of(self, sequence: Sequence) -> str:
        prompt = sequence.request.prompt
        if self._last_prompt[0] is not prompt:
            self._last_prompt = prompt, _as_text(prompt)
        return self._last_prompt[1] + _as_text(sequence.token_ids[len(prompt) :])

    def _num_worthwhile(self, state: _SequenceText, match: _Match, max_drafts: int, batch_size: int) -> int:
        """How many drafts are likely enough. Each needs all those before it to be right, and lengthens the match."""
        min_probability = self.min_probability(batch_size)
        probability = 1.0
        for num_drafts in range(max_drafts):
            probability *= state.probability(match.length + num_drafts)
            if probability < min_probability:
                return num_drafts
        return max_drafts


def _as_text(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))


def _find_in_own_text(text: str) -> _Match | None:
    """The longest earlier occurrence of the text's last tokens, and of those the latest. It reads the text once."""
    start = max(0, len(text) - MAX_SEARCHED_TOKENS)
    stop = len(text) - 1
    best = None
    length = MIN_MATCH
    while length <= MAX_MATCH and (found := text.rfind(text[-length:], start, stop)) >= 0:
        position = found + length
        best = _Match(None, position, _match_length(text, text, position))
        stop = position - 1
        length = best.length + 1
    return best


def _match_length(text: str, source: str, position: int) -> int:
    """How many of the text's last tokens stand before this position of the source, up to `MAX_MATCH`."""
    limit = min(MAX_MATCH, position, len(text))
    length = 0
    while length < limit and text[-1 - length] == source[position - 1 - length]:
        length += 1
    return length
