"""Routes that add, show, change and remove workers."""

import time
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from aiohttp import web

from router.admin.info import served_model
from router.errors import RouteError
from router.guards.access import bearer_token
from router.http.body import read_json
from router.policy.policies import Role
from router.workers.registry import ROLES, WorkerRegistry
from router.workers.worker import Worker, worker_url

MAX_WORKERS = 4096

Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]
Key = Annotated[str, msgspec.Meta(pattern=r"\A[!-~]([ -~]*[!-~])?\Z")]


class RegisterBody(msgspec.Struct):
    mode: Role
    registry_url: str
    bootstrap_port: Port | None = None
    pid: int | None = None  # of a worker that `pdserve up` started


class UpdateWorkerBody(msgspec.Struct, kw_only=True):
    """What is null stays as it was."""

    bootstrap_port: Port | None = None
    model_id: str | None = None
    labels: dict[str, str] | None = None
    api_key: Key | None = None

    def apply(self, worker: Worker) -> None:
        _check_port(worker.role, self.bootstrap_port)
        worker.given_port = self.bootstrap_port or worker.given_port
        worker.model_id = self.model_id or worker.model_id
        worker.labels = worker.labels if self.labels is None else self.labels
        worker.api_key = self.api_key or worker.api_key
        worker.on_change()


class AddWorkerBody(UpdateWorkerBody):
    url: str
    worker_type: Role


@dataclass(frozen=True)
class MembershipRoutes:
    fleet: WorkerRegistry

    async def register(self, request: web.BaseRequest) -> web.Response:
        said = await read_json(request, RegisterBody, "registration", self.fleet.body_budget)
        worker = self._add(said.mode, said.registry_url, said.bootstrap_port, vouched_for=False)
        worker.shown_key, worker.pid = bearer_token(request.headers), said.pid
        worker.registrations, worker.registered_at = worker.registrations + 1, time.monotonic()
        if not worker.reachable:
            self.fleet.probe_soon(worker)
        return web.Response()

    async def add(self, request: web.BaseRequest) -> web.Response:
        newcomer = await read_json(request, AddWorkerBody, "worker", self.fleet.body_budget)
        by_operator = bool(self.fleet.settings.cluster_tokens)  # then only that key admits to this route
        worker = self._add(newcomer.worker_type, newcomer.url, newcomer.bootstrap_port, vouched_for=by_operator)
        worker.shown_key = bearer_token(request.headers) or worker.shown_key
        newcomer.apply(worker)
        return _accepted(worker)

    async def change(self, request: web.BaseRequest) -> web.Response:
        change = await read_json(request, UpdateWorkerBody, "change", self.fleet.body_budget)
        change.apply(worker := self._named(request))
        return _accepted(worker)

    async def remove(self, request: web.BaseRequest) -> web.Response:
        self.fleet.remove(worker := self._named(request))
        return _accepted(worker)

    async def show(self, request: web.BaseRequest) -> web.Response:
        return web.json_response((await self._entries(request, [self._named(request)]))[0])

    async def show_all(self, request: web.BaseRequest) -> web.Response:
        entries = await self._entries(request, list(self.fleet.workers.values()))
        stats = {f"{role}_count": sum(e["worker_type"] == role for e in entries) for role in (*ROLES, "regular")}
        return web.json_response({"workers": entries, "total": len(entries), "stats": stats})

    def _add(self, role: Role, address: str, port: int | None, *, vouched_for: bool) -> Worker:
        _check_port(role, port)
        try:
            url = worker_url(address)
        except ValueError as error:
            raise RouteError(400, str(error)) from error
        if url not in self.fleet.workers and len(self.fleet.workers) >= MAX_WORKERS:
            lost = (w for w in self.fleet.workers.values() if w.registrations and not (w.reachable or w.loading))
            if (oldest := next(lost, None)) is None:
                raise RouteError(409, f"a balancer takes {MAX_WORKERS:,} workers. Remove those that are gone.")
            self.fleet.remove(oldest)
        return self.fleet.add(role, url, port, vouched_for=vouched_for)

    def _named(self, request: web.BaseRequest) -> Worker:
        name = request.path.removeprefix("/workers/")
        for worker in self.fleet.workers.values():
            if name in (worker.id, worker.url):
                return worker
        raise RouteError(404, f"no worker has the id {name!r}. GET /workers lists them.")

    async def _entries(self, request: web.BaseRequest, workers: list[Worker]) -> list[dict[str, Any]]:
        unnamed = (worker for worker in workers if worker.status == "ok" and worker.model is None)
        models = await served_model(self.fleet, request).ask_all(unnamed, keyless=True)
        alone = self.fleet.model_index.workers_serving_both_roles()
        return [
            {
                "id": worker.id,
                "url": worker.url,
                "model_id": worker.model or models.get(worker, {}).get("id", "unknown"),
                "worker_type": worker.role,
                "is_healthy": worker.status == "ok",
                "status": worker.status,
                "serves_both_roles": worker in alone,
                "fingerprint": worker.fingerprint,
                "load": worker.requests,
                "bootstrap_port": worker.bootstrap["bootstrap_port"] if worker.role == "prefill" else None,
                "metadata": worker.labels,
            }
            for worker in workers
        ]


def _check_port(role: Role, port: int | None) -> None:
    if role == "decode" and port is not None:
        raise RouteError(400, "only a prefill worker has a bootstrap_port")


def _accepted(worker: Worker) -> web.Response:
    location = f"/workers/{worker.id}"
    body = {"status": "accepted", "worker_id": worker.id, "url": worker.url, "location": location}
    return web.json_response(body, status=202, headers={"location": location})
