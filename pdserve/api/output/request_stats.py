"""Records where each request's time went on this worker: for metrics, the log, traces and our balancer."""

import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from pdserve.api.input.headers import RouterHeaders
from pdserve.api.input.processor import PromptState
from pdserve.api.output.choice import Choice, prompts_of
from pdserve.config import WorkerConfig
from pdserve.errors import Failure
from router.protocol.headers import REQUEST_ID_HEADER, STAGES_HEADER
from router.protocol.metrics import FAILURE_CAUSES, LATENCY_BUCKETS, failure_cause

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

log = logging.getLogger(__name__)

HUNG_UP = Failure(499, "the caller hung up")


class RequestStage(NamedTuple):
    """One span of a request's time, such as "queue" or "decode"."""

    name: str
    start: float
    end: float


class WorkerTelemetry:
    """The metrics and the tracer that all of a worker's requests report to."""

    def __init__(self, config: WorkerConfig, tracer: "Tracer | None") -> None:
        disable_created_metrics()
        self.config = config
        self.tracer = tracer
        self.registry = CollectorRegistry()
        self.time_to_first_token = Histogram(
            "pdserve_time_to_first_token_seconds",
            "From a request's arrival at the worker that answers it to its first token",
            buckets=LATENCY_BUCKETS,
            registry=self.registry,
        )
        self.stage_seconds = Histogram(
            "pdserve_stage_seconds",
            "Time in each stage of a request, on the worker that did it",
            ["stage"],
            buckets=LATENCY_BUCKETS,
            registry=self.registry,
        )
        self.failures = Counter("pdserve_failures", "Requests that failed, by cause", ["cause"], registry=self.registry)
        for cause in FAILURE_CAUSES:
            self.failures.labels(cause)  # or a rate would miss the first


