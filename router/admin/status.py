"""The cluster at a glance: /status, and the live page that shows it."""

import functools
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from importlib import resources
from itertools import islice
from typing import Any

import msgspec
from aiohttp import web

from router.protocol.headers import StageTimes
from router.protocol.health import HealthReport
from router.state import RouterState
from router.telemetry.record import RequestRecord
from router.workers.worker import Worker

NUM_WATERFALLS = 40  # the latest requests are shown as these, and so are up to half as many that are open
PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


async def serve_page_file(request: web.BaseRequest) -> web.Response:
    """The page holds no data, and so needs no key."""
    name, content_type = PAGE_FILES[request.path]
    return web.Response(text=_read_page_file(name), content_type=content_type, headers=PAGE_HEADERS)


@functools.cache
def _read_page_file(name: str) -> str:
    return resources.files("router.admin").joinpath("page", name).read_text("utf-8")


class _RequestView:
    """A request's record, with the stage times of its attempts parsed."""

    def __init__(self, record: RequestRecord) -> None:
        self.record = record
        self.attempts = [(attempt, attempt.stages()) for attempt in record.attempts]
        self._known_stages = [stages for _, stages in self.attempts if stages is not None]
        self._first_stages = self._known_stages[0] if self._known_stages else None

    def latencies(self, now: float) -> dict[str, Any] | None:
        """Its time to first token and per further token. None unless it was answered, and the first is known."""
        record = self.record
        first_token_at = self._first_token_at()
        if record.status != 200 or not first_token_at:
            return None
        per_token = None
        _, last_timings = self.attempts[-1]
        if record.first_event or last_timings:  # after a migration, nobody says how long a whole answer has grown
            num_choices = self._first_stages.choices if self._first_stages else 1
            num_further_tokens = self._num_tokens() / num_choices - 1
            if num_further_tokens > 0:
                per_token = max(0.0, record.ended - first_token_at) / num_further_tokens
        return {"age": now - record.ended, "first_token": first_token_at - record.began, "per_token": per_token}

    def waterfall(self, now: float) -> dict[str, Any]:
        record = self.record
        end = record.ended or now
        return {
            "id": record.id,
            "path": record.path,
            "status": record.status or None,
            "age": now - record.began,
            "seconds": end - record.began,
            "prompt_tokens": self._first_stages and self._first_stages.prompt_tokens,
            "cached_tokens": self._first_stages and self._first_stages.cached_tokens,
            "tokens": self._num_tokens(),
            "attempts": [
                {"prefill": attempt.prefill, "decode": attempt.decode, "outcome": attempt.outcome or None}
                for attempt in record.attempts
            ],
            "bars": self._bars(end),
        }

    def _bars(self, end: float) -> list[dict[str, Any]]:
        """Divides its whole time into stages, without gaps or overlaps."""
        stage_ends: list[tuple[str, float]] = []
        for attempt, stages in self.attempts:
            stage_ends.append(("retry" if stage_ends else "admission", attempt.began))
            if stages is not None:  # its stages are counted back from the first token
                first_token_at = attempt.began + stages.first_token
                prefilled_at = first_token_at - stages.transfer
                stage_ends.append(("queue", prefilled_at - stages.prefill))
                stage_ends.append(("prefill", prefilled_at))
                stage_ends.append(("transfer", first_token_at))
            attempt_end = attempt.ended or end
            has_decoded = stages is not None or 0 < self.record.first_event <= attempt_end
            stage_ends.append(("decode" if has_decoded else "wait", attempt_end))
        stage_ends.append(("retry" if stage_ends else "admission", end))  # what is left after the last attempt

        bars = []
        start = self.record.began
        for stage, stage_end in stage_ends:
            stop = min(stage_end, end)
            if stop > start:
                bars.append({"stage": stage, "start": start - self.record.began, "seconds": stop - start})
                start = stop
        return bars

    def _first_token_at(self) -> float:
        """As seen in the stream, or else as its worker said. 0 if neither is known."""
        reported = (attempt.began + stages.first_token for attempt, stages in self.attempts if stages)
        return self.record.first_event or next(reported, 0.0)

    def _num_tokens(self) -> int:
        return max([self.record.num_streamed_tokens, *(stages.tokens for stages in self._known_stages)])


@dataclass(frozen=True)
class StatusRoute:
    state: RouterState

    async def handle(self, _: web.BaseRequest) -> web.Response:
        state = self.state
        now = time.monotonic()
        open_records = state.request_log.open.values()
        records = [*islice(reversed(open_records), NUM_WATERFALLS // 2), *state.request_log.recent]
        views = [_RequestView(record) for record in sorted(records, key=lambda record: -record.began)]
        shown = [view for number, view in enumerate(views) if number < NUM_WATERFALLS or not view.record.ended]
        points = list(filter(None, (view.latencies(now) for view in views)))

        serving_both_roles = state.registry.model_index.workers_serving_both_roles()
        workers = sorted(state.registry.workers.values(), key=lambda worker: worker.role != "prefill")
        content = {
            "draining": state.draining,
            "open_requests": state.num_open_requests,
            "queued_requests": len([record for record in open_records if not record.attempts]),
            "workers": [_describe_worker(worker, worker in serving_both_roles) for worker in workers],
            "balance": [{"model": model, "verdict": reason} for model, reason in state.balance_reasons.items()],
            "switches": [
                {"age": now - switch.at, "url": switch.url, "role": switch.role, "reason": switch.reason}
                for switch in sorted(state.registry.switches, reverse=True)
            ],
            "transfers": _summarize_transfers(views),
            "latency": {name: _percentiles([point[name] for point in points]) for name in ("first_token", "per_token")},
            "points": points,
            "requests": [view.waterfall(now) for view in shown],
        }
        return web.Response(body=msgspec.json.encode(content), content_type="application/json")


def _describe_worker(worker: Worker, serves_both_roles: bool) -> dict[str, Any]:
    report = worker.health if worker.reachable else HealthReport()
    return {
        **worker.url_and_role,
        "pod": worker.labels.get("pod"),
        "model": worker.model,
        "status": worker.status,
        "serves_both_roles": serves_both_roles,
        "pool_tokens": worker.pool_tokens,
        "requests": report.requests,
        "waiting_tokens": report.waiting_tokens,
        "pool_use": report.pool_use,
        "quarantined_tokens": report.quarantined_tokens,
        "spec_accept_length": report.spec_accept_length,
    }


def _summarize_transfers(views: list[_RequestView]) -> list[dict[str, Any]]:
    """The hand-overs of these requests, by their two workers and their backend."""
    links: defaultdict[tuple[str, str, str], list[StageTimes]] = defaultdict(list)
    for view in views:
        for attempt, stages in view.attempts:
            if attempt.prefill and stages and stages.transfer_backend:
                links[attempt.prefill, attempt.decode, stages.transfer_backend].append(stages)
    return [
        {
            "prefill": prefill,
            "decode": decode,
            "backend": backend,
            "count": len(transfers),
            "bytes": sum(stages.transfer_bytes for stages in transfers),
            "wait": statistics.median(stages.transfer for stages in transfers),
        }
        for (prefill, decode, backend), transfers in sorted(links.items())
    ]


def _percentiles(values: list[float | None]) -> dict[str, float] | None:
    known = sorted(value for value in values if value is not None)
    if not known:
        return None
    return {f"p{percent}": known[len(known) * percent // 100] for percent in (50, 90, 99)}
