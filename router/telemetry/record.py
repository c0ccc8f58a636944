"""The record of what became of one request, and when. Times are those of the monotonic clock."""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from router.errors import RouteError
from router.protocol.headers import REQUEST_ID_HEADER, StageTimes, parse_stage_times
from router.workers.worker import Worker

if TYPE_CHECKING:
    from router.telemetry.tracing import RouterSpans


@dataclass(slots=True)
class AttemptRecord:
    """A request's time with one pair of workers, or with one worker alone. A migration starts a new one."""

    began: float
    prefill: str | None  # the URLs
    decode: str
    ended: float = 0.0
    outcome: str = ""  # empty if it gave the end of the answer
    timings_header: bytes = b""  # from the decode worker; parsed only when somebody looks

    def stages(self) -> StageTimes | None:
        return parse_stage_times(self.timings_header)


@dataclass(slots=True)
class RequestRecord:
    """One request, for the metrics, the log, the trace and the live page. A time is 0 until it has come."""

    id: str
    path: str
    began: float
    header_lines: str  # that tell a worker the request's id, and its attempt's span
    attempts: list[AttemptRecord] = field(default_factory=list)
    first_event: float = 0.0
    ended: float = 0.0
    status: int = 0
    error: str = ""
    num_streamed_tokens: int = 0
    spans: "RouterSpans | None" = None

    def prepare_attempt(self, prefill: Worker | None, decode: Worker) -> None:
        """Opens the span that these workers will hang theirs from. Call it before anything is sent to them."""
        if self.spans is not None:
            trace_lines = self.spans.prepare_attempt(prefill.url if prefill else None, decode.url)
            self.header_lines = f"{REQUEST_ID_HEADER}: {self.id}\r\n{trace_lines}"

    def begin_attempt(self, prefill: Worker | None, decode: Worker) -> None:
        """The request is with these workers from now. For a migration's target, that is only after the cutover."""
        self.attempts.append(AttemptRecord(time.monotonic(), prefill.url if prefill else None, decode.url))
        if self.spans is not None:
            self.spans.begin_attempt()

    def end_attempt(self, outcome: str) -> None:
        """The request has left its workers before the end of its answer."""
        attempt = self.attempts[-1]
        attempt.ended = time.monotonic()
        attempt.outcome = outcome

    def set_error(self, error: RouteError) -> None:
        self.status = error.status
        self.error = str(error)

    def last_timings(self) -> StageTimes | None:
        """The stage times from the last attempt that gave any."""
        for attempt in reversed(self.attempts):
            stages = attempt.stages()
            if stages is not None:
                return stages
        return None
