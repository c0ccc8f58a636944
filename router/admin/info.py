"""Routes that tell about the cluster. Each answer has the fields of both of SGLang's balancers."""

from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import web
from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families

from router.admin.fan_out import FanOut, json_object
from router.errors import RouteError
from router.telemetry.metrics import MergedWorkerMetrics, metrics_response
from router.workers.pairing import ModelWorkers
from router.workers.registry import IDENTITY_HEADER, ROLES, WorkerRegistry
from router.workers.worker import Worker

NO_STATE = {"last_gen_throughput": 0.0, "avg_spec_accept_length": None}


class _LoadTotals(msgspec.Struct):
    total_tokens: int


class _LoadsAnswer(msgspec.Struct):
    loads: list[dict[str, Any]]
    aggregate: _LoadTotals


class _HandoversAnswer(msgspec.Struct):
    handovers: list[dict[str, Any]]
    total: int


class _ModelsAnswer(msgspec.Struct):
    data: list[dict[str, Any]]


@dataclass(frozen=True)
class InfoRoutes:
    fleet: WorkerRegistry

    async def liveness(self, _: web.BaseRequest) -> web.Response:
        return web.json_response({"status": "ok"}, headers={IDENTITY_HEADER: "load balancer"})

    async def health(self, request: web.BaseRequest) -> web.Response:
        self._require_open()
        return await self.liveness(request)

    async def readiness(self, request: web.BaseRequest) -> web.Response:
        models = self._ready_models(request)
        fallbacks = [fallback for model in models for fallback in model.fallbacks()]
        unavailable = [str(model.shortage()) for model in models if not model.groups]
        return web.json_response({"status": "ok", "fallbacks": fallbacks, "unavailable": unavailable})

    async def health_generate(self, request: web.BaseRequest) -> web.Response:
        models = self._ready_models(request)
        survey = FanOut(self.fleet, request, "/health_generate", bytes, slow=True)
        able = set(await survey.ask_all(worker for model in models for worker in model.workers))
        teams = (team for model in models for team in model.groups)
        if not any(able & {*team.decodes} and able & {*(team.prefills or team.decodes)} for team in teams):
            raise RouteError(503, survey.complaint())
        return web.json_response({"status": "ok", "errors": list(map(str, survey.failures.values()))})

    async def models(self, request: web.BaseRequest) -> web.Response:
        if len(models := list(self.fleet.model_index.models().values())) == 1:
            team = await self.fleet.placer.wait_for_group(models[0].name)
            return await self._passed_on(request, team.decodes[0], "/v1/models")
        answers = await served_model(self.fleet, request).ask_all(model.healthy[0] for model in models if model.healthy)
        cards = {worker.model: card for worker, card in answers.items()}
        unasked = {"object": "model", "created": 0, "owned_by": "pdserve"}
        data = [cards.get(model.name, unasked) | {"id": model.name} for model in models]
        return web.json_response({"object": "list", "data": data})

    async def model(self, request: web.BaseRequest) -> web.Response:
        team = await self.fleet.placer.wait_for_group(request.path.removeprefix("/v1/models/"))
        return web.json_response(await served_model(self.fleet, request).ask(team.decodes[0]))

    async def model_info(self, request: web.BaseRequest) -> web.Response:
        team = await self.fleet.placer.wait_for_group(request.query.get("model") or None)
        return await self._passed_on(request, (team.prefills or team.decodes)[0], "/model_info")

    async def openapi(self, request: web.BaseRequest) -> web.Response:
        best = max(self._models(request), key=lambda model: bool(model.groups))
        team = await self.fleet.placer.wait_for_group(best.name)
        return await self._passed_on(request, team.decodes[0], "/openapi.json")

    def _require_open(self) -> None:
        if self.fleet.draining:
            raise RouteError(503, "the load balancer is draining")
        if self.fleet.model_index.starting:
            raise RouteError(503, "the cluster is starting")

    def _models(self, request: web.BaseRequest) -> list[ModelWorkers]:
        """The one that the query names, or all."""
        roster, name = self.fleet.model_index, request.query.get("model")
        return [roster.find(name)] if name else list(roster.models().values())

    def _ready_models(self, request: web.BaseRequest) -> list[ModelWorkers]:
        """Raises unless one of them can be served."""
        self._require_open()
        models = self._models(request)
        if not any(model.groups for model in models):
            raise RouteError(503, "; ".join(str(model.shortage()) for model in models))
        return models

    def _workers(self, request: web.BaseRequest) -> list[Worker]:
        return self._models(request)[0].workers if request.query.get("model") else list(self.fleet.workers.values())

    async def _passed_on(self, request: web.BaseRequest, worker: Worker, path: str) -> web.Response:
        content = await FanOut(self.fleet, request, path, bytes).ask(worker)
        return web.Response(body=content, content_type="application/json")

    async def server_info(self, request: web.BaseRequest) -> web.Response:
        survey = FanOut(self.fleet, request, "/server_info", json_object)
        answers = await survey.ask_all(self._workers(request))
        roles = {role: [info for worker, info in answers.items() if worker.role == role] for role in ROLES}
        lists = (info.get("internal_states") for info in roles["decode"])
        states = [state for states in lists if isinstance(states, list) for state in states]
        counts = {"router_manager": True, "routers_count": 1, "workers_count": len(self.fleet.workers)}
        errors = list(map(str, survey.failures.values()))
        return web.json_response({**roles, "internal_states": states or [NO_STATE], **counts, "errors": errors})

    async def load(self, request: web.BaseRequest) -> web.Response:
        survey = FanOut(self.fleet, request, "/get_load", msgspec.json.Decoder(list[dict[str, Any]]).decode)
        entries = [
            rank | worker.about
            for worker, ranks in (await survey.ask_all(self._workers(request))).items()
            for rank in ranks
        ]
        return web.json_response(entries + [w.about | {"error": str(error)} for w, error in survey.failures.items()])

    async def loads(self, request: web.BaseRequest) -> web.Response:
        survey = FanOut(self.fleet, request, "/v1/loads?include=core", msgspec.json.Decoder(_LoadsAnswer).decode)
        answers = await survey.ask_all(self._workers(request))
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

    async def handovers(self, request: web.BaseRequest) -> web.Response:
        survey = FanOut(self.fleet, request, "/debug/handovers", msgspec.json.Decoder(_HandoversAnswer).decode)
        answers = await survey.ask_all(self.fleet.monitored())  # one that has been removed may still hold pages
        listed = [entry | worker.about for worker, answer in answers.items() for entry in answer.handovers]
        total, errors = sum(answer.total for answer in answers.values()), list(map(str, survey.failures.values()))
        return web.json_response({"handovers": listed, "total": total, "errors": errors})

    async def engine_metrics(self, request: web.BaseRequest) -> web.Response:
        return metrics_response(
            MergedWorkerMetrics(
                await FanOut(self.fleet, request, "/metrics", _families).ask_all(self._workers(request))
            )
        )


def served_model(fleet: WorkerRegistry, request: web.BaseRequest) -> FanOut[dict[str, Any]]:
    def first(content: bytes) -> dict[str, Any]:
        model, *_ = msgspec.json.decode(content, type=_ModelsAnswer).data
        return model

    return FanOut(fleet, request, "/v1/models", first)


def _families(content: bytes) -> list[Metric]:
    return list(text_string_to_metric_families(content.decode()))
