"""Takes in each request's record, for the metrics, the log, the trace and the live page."""

import logging
import time
from collections import deque

from aiohttp import web

from router.settings import RouterSettings
from router.telemetry.metrics import RouterMetrics
from router.telemetry.record import RequestRecord

log = logging.getLogger(__name__)

MAX_RECENT = 500


class RequestLog:
    def __init__(self, settings: RouterSettings, metrics: RouterMetrics) -> None:
        self.open: dict[int, RequestRecord] = {}  # oldest first
        self.recent: deque[RequestRecord] = deque(maxlen=MAX_RECENT)
        self._settings, self._metrics = settings, metrics
        self._tokens = 0  # of the requests that have ended
        metrics.totals.tokens = lambda: self._tokens + sum(record.tokens for record in self.open.values())

    def begin(self, request: web.BaseRequest) -> RequestRecord:
        record = RequestRecord.of(request)
        self.open[id(record)] = record
        if self._settings.tracer is not None:
            from router.telemetry.tracing import RouterSpans

            record.trace = RouterSpans(self._settings.tracer, record, request.headers)
        return record

    def end(self, record: RequestRecord, status: int, cause: str) -> None:
        record.status, record.ended, metrics = status, time.monotonic(), self._metrics
        self.recent.append(self.open.pop(id(record)))
        metrics.totals.outcomes[status] += 1
        self._tokens += record.tokens
        if record.attempts:
            metrics.admission.observe(record.attempts[0].began - record.began)
        if status == 200:
            metrics.duration.observe(record.ended - record.began)
        if record.trace is not None:
            record.trace.end(record)
            record.trace = None
        if self._settings.log_requests or status >= 500:
            self._log(record, cause)

    @staticmethod
    def _log(record: RequestRecord, cause: str) -> None:
        facts: dict[str, object] = {"path": record.path, "status": record.status, "attempts": len(record.attempts)}
        if record.attempts:
            facts |= {"prefill": record.attempts[-1].prefill, "decode": record.attempts[-1].decode}
        moments = {"admission": record.attempts[0].began if record.attempts else 0, "first_event": record.first_event}
        for name, moment in (moments | {"total": record.ended}).items():
            if moment:
                facts[f"{name}_ms"] = round((moment - record.began) * 1000, 2)
        failed = record.status >= 500  # the reason for a 4xx may quote the body
        said = cause if failed else {200: "answered", 499: "given up"}.get(record.status, "refused")
        log.log(
            logging.WARNING if failed else logging.INFO, "%s", said, extra={"request_id": record.id, "facts": facts}
        )
