"""A request's OpenTelemetry spans in the balancer. Those of its workers hang from its attempts."""

import time
from collections.abc import Mapping, Sequence

from opentelemetry import propagate, trace

HARMLESS_OUTCOMES = ("", "moved", "requeued", "reconnected")


class RouterSpans:
    """The span of one request, with a child for its admission and one for each attempt."""

    def __init__(
        self, tracer: trace.Tracer, request_id: str, path: str, began: float, client_headers: Mapping[str, str]
    ) -> None:
        """`began` is the present, on the monotonic clock."""
        self._tracer = tracer
        self._began = began
        self._began_ns = time.time_ns()
        self._span = tracer.start_span(
            f"POST {path}",
            context=propagate.extract(client_headers),
            kind=trace.SpanKind.SERVER,
            attributes={"pdserve.request_id": request_id},
            start_time=self._began_ns,
        )
        self._context = trace.set_span_in_context(self._span)
        self._attempts: list[trace.Span] = []
        self._prepared: trace.Span | None = None  # of workers that do not have the request yet

    def prepare_attempt(self, prefill_url: str | None, decode_url: str) -> str:
        """Starts an attempt's span, and returns the header lines that name it to the workers."""
        if not self._attempts:
            self._tracer.start_span("admission", self._context, start_time=self._began_ns).end()
        self._drop_prepared()
        attributes = {"pdserve.prefill": prefill_url or "", "pdserve.decode": decode_url}
        self._prepared = self._tracer.start_span("attempt", self._context, trace.SpanKind.CLIENT, attributes)
        headers: dict[str, str] = {}
        propagate.inject(headers, trace.set_span_in_context(self._prepared))
        return "".join(f"{name}: {value}\r\n" for name, value in headers.items() if value.isprintable())

    def begin_attempt(self) -> None:
        assert self._prepared is not None
        self._attempts.append(self._prepared)
        self._prepared = None

    def end(self, status: int, attempt_ends: Sequence[tuple[str, float]]) -> None:
        """Ends all the spans. Each attempt comes with its outcome and the time of that, or 0 if it lasted until now."""
        self._drop_prepared()
        for span, (outcome, ended) in zip(self._attempts, attempt_ends, strict=True):
            if outcome:
                span.set_attribute("pdserve.outcome", outcome)
            if outcome not in HARMLESS_OUTCOMES:
                span.set_status(trace.StatusCode.ERROR, outcome)
            span.end(self._began_ns + int((ended - self._began) * 1e9) if ended else None)
        self._span.set_attribute("http.response.status_code", status)
        if status >= 500:
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()

    def _drop_prepared(self) -> None:
        """Ends the span of a migration that came to nothing."""
        if self._prepared is not None:
            self._prepared.set_attribute("pdserve.outcome", "did not move")
            self._prepared.end()
            self._prepared = None
