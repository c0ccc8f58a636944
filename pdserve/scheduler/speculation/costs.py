"""What drafts cost, as learned from the times of a replica's own steps.

Costs are relative to a plain decode step of the same batch, since absolute times move with the context's length and
with whatever else the machine does. A step that verifies `k` drafts of each sequence takes `1 + k * row_cost` plain
steps. `row_cost` is near 0 while a step waits for the weights to be read, and near 1 once it is bound by arithmetic.
"""

from bisect import bisect_left
from collections import deque
from itertools import accumulate
from typing import NamedTuple

from pdserve.scheduler.output import SchedulerOutput

NUM_MEASUREMENTS = 31  # the latest, of which each cost is the median
RATE_DECAY = 0.95  # how much the earlier steps still count after each one

# A cost starts low, so that drafts are tried and measured. It is capped, so that a nearly certain draft always is.
INITIAL_COST = 0.1
MAX_ROW_COST = 0.9

# A cost that stops all drafts is not measured any more, though it may stem from a cold start or a busy moment. So it is
# forgotten after so many steps without a measurement, which are twice as many each time.
MIN_STEPS_TO_FORGET = 128
MAX_STEPS_TO_FORGET = 4096


class _Median:
    """The weighted median of the latest measurements of a cost."""

    def __init__(self, initial: float) -> None:
        self._steps_to_forget = MIN_STEPS_TO_FORGET
        self._restart(initial)

    def add(self, measurement: float, weight: float = 1.0) -> None:
        self._measurements.append((measurement, weight))
        values, weights = zip(*sorted(self._measurements), strict=True)
        totals = list(accumulate(weights))
        self.value: float = values[bisect_left(totals, totals[-1] / 2)]
        self._num_unmeasured_steps = 0

    def count_step(self) -> None:
        self._num_unmeasured_steps += 1
        if self._num_unmeasured_steps >= self._steps_to_forget and self.value > INITIAL_COST:
            self._steps_to_forget = min(2 * self._steps_to_forget, MAX_STEPS_TO_FORGET)
            self._restart(INITIAL_COST)

    def _restart(self, value: float) -> None:
        self._measurements = deque([(value, 1.0)] * 2, NUM_MEASUREMENTS)
        self.value = value
        self._num_unmeasured_steps = 0


class _CostByBatch:
    """A cost for each power of two of the batch size. A larger batch starts with what a smaller one has shown."""

    def __init__(self) -> None:
        self._costs = [_Median(INITIAL_COST)]

    def __getitem__(self, batch_size: int) -> _Median:
        while len(self._costs) <= batch_size.bit_length():
            self._costs.append(_Median(self._costs[-1].value))
        return self._costs[batch_size.bit_length()]


class _DecodeStep(NamedTuple):
    batch_size: int
    drafts_per_sequence: float
    seconds: float


class SpeculationCosts:
    """The costs of verifying and of drafting, for each power of two of the batch size."""

    def __init__(self) -> None:
        self._row_costs = _CostByBatch()
        self._pass_costs = _CostByBatch()
        self._last_decode: _DecodeStep | None = None
        self._last_completed_at = 0.0
        self._drafting_cost = 0.0  # of the passes since the last decode step
        # For each sequence, over the latest steps.
        self._recent_tokens = 1.0
        self._recent_cost = 1.0

    def row_cost(self, batch_size: int) -> float:
        """What it costs to verify one more draft of every sequence."""
        return min(max(self._row_costs[batch_size].value, 0.0), MAX_ROW_COST)

    def pass_cost(self, batch_size: int) -> float:
        """What one forward pass of the drafter costs."""
        return self._pass_costs[batch_size].value

    @property
    def speedup(self) -> float:
        """The tokens that a sequence has lately got in the time of one plain step."""
        return max(1.0, self._recent_tokens / self._recent_cost)

    def min_probability(self, batch_size: int) -> float:
        """How likely a draft must be accepted, with all those before it, to be worth its row.

        The time of that row would otherwise bring tokens at the present speed.
        """
        return min(self.row_cost(batch_size) * self.speedup, MAX_ROW_COST)

    def record_step(self, output: SchedulerOutput, num_new_tokens: int, num_passes: int, now: float) -> None:
        """Learn from a completed step, which gave its sequences so many tokens, or ran so many drafter passes."""
        seconds = now - max(output.scheduled_at, self._last_completed_at)
        self._last_completed_at = now
        if seconds <= 0:  # the caller keeps no time
            return
        if not output.scheduled:
            self._record_drafting(output, num_passes, seconds)
        elif not output.drafting and all(entry.is_decode for entry in output.scheduled):
            batch_size = len(output.scheduled)
            self._record_decode(_DecodeStep(batch_size, output.num_drafts / batch_size, seconds), num_new_tokens)

    def _record_decode(self, step: _DecodeStep, num_new_tokens: int) -> None:
        self._row_costs[step.batch_size].count_step()
        self._pass_costs[step.batch_size].count_step()

        # Two steps in a row, of the same batch with different drafts, are two points of the line that gives `row_cost`.
        # The nearer they are to each other, the more of their difference is noise.
        last = self._last_decode
        self._last_decode = step
        if last is not None and last.batch_size == step.batch_size:
            more_drafts = step.drafts_per_sequence - last.drafts_per_sequence
            if more_drafts:
                row_seconds = (step.seconds - last.seconds) / more_drafts
                plain_seconds = step.seconds - row_seconds * step.drafts_per_sequence
                row_cost = row_seconds / plain_seconds if plain_seconds > 0 else 1.0
                self._row_costs[step.batch_size].add(row_cost, weight=abs(more_drafts) * step.batch_size)

        self._recent_tokens = RATE_DECAY * self._recent_tokens + num_new_tokens / step.batch_size
        self._recent_cost = RATE_DECAY * self._recent_cost + self._verification_cost(step) + self._drafting_cost
        self._drafting_cost = 0.0

    def _record_drafting(self, output: SchedulerOutput, num_passes: int, seconds: float) -> None:
        last = self._last_decode
        if last is None or not num_passes or any(entry.is_catching_up for entry in output.drafting):
            return
        plain_seconds = last.seconds / self._verification_cost(last)
        self._drafting_cost += seconds / plain_seconds
        self._pass_costs[last.batch_size].add(seconds / plain_seconds / num_passes)

    def _verification_cost(self, step: _DecodeStep) -> float:
        return 1 + self.row_cost(step.batch_size) * step.drafts_per_sequence
