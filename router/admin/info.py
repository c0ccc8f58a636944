"""The routes that tell about the cluster. Each answer has the fields of both of SGLang's routers."""

from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import web
from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families

from router.admin.fan_out import FanOut
from router.errors import RouteError
from router.protocol.headers import LOAD_BALANCER, SERVER_KIND_HEADER
from router.protocol.health import ROLES
from router.state import RouterState
from router.telemetry.metrics import MergedWorkerMetrics, metrics_response
from router.workers.pairing import ModelWorkers
from router.workers.worker import Worker

EMPTY_INTERNAL_STATE = {"last_gen_throughput": 0.0, "avg_spec_accept_length": None}
DEFAULT_MODEL_CARD = {"object": "model", "created": 0, "owned_by": "pdserve"}

JsonObject = dict[str, Any]


class _LoadTotals(msgspec.Struct):
    total_tokens: int


class _LoadsAnswer(msgspec.Struct):
    loads: list[JsonObject]
    aggregate: _LoadTotals


class _HandoversAnswer(msgspec.Struct):
    handovers: list[JsonObject]
    total: int


class _ModelsAnswer(msgspec.Struct):
    data: list[JsonObject]


@dataclass(frozen=True)
class InfoRoutes:
    """Most of these take `?model=NAME`, to ask about that model alone."""

    state: RouterState

    # Probes.

    async def liveness(self, _: web.BaseRequest) -> web.Response:
        """200 as long as the process runs."""
        return web.json_response({"status": "ok"}, headers={SERVER_KIND_HEADER: LOAD_BALANCER})

    async def health(self, request: web.BaseRequest) -> web.Response:
        """200 unless the balancer is starting or draining."""
        self._require_running()
        return await self.liveness(request)

    async def readiness(self, request: web.BaseRequest) -> web.Response:
        """200 if some model can be served."""
        models = self._require_a_served_model(request)
        fallbacks = [fallback for model in models for fallback in model.describe_fallbacks()]
        unavailable = [str(model.no_group_error()) for model in models if not model.groups]
        return web.json_response({"status": "ok", "fallbacks": fallbacks, "unavailable": unavailable})

    async def health_generate(self, request: web.BaseRequest) -> web.Response:
        """200 if in some pairing group a worker of each role passes its own /health_generate."""
        models = self._require_a_served_model(request)
        fan_out = FanOut(self.state, request, "/health_generate", bytes, slow=True)
        passed = set(await fan_out.ask_all(worker for model in models for worker in model.workers))
        for model in models:
            for group in model.groups:
                if passed.intersection(group.decodes) and passed.intersection(group.prefills or group.decodes):
                    return web.json_response({"status": "ok", "errors": fan_out.failure_messages()})
        raise RouteError(503, "; ".join(fan_out.failure_messages()))

    def _require_running(self) -> None:
        if self.state.draining:
            raise RouteError(503, "the load balancer is draining")
        if self.state.registry.model_index.starting:
            raise RouteError(503, "the cluster is starting")

    def _require_a_served_model(self, request: web.BaseRequest) -> list[ModelWorkers]:
        """Returns the models that are asked about, or raises if none of them can be served."""
        self._require_running()
        models = self._asked_models(request)
        if not any(model.groups for model in models):
            raise RouteError(503, "; ".join(str(model.no_group_error()) for model in models))
        return models

    # Models.

    async def list_models(self, request: web.BaseRequest) -> web.Response:
        models = list(self.state.registry.model_index.models().values())
        if len(models) == 1:
            group = await self.state.placer.wait_for_workers(models[0].name)
            return await self._pass_on(request, group.decodes[0], "/v1/models")
        one_of_each = (model.healthy[0] for model in models if model.healthy)
        answers = await model_card_fan_out(self.state, request).ask_all(one_of_each)
        cards = {worker.model: card for worker, card in answers.items()}
        data = [cards.get(model.name, DEFAULT_MODEL_CARD) | {"id": model.name} for model in models]
        return web.json_response({"object": "list", "data": data})

    async def get_model(self, request: web.BaseRequest) -> web.Response:
        group = await self.state.placer.wait_for_workers(request.path.removeprefix("/v1/models/"))
        return web.json_response(await model_card_fan_out(self.state, request).ask(group.decodes[0]))

    async def model_info(self, request: web.BaseRequest) -> web.Response:
        group = await self.state.placer.wait_for_workers(request.query.get("model") or None)
        return await self._pass_on(request, (group.prefills or group.decodes)[0], "/model_info")

    async def openapi(self, request: web.BaseRequest) -> web.Response:
        model = max(self._asked_models(request), key=lambda model: bool(model.groups))  # the first that is served
        group = await self.state.placer.wait_for_workers(model.name)
        return await self._pass_on(request, group.decodes[0], "/openapi.json")

    async def _pass_on(self, request: web.BaseRequest, worker: Worker, path: str) -> web.Response:
        content = await FanOut(self.state, request, path, bytes).ask(worker)
        return web.Response(body=content, content_type="application/json")

    # What all the workers say, in one answer.

    async def server_info(self, request: web.BaseRequest) -> web.Response:
        fan_out = FanOut(self.state, request, "/server_info", msgspec.json.Decoder(JsonObject).decode)
        answers = await fan_out.ask_all(self._asked_workers(request))
        by_role = {role: [info for worker, info in answers.items() if worker.role == role] for role in ROLES}
        internal_states = []
        for info in by_role["decode"]:
            if isinstance(info.get("internal_states"), list):
                internal_states += info["internal_states"]
        return web.json_response(
            {
                **by_role,
                "internal_states": internal_states or [EMPTY_INTERNAL_STATE],
                "router_manager": True,
                "routers_count": 1,
                "workers_count": len(self.state.registry.workers),
                "errors": fan_out.failure_messages(),
            }
        )

    async def load(self, request: web.BaseRequest) -> web.Response:
        fan_out = FanOut(self.state, request, "/get_load", msgspec.json.Decoder(list[JsonObject]).decode)
        answers = await fan_out.ask_all(self._asked_workers(request))
        entries = [replica | worker.url_and_role for worker, replicas in answers.items() for replica in replicas]
        errors = [worker.url_and_role | {"error": str(error)} for worker, error in fan_out.failures.items()]
        return web.json_response(entries + errors)

    async def loads(self, request: web.BaseRequest) -> web.Response:
        fan_out = FanOut(self.state, request, "/v1/loads?include=core", msgspec.json.Decoder(_LoadsAnswer).decode)
        answers = await fan_out.ask_all(self._asked_workers(request))
        tokens = {worker: answer.aggregate.total_tokens for worker, answer in answers.items()}
        loads = tokens | dict.fromkeys(fan_out.failures, -1)
        workers = [{"worker": worker.url, "worker_type": worker.role, "load": load} for worker, load in loads.items()]
        replicas = [replica | worker.url_and_role for worker, answer in answers.items() for replica in answer.loads]
        return web.json_response(
            {
                "workers": workers,
                "total_workers": len(workers),
                "successful": len(answers),
                "failed": len(fan_out.failures),
                "loads": replicas,
                "aggregate": {"total_tokens": sum(tokens.values())},
            }
        )

    async def handovers(self, request: web.BaseRequest) -> web.Response:
        fan_out = FanOut(self.state, request, "/debug/handovers", msgspec.json.Decoder(_HandoversAnswer).decode)
        answers = await fan_out.ask_all(self.state.registry.monitored())  # one that was removed may still hold pages
        entries = [entry | worker.url_and_role for worker, answer in answers.items() for entry in answer.handovers]
        total = sum(answer.total for answer in answers.values())
        return web.json_response({"handovers": entries, "total": total, "errors": fan_out.failure_messages()})

    async def engine_metrics(self, request: web.BaseRequest) -> web.Response:
        fan_out = FanOut(self.state, request, "/metrics", _parse_metrics)
        return metrics_response(MergedWorkerMetrics(await fan_out.ask_all(self._asked_workers(request))))

    def _asked_models(self, request: web.BaseRequest) -> list[ModelWorkers]:
        """The model that the query names, or else all."""
        index = self.state.registry.model_index
        name = request.query.get("model")
        return [index.find(name)] if name else list(index.models().values())

    def _asked_workers(self, request: web.BaseRequest) -> list[Worker]:
        """The workers of the model that the query names, or else all."""
        registry = self.state.registry
        name = request.query.get("model")
        return registry.model_index.find(name).workers if name else list(registry.workers.values())


def model_card_fan_out(state: RouterState, request: web.BaseRequest) -> FanOut[JsonObject]:
    """The call that asks a worker for its model's entry in /v1/models."""

    def first_card(content: bytes) -> JsonObject:
        card, *_ = msgspec.json.decode(content, type=_ModelsAnswer).data
        return card

    return FanOut(state, request, "/v1/models", first_card)


def _parse_metrics(content: bytes) -> list[Metric]:
    return list(text_string_to_metric_families(content.decode()))
