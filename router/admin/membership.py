"""The routes that add, show, change and remove workers."""

import time
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from aiohttp import web

from router.admin.info import model_card_fan_out
from router.errors import RouteError
from router.guards.access import bearer_token
from router.http.body import read_json
from router.protocol.health import ROLES, Role
from router.state import RouterState
from router.workers.worker import Worker, worker_url

MAX_WORKERS = 4096

Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]
ApiKey = Annotated[str, msgspec.Meta(pattern=r"\A[!-~]([ -~]*[!-~])?\Z")]


class RegisterBody(msgspec.Struct):
    """Of POST /register, which a worker with --lb-url sends again and again."""

    mode: Role
    registry_url: str
    bootstrap_port: Port | None = None
    pid: int | None = None  # of a worker that `pdserve up` started


class UpdateWorkerBody(msgspec.Struct, kw_only=True):
    """Of PUT /workers/ID. What is null stays as it was."""

    bootstrap_port: Port | None = None
    model_id: str | None = None
    labels: dict[str, str] | None = None
    api_key: ApiKey | None = None

    def apply(self, worker: Worker) -> None:
        _check_bootstrap_port(worker.role, self.bootstrap_port)
        worker.given_port = self.bootstrap_port or worker.given_port
        worker.model_id = self.model_id or worker.model_id
        worker.labels = worker.labels if self.labels is None else self.labels
        worker.api_key = self.api_key or worker.api_key
        worker.on_change()


class AddWorkerBody(UpdateWorkerBody):
    """Of POST /workers."""

    url: str
    worker_type: Role


@dataclass(frozen=True)
class MembershipRoutes:
    state: RouterState

    async def register(self, request: web.BaseRequest) -> web.Response:
        body = await read_json(request, RegisterBody, "registration", self.state.body_budget)
        worker = self._add(body.mode, body.registry_url, body.bootstrap_port, vouched_for=False)
        worker.shown_key = bearer_token(request.headers)
        worker.pid = body.pid
        worker.registrations += 1
        worker.registered_at = time.monotonic()
        if not worker.reachable:
            self.state.registry.probe_soon(worker)
        return web.Response()

    async def add_worker(self, request: web.BaseRequest) -> web.Response:
        body = await read_json(request, AddWorkerBody, "worker", self.state.body_budget)
        by_operator = bool(self.state.settings.cluster_tokens)  # then only the cluster key admits to this route
        worker = self._add(body.worker_type, body.url, body.bootstrap_port, vouched_for=by_operator)
        worker.shown_key = bearer_token(request.headers) or worker.shown_key
        body.apply(worker)
        return _accepted(worker)

    async def update_worker(self, request: web.BaseRequest) -> web.Response:
        body = await read_json(request, UpdateWorkerBody, "change", self.state.body_budget)
        worker = self._worker_in_path(request)
        body.apply(worker)
        return _accepted(worker)

    async def remove_worker(self, request: web.BaseRequest) -> web.Response:
        worker = self._worker_in_path(request)
        self.state.registry.remove(worker)
        return _accepted(worker)

    async def get_worker(self, request: web.BaseRequest) -> web.Response:
        (entry,) = await self._describe(request, [self._worker_in_path(request)])
        return web.json_response(entry)

    async def list_workers(self, request: web.BaseRequest) -> web.Response:
        entries = await self._describe(request, list(self.state.registry.workers.values()))
        roles = [entry["worker_type"] for entry in entries]
        stats = {f"{role}_count": roles.count(role) for role in (*ROLES, "regular")}
        return web.json_response({"workers": entries, "total": len(entries), "stats": stats})

    def _add(self, role: Role, address: str, bootstrap_port: int | None, *, vouched_for: bool) -> Worker:
        registry = self.state.registry
        _check_bootstrap_port(role, bootstrap_port)
        try:
            url = worker_url(address)
        except ValueError as error:
            raise RouteError(400, str(error)) from error
        if url not in registry.workers and len(registry.workers) >= MAX_WORKERS:
            self._remove_oldest_lost_worker()
        return registry.add(role, url, bootstrap_port, vouched_for=vouched_for)

    def _remove_oldest_lost_worker(self) -> None:
        """Makes room in a full registry. Only a worker that registered itself may go, since it can do so again."""
        for worker in self.state.registry.workers.values():
            if worker.registrations and not (worker.reachable or worker.loading):
                self.state.registry.remove(worker)
                return
        raise RouteError(409, f"a balancer takes {MAX_WORKERS:,} workers. Remove those that are gone.")

    def _worker_in_path(self, request: web.BaseRequest) -> Worker:
        name = request.path.removeprefix("/workers/")
        for worker in self.state.registry.workers.values():
            if name in (worker.id, worker.url):
                return worker
        raise RouteError(404, f"no worker has the id {name!r}. GET /workers lists them.")

    async def _describe(self, request: web.BaseRequest, workers: list[Worker]) -> list[dict[str, Any]]:
        # A worker whose /health names no model is asked for it.
        unnamed = (worker for worker in workers if worker.healthy and worker.model is None)
        cards = await model_card_fan_out(self.state, request).ask_all(unnamed, ignore_unauthorized=True)
        serving_both_roles = self.state.registry.model_index.workers_serving_both_roles()
        return [
            {
                "id": worker.id,
                "url": worker.url,
                "model_id": worker.model or cards.get(worker, {}).get("id", "unknown"),
                "worker_type": worker.role,
                "is_healthy": worker.healthy,
                "status": worker.status,
                "serves_both_roles": worker in serving_both_roles,
                "fingerprint": worker.fingerprint,
                "load": worker.requests,
                "bootstrap_port": worker.bootstrap["bootstrap_port"] if worker.role == "prefill" else None,
                "metadata": worker.labels,
            }
            for worker in workers
        ]


def _check_bootstrap_port(role: Role, port: int | None) -> None:
    if role == "decode" and port is not None:
        raise RouteError(400, "only a prefill worker has a bootstrap_port")


def _accepted(worker: Worker) -> web.Response:
    location = f"/workers/{worker.id}"
    body = {"status": "accepted", "worker_id": worker.id, "url": worker.url, "location": location}
    return web.json_response(body, status=202, headers={"location": location})
