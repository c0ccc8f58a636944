"""Takes in each request's record, for the metrics, the log, the trace and the live page."""

import logging
import time
from collections import deque

from aiohttp import web

from router.metrics import Metrics
from router.record import Record
from router.settings import Settings

log = logging.getLogger(__name__)

KEPT = 500


class Journal:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.open: dict[int, Record] = {}  # oldest first
        self.recent: deque[Record] = deque(maxlen=KEPT)
        self._settings, self._metrics = settings, metrics
        self._tokens = 0  # of the requests that have ended
        metrics.totals.tokens = lambda: self._tokens + sum(record.tokens for record in self.open.values())

    def begin(self, request: web.BaseRequest) -> Record:
        record = Record.of(request)
        self.open[id(record)] = record
        if self._settings.tracer is not None:
            from router.tracing import Trace

            record.trace = Trace(self._settings.tracer, record, request.headers)
        return record

    def end(self, record: Record, status: int, cause: str) -> None:
        record.status, record.ended, metrics = status, time.monotonic(), self._metrics
        self.recent.append(self.open.pop(id(record)))
        metrics.totals.outcomes[status] += 1
        self._tokens += record.tokens
        if record.stays:
            metrics.admission.observe(record.stays[0].began - record.began)
        if status == 200:
            metrics.duration.observe(record.ended - record.began)
        if record.trace is not None:
            record.trace.end(record)
            record.trace = None
        if self._settings.log_requests or status >= 500:
            self._log(record, cause)

    @staticmethod
    def _log(record: Record, cause: str) -> None:
        facts: dict[str, object] = {"path": record.path, "status": record.status, "attempts": len(record.stays)}
        if record.stays:
            facts |= {"prefill": record.stays[-1].prefill, "decode": record.stays[-1].decode}
        moments = {"admission": record.stays[0].began if record.stays else 0, "first_event": record.first_event}
        for name, moment in (moments | {"total": record.ended}).items():
            if moment:
                facts[f"{name}_ms"] = round((moment - record.began) * 1000, 2)
        failed = record.status >= 500  # the reason for a 4xx may quote the body
        said = cause if failed else {200: "answered", 499: "given up"}.get(record.status, "refused")
        log.log(
            logging.WARNING if failed else logging.INFO, "%s", said, extra={"request_id": record.id, "facts": facts}
        )
