"""How often a request is sent again. It may be what kills its workers, or only have the bad luck to be on them."""

from collections import Counter
from typing import NamedTuple

from router.errors import RouteError
from router.policy.placement import Pair, RoutingInput
from router.proxy.failure import FailureKind, LegFailure
from router.workers.worker import Worker

SUSPECT_AFTER = 2  # losses in a row
# These three are multiples of --attempts.
SUSPECT_AFTER_ALL = 2
MOST_LOSSES = 4
MOST_IN_A_ROW = 5
FIRST_DELAY = 0.1
LONGEST_DELAY = 1.0


class FailedAttempt(NamedTuple):
    failure: LegFailure
    pair: Pair
    lapses: dict[Worker, int]  # of the pair, when it was placed

    @property
    def lost(self) -> Worker | None:
        """A worker whose engine dies, or whose peer does, may still say 503. Its health then tells."""
        if self.failure.kind is not FailureKind.UNKNOWN:
            return self.failure.worker if self.failure.kind is FailureKind.WORKER_LOST else None
        return next((w for w in self.pair if w is not None and w.down_count > self.lapses[w]), None)


class RetryPolicy:
    def __init__(self, job: RoutingInput, attempts: int) -> None:
        self._job, self._attempts = job, attempts
        self._row: list[FailedAttempt] = []  # since the answer last advanced
        self._earlier_losses = 0
        self._refusals = Counter[Pair]()  # 429s

    @property
    def cause(self) -> RouteError | None:
        """The first failure is nearest to the cause, and a loss is nearer than a worker that was merely away."""
        return next((setback.failure.error for setback in sorted(self._row, key=lambda s: not s.lost)), None)

    @property
    def in_doubt(self) -> set[Worker]:
        """Those whose health could change the verdict."""
        if len(self._row) < min(SUSPECT_AFTER, self._attempts):
            return set()
        return {
            w
            for s in self._row
            if s.failure.kind is FailureKind.UNKNOWN and not s.lost
            for w in s.pair
            if w is not None
        }

    def record(self, failure: LegFailure, pair: Pair, lapses: dict[Worker, int], advanced: bool) -> None:
        job = self._job
        if advanced:
            self._earlier_losses += self._losses()
            self._row.clear()
            job.failed_workers.clear()
        # Either may be why a transfer failed. Blaming one alone on a second go leads to the pairs across.
        both = failure.kind is FailureKind.UNKNOWN or failure.error.status == 409
        job.failed_workers += [w for w in pair if w is not None] if both and not self._count(pair) else [failure.worker]
        if failure.error.status == 429:
            self._refusals[pair] += 1
            del job.failed_workers[:-1024]
        else:
            self._row.append(FailedAttempt(failure, pair, lapses))

    def judge(self, failure: LegFailure) -> None:
        """Raises if there is to be no further attempt."""
        in_a_row, attempts = self._losses(), self._attempts
        losses = self._earlier_losses + in_a_row
        self._job.suspect = in_a_row >= SUSPECT_AFTER or losses >= SUSPECT_AFTER_ALL * attempts
        if (
            attempts == 1
            or in_a_row >= attempts
            or losses >= MOST_LOSSES * attempts
            or len(self._row) >= MOST_IN_A_ROW * attempts
        ):
            raise self.cause or failure.error

    def delay(self, pair: Pair, last: LegFailure, begun: bool) -> float:
        """Before `pair` is tried. Raises if it has had its chances. A full worker is waited for only by an answer that
        has begun."""
        if last.error.status == 429 and self._refusals[pair] and not begun:
            raise last.error
        if (count := self._count(pair)) >= self._attempts:
            raise self.cause or last.error
        count += self._refusals[pair]
        return min(LONGEST_DELAY, FIRST_DELAY * 2.0 ** min(count - 1, 10)) if count else 0.0

    @property
    def cut_off(self) -> bool:
        """Whether pairs of living workers have had all their chances to hand it over."""
        pairs = (s for s in self._row if s.pair[0] is not None and s.failure.kind is FailureKind.UNKNOWN and not s.lost)
        return len(list(pairs)) >= self._attempts

    def _losses(self) -> int:
        """One death counts once, though the request was sent there again before it was known."""
        return len({(worker, s.lapses[worker]) for s in self._row if (worker := s.lost) is not None})

    def _count(self, pair: Pair) -> int:
        return sum(setback.pair == pair for setback in self._row)
