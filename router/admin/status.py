"""The cluster at a glance: /status, and the page that shows it."""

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

from router.protocol.health import HealthReport
from router.telemetry.record import RequestRecord, StageTimes
from router.telemetry.request_log import RequestLog
from router.workers.registry import WorkerRegistry
from router.workers.worker import Worker

SHOWN = 40  # waterfalls, of which half may be of open requests
FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
)


async def page(request: web.BaseRequest) -> web.Response:
    """It holds no data, and so needs no key."""
    name, kind = FILES[request.path]
    headers = {"content-security-policy": POLICY, "x-content-type-options": "nosniff", "cache-control": "no-cache"}
    return web.Response(text=_file(name), content_type=kind, headers=headers)


@functools.cache
def _file(name: str) -> str:
    return resources.files("router").joinpath("page", name).read_text("utf-8")


@dataclass(frozen=True)
class StatusRoute:
    fleet: WorkerRegistry
    journal: RequestLog

    async def show(self, _: web.BaseRequest) -> web.Response:
        now, running = time.monotonic(), list(islice(reversed(self.journal.open.values()), SHOWN // 2))
        records = sorted([*running, *self.journal.recent], key=lambda record: -record.began)
        said = [[stay.read_stages() for stay in record.attempts] for record in records]
        points = [point for pair in zip(records, said, strict=True) if (point := _point(*pair, now))]
        shown = [
            pair for number, pair in enumerate(zip(records, said, strict=True)) if number < SHOWN or not pair[0].ended
        ]
        alone = self.fleet.model_index.workers_serving_both_roles()
        workers = sorted(self.fleet.workers.values(), key=lambda worker: worker.role != "prefill")
        content = {
            "draining": self.fleet.draining,
            "open_requests": self.fleet.open_requests,
            "queued_requests": sum(not record.attempts for record in self.journal.open.values()),
            "workers": [_worker(worker, worker in alone) for worker in workers],
            "balance": [{"model": model, "verdict": verdict} for model, verdict in self.fleet.balance_reasons.items()],
            "switches": [
                {"age": now - at, "url": url, "role": role, "reason": reason}
                for at, url, role, reason in sorted(self.fleet.switches, reverse=True)
            ],
            "transfers": _transfers(records, said),
            "latency": {name: _summary([point[name] for point in points]) for name in ("first_token", "per_token")},
            "points": points,
            "requests": [_request(*pair, now) for pair in shown],
        }
        return web.Response(body=msgspec.json.encode(content), content_type="application/json")


def _worker(worker: Worker, alone: bool) -> dict[str, Any]:
    about = {"pod": worker.labels.get("pod"), "model": worker.model, "status": worker.status}
    usage = (worker.health if worker.reachable else HealthReport()).usage
    return worker.about | about | {"serves_both_roles": alone, "pool_tokens": worker.pool_tokens} | usage


def _transfers(records: list[RequestRecord], said: list[list[StageTimes | None]]) -> list[dict[str, Any]]:
    links: defaultdict[tuple[str, str, str], list[StageTimes]] = defaultdict(list)
    for record, all_stages in zip(records, said, strict=True):
        for stay, stages in zip(record.attempts, all_stages, strict=True):
            if stay.prefill and stages and stages.transfer_backend:
                links[stay.prefill, stay.decode, stages.transfer_backend].append(stages)
    return [
        dict(zip(("prefill", "decode", "backend"), link, strict=True))
        | {"count": len(each), "bytes": sum(stages.transfer_bytes for stages in each)}
        | {"wait": statistics.median(stages.transfer for stages in each)}
        for link, each in sorted(links.items())
    ]


def _first_token(record: RequestRecord, said: list[StageTimes | None]) -> float:
    told = (stay.began + stages.first_token for stay, stages in zip(record.attempts, said, strict=True) if stages)
    return record.first_event or next(told, 0.0)


def _tokens(record: RequestRecord, said: list[StageTimes | None]) -> int:
    return max([record.tokens, *(stages.tokens for stages in said if stages)])


def _point(record: RequestRecord, said: list[StageTimes | None], now: float) -> dict[str, Any] | None:
    if record.status != 200 or not (first := _first_token(record, said)):
        return None
    sizes = next(filter(None, said), None)
    counted = record.first_event or said[-1]  # after a move, nobody says how long a whole answer has grown
    later = _tokens(record, said) / (sizes.choices if sizes else 1) - 1 if counted else 0
    per_token = max(0.0, record.ended - first) / later if later > 0 else None
    return {"age": now - record.ended, "first_token": first - record.began, "per_token": per_token}


def _summary(values: list[float | None]) -> dict[str, float] | None:
    known = sorted(value for value in values if value is not None)
    return {f"p{share}": known[len(known) * share // 100] for share in (50, 90, 99)} if known else None


def _request(record: RequestRecord, said: list[StageTimes | None], now: float) -> dict[str, Any]:
    end = record.ended or now
    marks: list[tuple[str, float]] = []  # each bar's name and end
    for stay, stages in zip(record.attempts, said, strict=True):
        marks.append(("retry" if marks else "admission", stay.began))
        if stages is not None:
            first = stay.began + stages.first_token
            computed = first - stages.transfer
            marks += [("queue", computed - stages.prefill), ("prefill", computed), ("transfer", first)]
        spoke = stages is not None or 0 < record.first_event <= (stay.ended or end)
        marks.append(("decode" if spoke else "wait", stay.ended or end))
    marks.append(("retry" if marks else "admission", end))  # what is left after the last
    bars, start = [], record.began
    for name, stop in marks:
        if (stop := min(stop, end)) > start:
            bars.append({"stage": name, "start": start - record.began, "seconds": stop - start})
            start = stop
    sizes = next(filter(None, said), None)
    return {
        "id": record.id,
        "path": record.path,
        "status": record.status or None,
        "age": now - record.began,
        "seconds": end - record.began,
        "prompt_tokens": sizes and sizes.prompt_tokens,
        "cached_tokens": sizes and sizes.cached_tokens,
        "tokens": _tokens(record, said),
        "attempts": [{"prefill": s.prefill, "decode": s.decode, "outcome": s.outcome or None} for s in record.attempts],
        "bars": bars,
    }
