"""Keeps the records of open and recent requests, and reports each at its end to the metrics, the trace and the log."""

import logging
import os
import time
from collections import deque
from collections.abc import Iterator

from aiohttp import web

from router.errors import CLIENT_CLOSED
from router.protocol.headers import REQUEST_ID_HEADER, VALID_REQUEST_ID
from router.settings import RouterSettings
from router.telemetry.metrics import RouterMetrics
from router.telemetry.record import RequestRecord

log = logging.getLogger(__name__)

MAX_RECENT = 500


def _request_ids() -> Iterator[str]:
    """Random ids of 32 hexadecimal digits, many to a system call."""
    while True:
        digits = os.urandom(4096).hex()
        yield from (digits[start : start + 32] for start in range(0, len(digits), 32))


_REQUEST_IDS = _request_ids()


class RequestLog:
    """The records of the requests that are open, and of the last that have ended."""

    def __init__(self, settings: RouterSettings, metrics: RouterMetrics) -> None:
        self.open: dict[int, RequestRecord] = {}  # oldest first; by `id()`, as clients may give two the same id
        self.recent: deque[RequestRecord] = deque(maxlen=MAX_RECENT)
        self._settings = settings
        self._metrics = metrics
        self._num_ended_tokens = 0
        metrics.totals.count_streamed_tokens = self._count_streamed_tokens

    def begin(self, request: web.BaseRequest) -> RequestRecord:
        """Opens the record of a request that has just arrived, under the client's id for it or a new one."""
        request_id = request.headers.get(REQUEST_ID_HEADER)
        if not request_id or not VALID_REQUEST_ID.fullmatch(request_id):
            request_id = next(_REQUEST_IDS)
        record = RequestRecord(request_id, request.path, time.monotonic(), f"{REQUEST_ID_HEADER}: {request_id}\r\n")
        if self._settings.tracer is not None:
            from router.telemetry.tracing import RouterSpans

            record.spans = RouterSpans(self._settings.tracer, request_id, record.path, record.began, request.headers)
        self.open[id(record)] = record
        return record

    def end(self, record: RequestRecord) -> None:
        """Closes a record. If it has no status, its handler was cancelled because the client left."""
        record.ended = time.monotonic()
        record.status = record.status or CLIENT_CLOSED
        del self.open[id(record)]
        self.recent.append(record)

        metrics = self._metrics
        metrics.totals.requests_by_status[record.status] += 1
        self._num_ended_tokens += record.num_streamed_tokens
        if record.attempts:
            metrics.admission.observe(record.attempts[0].began - record.began)
        if record.status == 200:
            metrics.duration.observe(record.ended - record.began)

        if record.spans is not None:
            record.spans.end(record.status, [(attempt.outcome, attempt.ended) for attempt in record.attempts])
            record.spans = None
        if self._settings.log_requests or record.status >= 500:
            _log_request(record)
        record.error = ""  # it may be long, and the record is kept

    def _count_streamed_tokens(self) -> int:
        return self._num_ended_tokens + sum(record.num_streamed_tokens for record in self.open.values())


def _log_request(record: RequestRecord) -> None:
    facts: dict[str, object] = {"path": record.path, "status": record.status, "attempts": len(record.attempts)}
    admitted = 0.0
    if record.attempts:
        admitted = record.attempts[0].began
        facts["prefill"] = record.attempts[-1].prefill
        facts["decode"] = record.attempts[-1].decode
    for name, moment in (("admission", admitted), ("first_event", record.first_event), ("total", record.ended)):
        if moment:
            facts[f"{name}_ms"] = round((moment - record.began) * 1000, 2)

    extra = {"request_id": record.id, "facts": facts}
    if record.status >= 500:
        log.warning("%s", record.error, extra=extra)
    else:  # the reason for a 4xx may quote the body
        log.info("%s", {200: "answered", CLIENT_CLOSED: "given up"}.get(record.status, "refused"), extra=extra)