class RequestStats:
    """The timings and the outcome of one HTTP request. They are published once, by `record`."""

    def __init__(
        self, telemetry: WorkerTelemetry, headers: RouterHeaders, path: str, http_headers: Mapping[str, str]
    ) -> None:
        self._telemetry = telemetry
        self._headers = headers
        self._path = path
        self._http_headers = http_headers  # they may name a parent span
        self._arrival_time = time.time()
        self._admission_time = 0.0
        self._choices: list[Choice] = []
        self._first_prompt: PromptState | None = None  # to get its first token on this worker
        self._failure: Failure | None = HUNG_UP  # until there is an outcome

    def on_admitted(self, choices: list[Choice]) -> None:
        self._choices = choices
        self._admission_time = time.time()

    def on_output(self, choice: Choice) -> None:
        """Observes the time to first token, at the first output that this worker generated."""
        prompt = choice.prompt
        if self._first_prompt is None and prompt.first_token_time and not prompt.is_resumed:
            self._first_prompt = prompt
            if self._headers.role_in_request != "prefill":
                self._telemetry.time_to_first_token.observe(max(0.0, prompt.first_token_time - self._arrival_time))

    def set_outcome(self, failure: Failure | None) -> None:
        """None is a success."""
        self._failure = failure

    def response_headers(self) -> dict[str, str]:
        """The request's id, or for our balancer, which knows that, its `StageTimes`."""
        if not self._headers.keeps_resume_log:
            return {REQUEST_ID_HEADER: self._headers.request_id}
        prompt = self._first_prompt
        if prompt is None or not self._headers.reads_response:
            return {}
        without_logprobs = msgspec.structs.replace(prompt.prefill_stats, prompt_logprobs=b"")
        stages = {
            **msgspec.to_builtins(without_logprobs),
            "first_token": (prompt.first_token_time or self._arrival_time) - self._arrival_time,
            "choices": len(self._choices),
            **self._token_counts(),
        }
        return {STAGES_HEADER: msgspec.json.encode(stages).decode()}

    def record(self) -> None:
        """Publishes the request that has ended to the metrics, the log and the tracer."""
        telemetry = self._telemetry
        now = time.time()
        stages = self._stages(now)
        status = 200 if self._failure is None else self._failure.status
        if self._failure is None:
            for stage in stages:
                telemetry.stage_seconds.labels(stage.name).observe(max(0.0, stage.end - stage.start))
        elif self._failure is not HUNG_UP:  # that is also how a balancer takes a request away
            telemetry.failures.labels(failure_cause(status)).inc()
        if telemetry.config.log_requests or telemetry.config.log_prompts or status >= 500:
            self._log(stages, status)
        if telemetry.tracer is not None:
            self._trace(telemetry.tracer, stages, status, now)

    def _stages(self, now: float) -> list[RequestStage]:
        """The stages that the request went through on this worker, one after the other."""
        admitted = self._admission_time
        if self._headers.migration_phase == "precopy":
            return [RequestStage("copy", self._arrival_time, now)]
        parse = RequestStage("parse", self._arrival_time, admitted or now)
        prompt = self._first_prompt
        if prompt is None:
            return [parse, RequestStage("resume", admitted, now)] if admitted and self._headers.is_resumed else [parse]

        # The engine reports durations. They are laid end to end from the admission, and cut at the first token.
        stats = prompt.prefill_stats
        first_token = prompt.first_token_time or now
        queue = RequestStage("queue", admitted, min(first_token, admitted + stats.queue))
        prefill = RequestStage("prefill", queue.end, min(first_token, queue.end + stats.prefill))
        if self._headers.role_in_request == "prefill":
            return [parse, queue, prefill, RequestStage("transfer", prefill.end, first_token)]
        if stats.transfer_backend:
            return [parse, RequestStage("receive", admitted, first_token), RequestStage("decode", first_token, now)]
        return [parse, queue, prefill, RequestStage("decode", prefill.end, now)]

    def _token_counts(self) -> dict[str, int]:
        return {
            "prompt_tokens": sum(len(prompt.request.prompt) for prompt in prompts_of(self._choices)),
            "tokens": sum(len(choice.tokens) for choice in self._choices),
        }

    def _facts(self, status: int) -> dict[str, Any]:
        """The fields that the log line and the span share."""
        facts: dict[str, Any] = {"path": self._path, "status": status, **self._token_counts()}
        if self._first_prompt is not None:
            stats = self._first_prompt.prefill_stats
            facts["cached_tokens"] = stats.cached_tokens
            if stats.transfer_backend:
                facts["transfer_backend"] = stats.transfer_backend
                facts["transfer_bytes"] = stats.transfer_bytes
        return facts

    def _log(self, stages: list[RequestStage], status: int) -> None:
        facts = self._facts(status)
        for stage in stages:
            facts[f"{stage.name}_ms"] = round((stage.end - stage.start) * 1000, 2)
        if self._telemetry.config.log_prompts:
            facts["prompts"] = [prompt.input.prompt for prompt in prompts_of(self._choices)]
        if self._failure is None:
            message = "answered"
        elif status >= 499:
            message = self._failure.message
        else:
            message = "refused"  # the reason for a 4xx may quote the body
        level = logging.WARNING if status >= 500 else logging.INFO
        log.log(level, "%s", message, extra={"request_id": self._headers.request_id, "facts": facts})

    def _trace(self, tracer: "Tracer", stages: list[RequestStage], status: int, now: float) -> None:
        """Emits a span for the request, with a child for each stage."""
        from opentelemetry import propagate, trace

        facts = self._facts(status) | {"request_id": self._headers.request_id}
        span = tracer.start_span(
            f"{self._headers.worker_role} worker",
            propagate.extract(self._http_headers),
            trace.SpanKind.SERVER,
            {f"pdserve.{name}": value for name, value in facts.items()},
            start_time=int(self._arrival_time * 1e9),
        )
        for stage in stages:
            child = tracer.start_span(stage.name, trace.set_span_in_context(span), start_time=int(stage.start * 1e9))
            child.end(int(max(stage.start, stage.end) * 1e9))
        if self._failure is not None and status >= 500:
            span.set_status(trace.StatusCode.ERROR, self._failure.message)
        span.end(int(now * 1e9))
