"""Speculation: which kind a worker has, and drafters that check every cell that they read.

A wrong draft changes no text, so the text cannot show that a drafter's state is wrong.
"""

from typing import NamedTuple

from pdserve.scheduler.speculation.proposer import Proposer
from pdserve.state.layout import NUM_HIDDEN_STATES, CacheGroup, Component, DraftLayout, Extent, StateSpec
from tests.support.simulation import model

KV_CACHE = Component(StateSpec("", 2, 1, 1, draft=True), (2,))
HIDDEN_STATES = Component(StateSpec("", 1, 1, 1, recurrent=True, draft=True), (3,))
ROW_BITS = 64  # a page of hidden states is one cell, which holds its rows side by side
ROW_MASK = (1 << ROW_BITS) - 1


class Speculation(NamedTuple):
    algorithm: str
    weights: int = 0

    @property
    def components(self):
        return {"STANDALONE": (KV_CACHE,), "EAGLE3": (KV_CACHE, HIDDEN_STATES)}.get(self.algorithm, ())

    def draft_layout(self, num_pages, pick):
        """Its pools are at times too small for a single prompt."""
        if not self.components:
            return None
        hidden_pages = pick([1, 3, 12, 12]) if HIDDEN_STATES in self.components else 0
        return DraftLayout(str(self.weights), (pick([3, num_pages // 2, num_pages, num_pages]), hidden_pages))


NO_SPECULATION = Speculation("none")
SPECULATIONS = [
    Speculation("NGRAM"),
    *(Speculation(algorithm, weights) for algorithm in ("STANDALONE", "EAGLE3") for weights in (1, 2)),
]


def guess(sequence, count, random):
    """Drafts for a sequence, most of which are right."""
    tokens = list(sequence.token_ids)
    for _ in range(count):
        is_wrong = random.random() < 0.25
        tokens.append((model.next_token(tokens, 0, sequence.seed, sequence.choice) + is_wrong) % model.VOCAB)
    return tokens[len(sequence.token_ids) :]


class GuessingProposer(Proposer):
    """Stands for NGRAM in a text that repeats itself, as this model's does not."""

    def __init__(self, settings, random):
        super().__init__(settings)
        self._random = random

    def on_new_tokens(self, sequence, batch_size):
        sequence.draft_token_ids = guess(sequence, self._random.randint(0, self.max_drafts(sequence)), self._random)


def hidden_cells(pool, sequence):
    """The cell of a sequence's hidden states, if it has one."""
    tables = sequence.draft_state.page_tables if sequence.draft_state else {}
    return pool.page(CacheGroup.HIDDEN, *tables[CacheGroup.HIDDEN].pages) if CacheGroup.HIDDEN in tables else []


def hidden_state(tokens, position):
    return hash((*tokens[: position + 1], CacheGroup.HIDDEN.value)) & ROW_MASK


def with_hidden_states(page, tokens, start, stop):
    """A page of hidden states, after the target has computed these positions."""
    for position in range(max(start, stop - NUM_HIDDEN_STATES), stop):
        shift = position % NUM_HIDDEN_STATES * ROW_BITS
        page = page & ~(ROW_MASK << shift) | hidden_state(tokens, position) << shift
    return page


class DraftingInFlight:
    """The drafter's part of a step for one sequence. Like the step, it fixes its cells when it is launched."""

    def __init__(self, pool, entry, target_start):
        """The same step computes the hidden states from `target_start` on, so the page need not have those."""
        self._pool, self.entry = pool, entry
        self._stored_positions = range(entry.start, min(entry.stop, target_start))
        self._hidden = hidden_cells(pool, entry.sequence)
        self._lookahead = len(self._hidden)
        self._tokens = entry.sequence.token_ids[: entry.stop + self._lookahead]
        assert entry.start < entry.stop == len(self._tokens) - self._lookahead, "a drafter lacks tokens"
        assert not entry.num_drafts or self._tokens == entry.sequence.token_ids, "drafts follow an old token"

        stop = entry.stop + max(0, entry.num_drafts - 1)
        cells = pool.cells(
            Extent(CacheGroup.DRAFT, 0, stop, entry.sequence.draft_state.page_tables[CacheGroup.DRAFT].pages)
        )
        assert len(cells) == stop, "a drafter lacks pages"
        self._read, self.written = cells[: entry.start], cells[entry.start :]

    def compute(self, random):
        """Returns its drafts. It must run before the step overwrites any hidden state."""
        pool, entry, tokens = self._pool, self.entry, self._tokens
        assert list(pool.read(self._read)) == self._states(tokens, 0, entry.start), "wrong draft state"
        for page in pool.read(self._hidden):
            for position in self._stored_positions:
                row = page >> position % NUM_HIDDEN_STATES * ROW_BITS & ROW_MASK
                assert row == hidden_state(tokens, position), "wrong hidden state"

        stops_early = entry.num_drafts and random.random() < entry.min_confidence
        drafts = guess(entry.sequence, random.randint(1, entry.num_drafts) if stops_early else entry.num_drafts, random)
        states = self._states(tokens, entry.start, entry.stop)
        if not self._lookahead:  # what a head computes from its own hidden states is never right
            states += self._states(tokens + drafts, entry.stop, entry.stop + len(drafts) - 1)
        pool.write(self.written, states + [0] * (len(self.written) - len(states)))
        return drafts

    def _states(self, tokens, start, stop):
        weights = int(self._pool.layout.drafter.digest)
        return model.states(CacheGroup.DRAFT, tokens, start + self._lookahead, stop + self._lookahead, weights)
