"""The routes that pass a command on to every worker."""

import math
from dataclasses import dataclass
from urllib.parse import urlencode

import msgspec
from aiohttp import web

from router.admin.fan_out import FanOut
from router.errors import RouteError
from router.http.body import read_json
from router.protocol.health import STARTING
from router.proxy.relay import RequestProxy
from router.state import RouterState


class AbortRequestBody(msgspec.Struct, omit_defaults=True):
    rid: str | None = None
    abort_all: bool | None = None


@dataclass(frozen=True)
class BroadcastRoutes:
    state: RouterState
    proxy: RequestProxy

    async def flush_cache(self, request: web.BaseRequest) -> web.Response:
        path = "/flush_cache"
        if "timeout" in request.query:
            path += "?" + urlencode({"timeout": _parse_timeout(request.query["timeout"])})
        fan_out = FanOut(self.state, request, path, bytes, "POST", slow=True)
        flushed = await fan_out.ask_all(self.state.registry.workers.values())
        fan_out.raise_if_any_failed()
        counts = {"workers_flushed": len(flushed), "total_workers": len(flushed)}
        return web.json_response({"status": "success", "message": "every worker has flushed its cache", **counts})

    async def abort_request(self, request: web.BaseRequest) -> web.Response:
        """Aborts requests wherever they are: in the balancer's queue, or on a worker, even one that was removed."""
        body = await read_json(request, AbortRequestBody, "request to abort", self.state.body_budget)
        if body.abort_all:
            self.proxy.abort(None)
        elif body.rid:
            self.proxy.abort(body.rid)
        fan_out = FanOut(self.state, request, "/abort_request", bytes, "POST", msgspec.json.encode(body))
        workers = self.state.registry.monitored()
        await fan_out.ask_all(worker for worker in workers if worker.reachable and worker.status != STARTING)
        fan_out.raise_if_any_failed()
        return web.Response()


def _parse_timeout(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise RouteError(400, "timeout must be a number of seconds, 0 or more")
