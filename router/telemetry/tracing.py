"""A request's spans in the balancer. Those of its workers hang from its attempts."""

import time
from collections.abc import Mapping

from opentelemetry import propagate, trace

from router.telemetry.record import RequestRecord


class RouterSpans:
    def __init__(self, tracer: trace.Tracer, record: RequestRecord, headers: Mapping[str, str]) -> None:
        self._tracer, self._began = tracer, time.time_ns()
        name, attributes = f"POST {record.path}", {"pdserve.request_id": record.id}
        parent = propagate.extract(headers)
        self._span = tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes, start_time=self._began)
        self._context, self._origin = trace.set_span_in_context(self._span), record.began
        self._attempts: list[trace.Span] = []
        self._next: trace.Span | None = None  # of a worker that is about to take over

    def begin(self, prefill: str | None, decode: str) -> str:
        """The header lines for an attempt's workers."""
        if not self._attempts:
            self._tracer.start_span("admission", self._context, start_time=self._began).end()
        self._drop_next()
        attributes = {"pdserve.prefill": prefill or "", "pdserve.decode": decode}
        self._next = self._tracer.start_span("attempt", self._context, trace.SpanKind.CLIENT, attributes)
        headers: dict[str, str] = {}
        propagate.inject(headers, trace.set_span_in_context(self._next))
        return "".join(f"{name}: {value}\r\n" for name, value in headers.items() if value.isprintable())

    def took_over(self) -> None:
        assert self._next is not None
        self._attempts.append(self._next)
        self._next = None

    def _drop_next(self) -> None:
        if self._next is not None:
            self._next.set_attribute("pdserve.outcome", "did not move")
            self._next.end()
        self._next = None

    def end(self, record: RequestRecord) -> None:
        self._drop_next()
        for span, stay in zip(self._attempts, record.attempts, strict=True):
            if stay.outcome:
                span.set_attribute("pdserve.outcome", stay.outcome)
            if stay.outcome not in ("", "moved", "requeued", "reconnected"):
                span.set_status(trace.StatusCode.ERROR, stay.outcome)
            span.end(self._began + int((stay.ended - self._origin) * 1e9) if stay.ended else None)
        self._span.set_attribute("http.response.status_code", record.status)
        if record.status >= 500:
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()
