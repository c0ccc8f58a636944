"""Decides whether a request is tried again after a failure.

A request may be what kills its workers, or only have the bad luck to be on them. So *losses*, in which a worker died
while it had the request, are counted apart from other failures, and have lower limits. Failures are *in a row* until
the answer advances.
"""

from collections import Counter
from typing import NamedTuple

from router.errors import RouteError
from router.policy.placement import RoutingInput, WorkerPair
from router.protocol.errors import INCOMPATIBLE, OVERLOADED
from router.proxy.leg import FailureKind, LegFailure
from router.workers.worker import Worker

SUSPECT_LOSSES_IN_A_ROW = 2
# These three are multiples of --attempts.
SUSPECT_LOSSES = 2
MAX_LOSSES = 4
MAX_FAILURES_IN_A_ROW = 5

FIRST_DELAY = 0.1
LONGEST_DELAY = 1.0
MAX_REMEMBERED_WORKERS = 1024  # since 429s may go on until the deadline


class FailedAttempt(NamedTuple):
    failure: LegFailure
    pair: WorkerPair
    down_counts: dict[Worker, int]  # of the pair, when it was placed

    @property
    def lost_worker(self) -> Worker | None:
        """The worker that died in this attempt, as far as is known by now."""
        if self.failure.kind is FailureKind.WORKER_LOST:
            return self.failure.worker
        if self.failure.kind is FailureKind.UNKNOWN:
            # A worker whose engine dies, or whose peer does, may still say 503. The health checks then tell.
            for worker in filter(None, self.pair):
                if worker.down_count > self.down_counts[worker]:
                    return worker
        return None

    @property
    def is_unexplained(self) -> bool:
        """Whether it may have come from a death, though both workers still seem to live."""
        return self.failure.kind is FailureKind.UNKNOWN and self.lost_worker is None


class RetryPolicy:
    """The failures of one request. It also tells placement, through `routing`, which workers to avoid."""

    def __init__(self, routing: RoutingInput, attempts: int) -> None:
        self._routing = routing
        self._attempts = attempts
        self._in_a_row: list[FailedAttempt] = []  # bar 429s, which count towards no limit
        self._num_earlier_losses = 0
        self._num_overloads = Counter[WorkerPair]()

    def record(self, failed: FailedAttempt, advanced: bool) -> None:
        """`advanced`: the answer has made progress since the last failure."""
        failed_workers = self._routing.failed_workers
        if advanced:
            self._num_earlier_losses += self._num_losses_in_a_row()
            self._in_a_row.clear()
            failed_workers.clear()

        # Either worker may be why a hand-over failed. Blaming one alone on a second go leads to the pairs across.
        failure = failed.failure
        may_be_either = failure.kind is FailureKind.UNKNOWN or failure.error.status == INCOMPATIBLE
        if may_be_either and not self._num_failures_of(failed.pair):
            failed_workers.extend(filter(None, failed.pair))
        else:
            failed_workers.append(failure.worker)

        if failure.error.status == OVERLOADED:
            self._num_overloads[failed.pair] += 1
            del failed_workers[:-MAX_REMEMBERED_WORKERS]
        else:
            self._in_a_row.append(failed)

    @property
    def workers_in_doubt(self) -> set[Worker]:
        """The workers whose next health check could change what `raise_if_exhausted` decides."""
        if len(self._in_a_row) < min(SUSPECT_LOSSES_IN_A_ROW, self._attempts):
            return set()
        return {worker for failed in self._in_a_row if failed.is_unexplained for worker in filter(None, failed.pair)}

    def raise_if_exhausted(self, last: LegFailure) -> None:
        """Raises if there is to be no further attempt. Short of that, it may mark the request as a suspect."""
        attempts = self._attempts
        losses_in_a_row = self._num_losses_in_a_row()
        losses = self._num_earlier_losses + losses_in_a_row
        self._routing.suspect = losses_in_a_row >= SUSPECT_LOSSES_IN_A_ROW or losses >= SUSPECT_LOSSES * attempts
        if (
            attempts == 1
            or losses_in_a_row >= attempts
            or losses >= MAX_LOSSES * attempts
            or len(self._in_a_row) >= MAX_FAILURES_IN_A_ROW * attempts
        ):
            raise self.root_cause or last.error

    def delay_before(self, pair: WorkerPair, last: LegFailure, resumes: bool) -> float:
        """The back-off in seconds before `pair` is tried. Raises if that pair has had its chances.

        Workers that are overloaded are waited for only by a request that `resumes` an answer.
        """
        num_overloads = self._num_overloads[pair]
        if last.error.status == OVERLOADED and num_overloads and not resumes:
            raise last.error
        num_failures = self._num_failures_of(pair)
        if num_failures >= self._attempts:
            raise self.root_cause or last.error
        num_tries = num_failures + num_overloads
        if not num_tries:
            return 0.0
        return min(LONGEST_DELAY, FIRST_DELAY * 2.0 ** min(num_tries - 1, 10))

    @property
    def root_cause(self) -> RouteError | None:
        """The error to report: of the first loss in the row, or else of the first failure, since others may echo it."""
        losses = [failed for failed in self._in_a_row if failed.lost_worker is not None]
        candidates = losses or self._in_a_row
        return candidates[0].failure.error if candidates else None

    @property
    def handovers_exhausted(self) -> bool:
        """Whether pairs of living workers have had all their chances to hand the request over."""
        handovers = [failed for failed in self._in_a_row if failed.pair[0] is not None and failed.is_unexplained]
        return len(handovers) >= self._attempts

    def _num_losses_in_a_row(self) -> int:
        """One death counts once, though the request was sent there again before it was known."""
        deaths = set()
        for failed in self._in_a_row:
            worker = failed.lost_worker
            if worker is not None:
                deaths.add((worker, failed.down_counts[worker]))
        return len(deaths)

    def _num_failures_of(self, pair: WorkerPair) -> int:
        return [failed.pair for failed in self._in_a_row].count(pair)
