"""Routes that tell every worker to do something."""

import math
from dataclasses import dataclass
from urllib.parse import urlencode

import msgspec
from aiohttp import web

from router.body import read_as
from router.errors import RouteError
from router.fleet import Fleet
from router.survey import Survey


class Abort(msgspec.Struct, omit_defaults=True):
    rid: str | None = None
    abort_all: bool | None = None


@dataclass(frozen=True)
class Orders:
    fleet: Fleet

    async def flush_cache(self, request: web.BaseRequest) -> web.Response:
        query = f"?{urlencode({'timeout': _seconds(request.query['timeout'])})}" if "timeout" in request.query else ""
        survey = Survey(self.fleet, request, f"/flush_cache{query}", bytes, "POST", slow=True)
        count = len(await survey.ask_all())
        survey.require_all()
        counts = {"workers_flushed": count, "total_workers": count}
        return web.json_response({"status": "success", "message": "every worker has flushed its cache", **counts})

    async def abort_request(self, request: web.BaseRequest) -> web.Response:
        body = msgspec.json.encode(await read_as(request, Abort, "request to abort", self.fleet.bodies))
        survey = Survey(self.fleet, request, "/abort_request", bytes, "POST", body)
        await survey.ask_all(
            worker for worker in self.fleet.watched() if worker.answers and worker.status != "starting"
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
