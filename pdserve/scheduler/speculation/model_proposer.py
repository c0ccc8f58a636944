"""Drafts from a model: a smaller one (STANDALONE), or a head on the target's hidden states (EAGLE3 and NEXTN).

The drafter runs in a step of its own, between the step that gave a sequence its newest token and the one that verifies.
Its first pass computes the tokens that it has not seen yet, and each pass draws one draft.

While drafts do not pay, the drafter falls behind, and catches up later in bulk. A smaller model may fall behind by any
number of tokens. A head may do so by `NUM_HIDDEN_STATES`, since the ranks keep no more of the hidden states.
"""

from collections import defaultdict
from dataclasses import dataclass

from pdserve.scheduler.output import DraftingSequence, SchedulerOutput
from pdserve.scheduler.sequence import DraftState, Sequence
from pdserve.scheduler.speculation.draft_cache import DraftCacheManager
from pdserve.scheduler.speculation.proposer import Proposer
from pdserve.scheduler.speculation.settings import SpeculationSettings
from pdserve.state.layout import NUM_HIDDEN_STATES

INITIAL_ACCEPTANCE = 0.8  # high, so that drafts are tried
PRIOR_WEIGHT = 4.0  # the drafts that a prior counts for
SEQUENCE_DECAY = 0.97  # how much a sequence's earlier drafts still count after each new one
REPLICA_DECAY = 0.99  # the same for all of a replica's
IDLE_DECAY = 0.998  # and after each step without drafts, so that they are tried again now and then
EXTRA_PASSES = 3  # for one sequence alone. In a batch, some sequence would nearly always hold up the others.
CATCH_UP_HORIZON = 64  # the steps within which catching up must have paid


@dataclass(slots=True)
class _Acceptance:
    """Counts of verified drafts that followed only accepted ones. The older count less."""

    num_accepted: float = 0.0
    num_tried: float = 0.0

    def rate(self, prior: float, prior_weight: float = PRIOR_WEIGHT) -> float:
        return (self.num_accepted + prior_weight * prior) / (self.num_tried + prior_weight)

    def add(self, num_accepted: int, num_tried: int, decay: float) -> None:
        self.fade(decay**num_tried)
        self.num_accepted += num_accepted
        self.num_tried += num_tried

    def fade(self, factor: float) -> None:
        self.num_accepted *= factor
        self.num_tried *= factor


