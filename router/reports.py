"""Routes that tell about the cluster. Each answer has the fields of both of SGLang's balancers."""

from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import web
from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families

from router.errors import RouteError
from router.fleet import IDENTITY_HEADER, ROLES, Fleet
from router.metrics import Merged, page
from router.policy import Role
from router.survey import Survey, json_object

NO_STATE = {"last_gen_throughput": 0.0, "avg_spec_accept_length": None}


class Aggregate(msgspec.Struct):
    total_tokens: int


class Loads(msgspec.Struct):
    loads: list[dict[str, Any]]
    aggregate: Aggregate


class Models(msgspec.Struct):
    data: list[dict[str, Any]]


@dataclass(frozen=True)
class Reports:
    fleet: Fleet

    async def liveness(self, _: web.BaseRequest) -> web.Response:
        return web.json_response({"status": "ok"}, headers={IDENTITY_HEADER: "load balancer"})

    async def health(self, request: web.BaseRequest) -> web.Response:
        if self.fleet.roster.starting:
            raise RouteError(503, "the cluster is starting")
        return await self.liveness(request)

    async def readiness(self, request: web.BaseRequest) -> web.Response:
        if not (model := self.fleet.roster.find(None)).teams:
            raise RouteError(503, str(model.shortage()))
        return await self.health(request)

    async def health_generate(self, request: web.BaseRequest) -> web.Response:
        await self.readiness(request)
        survey = Survey(self.fleet, request, "/health_generate", bytes, slow=True)
        if {worker.role for worker in await survey.ask_all()} != set(ROLES):
            raise RouteError(503, survey.complaint())
        return web.json_response({"status": "ok", "errors": list(map(str, survey.failures.values()))})

    async def models(self, request: web.BaseRequest) -> web.Response:
        return await self._passed_on(request, "decode", "/v1/models")

    async def model(self, request: web.BaseRequest) -> web.Response:
        await self.fleet.placer.wait_for_team(None)
        return web.json_response(await served_model(self.fleet, request).ask(self.fleet.healthy("decode")[0]))

    async def model_info(self, request: web.BaseRequest) -> web.Response:
        return await self._passed_on(request, "prefill", "/model_info")

    async def openapi(self, request: web.BaseRequest) -> web.Response:
        return await self._passed_on(request, "decode", "/openapi.json")

    async def _passed_on(self, request: web.BaseRequest, role: Role, path: str) -> web.Response:
        await self.fleet.placer.wait_for_team(None)
        content = await Survey(self.fleet, request, path, bytes).ask(self.fleet.healthy(role)[0])
        return web.Response(body=content, content_type="application/json")

    async def server_info(self, request: web.BaseRequest) -> web.Response:
        survey = Survey(self.fleet, request, "/server_info", json_object)
        answers = await survey.ask_all()
        roles = {role: [info for worker, info in answers.items() if worker.role == role] for role in ROLES}
        lists = (info.get("internal_states") for info in roles["decode"])
        states = [state for states in lists if isinstance(states, list) for state in states]
        counts = {"router_manager": True, "routers_count": 1, "workers_count": len(self.fleet.workers)}
        errors = list(map(str, survey.failures.values()))
        return web.json_response({**roles, "internal_states": states or [NO_STATE], **counts, "errors": errors})

    async def load(self, request: web.BaseRequest) -> web.Response:
        survey = Survey(self.fleet, request, "/get_load", msgspec.json.Decoder(list[dict[str, Any]]).decode)
        entries = [rank | worker.about for worker, ranks in (await survey.ask_all()).items() for rank in ranks]
        return web.json_response(entries + [w.about | {"error": str(error)} for w, error in survey.failures.items()])

    async def loads(self, request: web.BaseRequest) -> web.Response:
        survey = Survey(self.fleet, request, "/v1/loads?include=core", msgspec.json.Decoder(Loads).decode)
        answers = await survey.ask_all()
        tokens = {worker: answer.aggregate.total_tokens for worker, answer in answers.items()}
        everyone = tokens | dict.fromkeys(survey.failures, -1)
        return web.json_response(
            {
                "workers": [{"worker": w.url, "worker_type": w.role, "load": load} for w, load in everyone.items()],
                "total_workers": len(everyone),
                "successful": len(answers),
                "failed": len(survey.failures),
                "loads": [rank | worker.about for worker, answer in answers.items() for rank in answer.loads],
                "aggregate": {"total_tokens": sum(tokens.values())},
            }
        )

    async def engine_metrics(self, request: web.BaseRequest) -> web.Response:
        return page(Merged(await Survey(self.fleet, request, "/metrics", _families).ask_all()))


def served_model(fleet: Fleet, request: web.BaseRequest) -> Survey[dict[str, Any]]:
    def first(content: bytes) -> dict[str, Any]:
        model, *_ = msgspec.json.decode(content, type=Models).data
        return model

    return Survey(fleet, request, "/v1/models", first)


def _families(content: bytes) -> list[Metric]:
    return list(text_string_to_metric_families(content.decode()))
