"""Where one request's time went on this worker, for metrics, the log, traces and our balancer."""

import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from pdserve.api.input.headers import ID_HEADER, RouterHeaders
from pdserve.api.output.choice import Choice
from pdserve.config import WorkerConfig
from pdserve.errors import Failure

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

log = logging.getLogger(__name__)

STAGES_HEADER = "x-pdserve-stages"
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 1000)
CAUSES = {409: "incompatible", 429: "overloaded", 500: "internal", 502: "transfer", 503: "unavailable", 504: "deadline"}
HUNG_UP = Failure(499, "the caller hung up")

Stage = tuple[str, float, float]  # its name, start and end


class WorkerTelemetry:
    def __init__(self, config: WorkerConfig, tracer: "Tracer | None") -> None:
        disable_created_metrics()
        self.config, self.tracer, self.registry = config, tracer, CollectorRegistry()
        text = "From a request's arrival at the worker that answers it to its first token"
        self.first_token = Histogram(
            "pdserve_time_to_first_token_seconds", text, buckets=SECONDS, registry=self.registry
        )
        text = "Time in each stage of a request, on the worker that did it"
        self.stages = Histogram("pdserve_stage_seconds", text, ["stage"], buckets=SECONDS, registry=self.registry)
        self.failures = Counter("pdserve_failures", "Requests that failed, by cause", ["cause"], registry=self.registry)
        for cause in ("invalid", *CAUSES.values()):
            self.failures.labels(cause)  # or a rate would miss the first


class RequestStats:
    def __init__(self, observer: WorkerTelemetry, caller: RouterHeaders, path: str, headers: Mapping[str, str]) -> None:
        self._observer, self._caller, self._path, self._headers = observer, caller, path, headers
        self._arrived, self._admitted = time.time(), 0.0
        self._choices: list[Choice] = []
        self._first: Choice | None = None  # to get a token, unless it got that on another worker
        self._failure: Failure | None = HUNG_UP

    def admitted(self, choices: list[Choice]) -> None:
        self._choices, self._admitted = choices, time.time()

    def progressed(self, choice: Choice) -> None:
        if (
            self._first is None
            and choice.prompt.first_token_time
            and choice.prompt.index not in self._caller.past.prompts
        ):
            self._first = choice
            if self._caller.role != "prefill":
                self._observer.first_token.observe(max(0.0, choice.prompt.first_token_time - self._arrived))

    def settled(self, failure: Failure | None = None) -> None:
        self._failure = failure

    def headers(self) -> dict[str, str]:
        own = {} if self._caller.keeps_resume_log else {ID_HEADER: self._caller.request_id}  # our balancer knows it
        if self._caller.keeps_resume_log and self._caller.reads_response and self._first is not None:
            prompt = self._first.prompt
            receipt = msgspec.structs.replace(prompt.prefill_stats, scores=b"")
            first_token = (prompt.first_token_time or self._arrived) - self._arrived
            said = (
                msgspec.structs.asdict(receipt)
                | {"first_token": first_token, "choices": len(self._choices)}
                | self._sizes()
            )
            own[STAGES_HEADER] = msgspec.json.encode(said).decode()
        return own

    def end(self) -> None:
        observer, failure, now = self._observer, self._failure, time.time()
        stages, status = self._stages(now), failure.status if failure else 200
        if failure is None:
            for name, start, end in stages:
                observer.stages.labels(name).observe(max(0.0, end - start))
        elif failure is not HUNG_UP:  # that is also how a balancer takes a request away
            observer.failures.labels(CAUSES.get(status, "invalid")).inc()
        if (config := observer.config).log_requests or config.log_prompts or status >= 500:
            facts = self._facts(status) | {f"{name}_ms": round((end - start) * 1000, 2) for name, start, end in stages}
            if config.log_prompts:
                facts["prompts"] = [
                    choice.prompt.input.prompt for choice in self._choices if not choice.index_in_prompt
                ]
            # The reason for a 4xx may quote the body.
            said = "answered" if failure is None else failure.message if status >= 499 else "refused"
            extra = {"request_id": self._caller.request_id, "facts": facts}
            log.log(logging.WARNING if status >= 500 else logging.INFO, "%s", said, extra=extra)
        if observer.tracer is not None:
            self._trace(observer.tracer, stages, status, now)

    def _stages(self, now: float) -> list[Stage]:
        stages: list[Stage] = [("parse", self._arrived, self._admitted or now)]
        if (crossing := self._caller.past.crossing) is not None and not crossing.whole:
            return [("copy", self._arrived, now)]
        if self._first is None:
            return stages + [("resume", self._admitted, now)] * bool(self._admitted and self._caller.past.prompts)
        receipt, first = self._first.prompt.prefill_stats, self._first.prompt.first_token_time or now
        admitted = min(first, self._admitted + receipt.queue)
        computed = min(first, admitted + receipt.prefill)
        computing: list[Stage] = [("queue", self._admitted, admitted), ("prefill", admitted, computed)]
        if self._caller.role == "prefill":
            return [*stages, *computing, ("transfer", computed, first)]
        before = [("receive", self._admitted, first)] if receipt.transfer_backend else computing
        return [*stages, *before, ("decode", before[-1][2], now)]

    def _sizes(self) -> dict[str, int]:
        prompts = sum(len(choice.prompt.request.prompt) for choice in self._choices if not choice.index_in_prompt)
        return {"prompt_tokens": prompts, "tokens": sum(len(choice.tokens) for choice in self._choices)}

    def _facts(self, status: int) -> dict[str, Any]:
        facts: dict[str, Any] = {"path": self._path, "status": status} | self._sizes()
        if self._first is not None:
            facts["cached_tokens"] = (receipt := self._first.prompt.prefill_stats).cached_tokens
            if receipt.transfer_backend:
                facts |= {"transfer_backend": receipt.transfer_backend, "transfer_bytes": receipt.transfer_bytes}
        return facts

    def _trace(self, tracer: "Tracer", stages: list[Stage], status: int, now: float) -> None:
        from opentelemetry import propagate, trace

        facts = self._facts(status) | {"request_id": self._caller.request_id}
        attributes = {f"pdserve.{name}": value for name, value in facts.items()}
        parent, name = propagate.extract(self._headers), f"{self._caller.worker_role} worker"
        span = tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes, start_time=int(self._arrived * 1e9))
        for name, start, end in stages:
            stage = tracer.start_span(name, trace.set_span_in_context(span), start_time=int(start * 1e9))
            stage.end(int(max(start, end) * 1e9))
        if self._failure is not None and status >= 500:
            span.set_status(trace.StatusCode.ERROR, self._failure.message)
        span.end(int(now * 1e9))