class ModelProposer(Proposer):
    """Decides when the drafter runs, on which tokens, and how many drafts it draws."""

    def __init__(self, settings: SpeculationSettings, cache: DraftCacheManager, max_tokens: int) -> None:
        """`max_tokens` is the most in one pass of the drafter."""
        super().__init__(settings)
        self._cache = cache
        self._max_tokens = max_tokens
        self._replica_acceptance = _Acceptance()
        self._acceptance: defaultdict[Sequence, _Acceptance] = defaultdict(_Acceptance)
        self._undrafted: set[Sequence] = set()  # have a new token, for which no drafting has been considered

    def max_drafts(self, sequence: Sequence) -> int:
        limit = super().max_drafts(sequence)
        if self.settings.drafter_context is None:
            return limit
        return max(0, min(limit, self.settings.drafter_context + 1 - len(sequence.token_ids)))

    def on_new_tokens(self, sequence: Sequence, batch_size: int) -> None:
        if not sequence.request.fake_transfer:
            self._undrafted.add(sequence)
        if sequence.draft_state is not None:
            sequence.draft_state.keep_accepted(sequence.token_ids)

    def on_verified(self, sequence: Sequence, num_drafts: int, num_accepted: int) -> None:
        num_tried = min(num_drafts, num_accepted + 1)
        self._acceptance[sequence].add(num_accepted, num_tried, SEQUENCE_DECAY)
        self._replica_acceptance.add(num_accepted, num_tried, REPLICA_DECAY)

    def on_finished(self, sequence: Sequence) -> None:
        self._acceptance.pop(sequence, None)
        self._undrafted.discard(sequence)

    # Steps that draft.

    def schedule_drafting(self, sequences: list[Sequence], batch_size: int) -> SchedulerOutput | None:
        candidates = [sequence for sequence in sequences if sequence in self._undrafted]
        if not candidates:
            return None
        self._undrafted.difference_update(candidates)
        candidates = [sequence for sequence in candidates if not sequence.draft_token_ids]  # a grammar forces those

        output = SchedulerOutput()
        token_budget = self._max_tokens
        for sequence, num_drafts in self._draft_lengths(candidates, batch_size).items():
            entry = self._schedule_sequence(sequence, num_drafts, token_budget, batch_size)
            if entry is not None:
                output.drafting.append(entry)
                token_budget -= entry.stop - entry.start
        if output.drafting:
            return output
        self._replica_acceptance.fade(IDLE_DECAY)
        for sequence in candidates:
            self._acceptance[sequence].fade(IDLE_DECAY)
        return None

    def would_draft(self, sequences: list[Sequence]) -> bool:
        return bool(self._draft_lengths(sequences, len(sequences)))

    def wants_draft_state(self, batch_size: int) -> bool:
        # A smaller model lengthens a prefill by its share of the weights, and can catch up here if it pays after all.
        if self._cache.is_head or not self.settings.adaptive:
            return True
        # That costs more than to try a draft, so the hopeful prior counts for less.
        rate = self._replica_acceptance.rate(INITIAL_ACCEPTANCE, prior_weight=1.0)
        return rate - self.min_probability(batch_size) > self.costs.pass_cost(batch_size) * self.costs.speedup

    def _schedule_sequence(
        self, sequence: Sequence, num_drafts: int, token_budget: int, batch_size: int
    ) -> DraftingSequence | None:
        """Draft for a sequence, or only catch up if it is further behind than the budget. None if it has no pages."""
        state = self._state_of(sequence)
        if state is None:
            return None
        start = state.num_tokens
        num_computable = self._cache.num_computable_tokens(sequence)
        stop = min(num_computable, start + token_budget)
        if stop < num_computable:
            num_drafts = 0
        # Each draft but the last is the input of a further position.
        if stop <= start or not self._cache.grow(state, stop + max(0, num_drafts - 1)):
            return None
        state.num_tokens = stop
        return DraftingSequence(sequence, start, stop, num_drafts, self._min_confidence(sequence, batch_size))

    def _state_of(self, sequence: Sequence) -> DraftState | None:
        """A sequence's draft state. A smaller model can begin one at any time, and a head only at admission."""
        if sequence.draft_state is None and sequence.uses_drafter and not self._cache.is_head:
            return self._cache.attach(sequence, self._cache.cached_pages(sequence))
        return sequence.draft_state

    # How many drafts pay.

    def _draft_lengths(self, sequences: list[Sequence], batch_size: int) -> dict[Sequence, int]:
        """How many drafts to draw, for each sequence that is to have any."""
        limits = {sequence: self.max_drafts(sequence) for sequence in sequences if self._can_draft(sequence)}
        if not self.settings.adaptive:
            return limits

        # A draft gains its probability of being accepted, less the tokens that the time of its row would have brought.
        min_probability = self.min_probability(batch_size)
        gains: dict[Sequence, list[float]] = {}
        for sequence, limit in limits.items():
            rate = self._acceptance_rate(sequence)
            own_gains = [gain for depth in range(limit) if (gain := rate ** (depth + 1) - min_probability) > 0]
            if own_gains and self._is_worth_catching_up(sequence, own_gains, batch_size):
                gains[sequence] = own_gains

        # A pass holds up the whole batch, so it runs only if its drafts together gain more than that costs.
        tokens_lost_per_pass = self.costs.pass_cost(batch_size) * self.costs.speedup * batch_size
        num_passes = 0
        while sum(each[num_passes] for each in gains.values() if num_passes < len(each)) > tokens_lost_per_pass:
            num_passes += 1
        if not num_passes:
            return {}
        # Those are the lengths for a sequence's average text. A drafter that stops early knows when it may go further.
        extra = EXTRA_PASSES // batch_size if self.settings.stops_early else 0
        return {each: min(limits[each], min(num_passes, len(gains[each])) + extra) for each in gains}

    def _can_draft(self, sequence: Sequence) -> bool:
        state = sequence.draft_state
        has_state = state is not None and not state.is_lost
        return self.max_drafts(sequence) > 0 and (has_state or not self._cache.is_head)

    def _acceptance_rate(self, sequence: Sequence) -> float:
        return self._acceptance[sequence].rate(self._replica_acceptance.rate(INITIAL_ACCEPTANCE))

    def _is_worth_catching_up(self, sequence: Sequence, gains: list[float], batch_size: int) -> bool:
        """Whether the steps to come would gain more than it costs to compute the tokens that the drafter has missed."""
        if self._cache.is_head:  # it computes them in any case
            return True
        num_missed = len(sequence.token_ids) - (sequence.draft_state.num_tokens if sequence.draft_state else 0)
        if num_missed <= NUM_HIDDEN_STATES:
            return True
        pass_cost = self.costs.pass_cost(batch_size)
        gain_per_step = sum(max(0.0, gain - pass_cost) for gain in gains)
        horizon = min(sequence.num_remaining_tokens, CATCH_UP_HORIZON + sequence.num_output_tokens)
        return gain_per_step * horizon > num_missed * pass_cost * self.costs.row_cost(batch_size)

    def _min_confidence(self, sequence: Sequence, batch_size: int) -> float:
        """The drafter stops early once it is less sure than this that all its drafts so far are right."""
        if not self.settings.adaptive:
            return 0.0
        cost = self.costs.row_cost(batch_size) + self.costs.pass_cost(batch_size)
        return cost * self.costs.speedup / self._acceptance_rate(sequence)

    # Catching up in the target's steps.

    def add_catch_up(self, output: SchedulerOutput) -> None:
        """A sender's drafter keeps pace, so that its state is handed over. A head also must before it is too late."""
        if self._cache.is_head:
            # If one sequence must, all do, so that such passes are few.
            entries = [entry for entry in output.scheduled if entry.sequence.draft_state is not None]
            is_due = any(
                entry.sequence.hands_over or _overwrites_needed(entry.sequence, entry.stop) for entry in entries
            )
            entries = entries if is_due else []
        else:
            entries = [entry for entry in output.scheduled if entry.sequence.hands_over]
            if (context := self.settings.drafter_context) is not None:
                entries = [entry for entry in entries if len(entry.sequence.token_ids) <= context]

        token_budget = self._max_tokens
        for entry in entries:
            sequence = entry.sequence
            state = self._state_of(sequence)
            if state is None or state.is_lost:
                continue
            start = state.num_tokens
            stop = min(entry.stop, self._cache.num_computable_tokens(sequence), start + token_budget)
            if stop > start and self._cache.grow(state, stop):
                output.drafting.append(DraftingSequence(sequence, start, stop))
                state.num_tokens = stop
                token_budget -= stop - start
            state.is_lost = self._cache.is_head and _overwrites_needed(sequence, entry.stop)


def _overwrites_needed(sequence: Sequence, stop: int) -> bool:
    """Whether a step up to `stop` overwrites a hidden state that the sequence's head has yet to read."""
    state = sequence.draft_state
    return state is not None and not state.is_lost and stop - state.num_tokens > NUM_HIDDEN_STATES
