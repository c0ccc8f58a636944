"""Routes that tell every worker to do something."""

import math
from dataclasses import dataclass
from urllib.parse import urlencode

import msgspec
from aiohttp import web

from router.admin.fan_out import FanOut
from router.errors import RouteError
from router.http.body import read_json
from router.workers.registry import WorkerRegistry


class AbortRequestBody(msgspec.Struct, omit_defaults=True):
    rid: str | None = None
    abort_all: bool | None = None


@dataclass(frozen=True)
class BroadcastRoutes:
    fleet: WorkerRegistry

    async def flush_cache(self, request: web.BaseRequest) -> web.Response:
        query = f"?{urlencode({'timeout': _seconds(request.query['timeout'])})}" if "timeout" in request.query else ""
        survey = FanOut(self.fleet, request, f"/flush_cache{query}", bytes, "POST", slow=True)
        count = len(await survey.ask_all())
        survey.require_all()
        counts = {"workers_flushed": count, "total_workers": count}
        return web.json_response({"status": "success", "message": "every worker has flushed its cache", **counts})

    async def abort_request(self, request: web.BaseRequest) -> web.Response:
        body = msgspec.json.encode(
            await read_json(request, AbortRequestBody, "request to abort", self.fleet.body_budget)
        )
        survey = FanOut(self.fleet, request, "/abort_request", bytes, "POST", body)
        await survey.ask_all(
            worker for worker in self.fleet.monitored() if worker.reachable and worker.status != "starting"
        )
        survey.require_all()
        return web.Response()


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise RouteError(400, "timeout must be a number of seconds, 0 or more")
