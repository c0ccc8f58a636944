"""The routes that check on a worker or act on it."""

import asyncio
import logging
import os
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from pdserve.api.admin.metrics import pool_use
from pdserve.api.admin.openapi import request_body_schema
from pdserve.api.input.bodies import AbortBody, ProfileBody, RoleBody
from pdserve.api.input.limits import MAX_SEQUENCES, check_shape
from pdserve.api.input.parsing import Body, parse
from pdserve.api.input.processor import ServerState
from pdserve.api.routes.endpoint import take_body
from pdserve.config import WorkerConfig
from pdserve.errors import RequestError
from pdserve.ipc import request as engine_request
from pdserve.ipc.messages import FlushCache, ProfileSettings, SetProfiler
from pdserve.parallel.topology import Topology
from pdserve.sampling.params import SamplingParams
from pdserve.system.terminal import printable

log = logging.getLogger(__name__)

MAX_FLUSH_SECONDS = 600
PROFILE_VARIABLE = "SGLANG_TORCH_PROFILER_DIR"
PROFILE_STEPS = 10_000  # after which a forgotten profile ends, since it grows in memory


def routes(worker: ServerState) -> APIRouter:
    router, engine = APIRouter(), worker.engine

    @router.get("/health")
    @router.get("/readiness")
    async def health() -> Response:
        return _health(worker, "starting" if worker.service is None and not worker.config.node_rank else engine.status)

    @router.get("/health_generate")
    async def health_generate() -> Response:
        """An idle worker generates a token, without a peer. On a busy one that would only measure its queue."""
        if worker.service is None or engine.status != "ok" or not engine.is_idle:
            return await health()
        probe, finished = (
            engine_request.EngineRequest(next(engine.request_ids), [0], SamplingParams(1), 0, fake_transfer=True),
            set[int](),
        )
        try:
            with engine.submit([probe], finished) as inbox:
                output = await asyncio.wait_for(inbox.get(), worker.config.health_check_timeout)
                finished.add(probe.id)
        except TimeoutError:
            return _health(worker, "stuck")
        return _health(worker, output.failure.message if isinstance(output, engine_request.RequestFailed) else "ok")

    @router.get("/debug/handovers")
    async def handovers() -> Any:
        """The attempts that are alive, oldest first."""
        prompts, report = worker.serving().prompts, await engine.inspect()
        listed = msgspec.to_builtins(report.oldest)
        for entry in listed:
            prompt = prompts.get(entry.pop("request"))
            entry["request_id"] = prompt.request_id if prompt else None
        return JSONResponse({"handovers": listed, "total": report.total})

    @router.post("/drain", include_in_schema=False)  # or a tool that tries every route would stop the worker
    async def drain() -> Response:
        """The worker hands on or finishes its requests, and exits."""
        engine.drain.set()
        return JSONResponse({"status": "draining"}, 202)

    @router.post("/role", include_in_schema=False)
    async def role(request: Request) -> Response:
        """The worker takes this role for new requests, and hands on or finishes those that it has."""
        body, before = _read(request, RoleBody), engine.role
        if before == "colocated":
            raise RequestError("`pdserve serve` has both roles. Start a prefill or decode worker.", 409)
        if not worker.serving().limits.can_migrate:
            backend = worker.config.transfer_backend
            raise RequestError(f"the {backend} backend cannot both send and receive, so the role is fixed", 409)
        engine.require_health()
        if body.role != before:
            engine.switch_role(body.role, reason := printable(body.reason) or "it was asked to")
            log.info("now a %s worker: %s", body.role, reason)
        return JSONResponse({"role": body.role, "previous_role": before})

    @router.get("/flush_cache")
    @router.post("/flush_cache")
    async def flush_cache(timeout: Annotated[float, Query(ge=0, le=MAX_FLUSH_SECONDS)] = 0) -> Response:
        """Waits up to `timeout` seconds for the worker to be idle."""
        worker.serving()
        deadline = time.monotonic() + timeout
        while not engine.is_idle:
            if time.monotonic() >= deadline:
                raise RequestError(
                    "the cache is not flushed while there are requests. ?timeout=SECONDS waits for them."
                )
            await asyncio.sleep(0.02)
        engine.require_health()
        engine.send(FlushCache())
        return PlainTextResponse("Cache flushed.\n")

    @router.post("/abort_request", openapi_extra=request_body_schema(AbortBody))
    async def abort_request(request: Request) -> Response:
        body = _read(request, AbortBody)
        if not (body.rid or body.abort_all):
            raise RequestError("give the rid to abort, or abort_all")
        worker.serving().abort(None if body.abort_all else body.rid)
        return Response()

    @router.get("/start_profile")
    @router.post("/start_profile", openapi_extra=request_body_schema(ProfileBody, required=False))
    async def start_profile(request: Request) -> Response:
        settings = _profile_settings(_read(request, ProfileBody), worker.serving().config)
        return await profile(settings, "Start profiling.\n")

    @router.get("/stop_profile")
    @router.post("/stop_profile")
    async def stop_profile() -> Response:
        worker.serving()
        return await profile(None, "Stop profiling.\n")

    async def profile(settings: ProfileSettings | None, said: str) -> Response:
        if (failure := await engine.profile(SetProfiler(settings))) is not None:
            raise RequestError(failure.message, failure.status)
        return PlainTextResponse(said)

    return router


def _health(worker: ServerState, status: str) -> Response:
    body = {"status": status, "role": worker.engine.role, "bootstrap_port": worker.bootstrap_port}
    return JSONResponse(body | _for_balancers(worker), 200 if status == "ok" else 503)


def _for_balancers(worker: ServerState) -> dict[str, Any]:
    service, ready, update = worker.service, worker.engine.ready, worker.engine.last_update
    if service is None or ready is None:
        return {"model": worker.config.served_model_name or worker.config.model}
    pace, switched = worker.engine.meter, worker.engine.role_switches
    return {
        "incarnation": ready.incarnation,
        "model": service.model.name,
        "fingerprint": ready.fingerprint | service.model.fingerprint,
        "max_running": ready.max_running * len(update.loads),
        "pool_tokens": ready.max_request_tokens * len(update.loads),
        "max_request_tokens": min(ready.context_length, ready.max_request_tokens),
        "flushes": max(load.counts.get("flushes", 0) for load in update.loads),
        "requests": sum(load.num_requests for load in update.loads),
        "waiting_tokens": sum(load.num_waiting_tokens for load in update.loads),
        "held_tokens": sum(load.count_tokens(lambda usage: usage.held) for load in update.loads),
        "quarantined_tokens": sum(load.count_tokens(lambda usage: usage.quarantined) for load in update.loads),
        "pool_use": pool_use(update.loads),
        "prefill_rate": update.prefill_rate,
        "running": sum(load.num_requests - load.num_waiting for load in update.loads),
        "blocked_tokens": sum(load.num_blocked_tokens for load in update.loads),
        "busy": pace.busy,
        "seconds_per_token": pace.seconds_per_token,
        "switches": switched.times if ready.can_migrate else None,
        "switch": {"age": time.monotonic() - switched.at, "reason": switched.reason} if switched.times else None,
    }


def _read(request: Request, kind: type[Body]) -> Body:
    check_shape(raw := take_body(request), MAX_SEQUENCES)
    return parse(b"{}" if bytes(raw.strip()) in (b"", b"null") else raw, kind)


def _profile_settings(body: ProfileBody, config: WorkerConfig) -> ProfileSettings:
    base = Path(os.path.realpath(os.environ.get(PROFILE_VARIABLE) or tempfile.gettempdir()))
    folder = Path(os.path.realpath(base / (body.output_dir or "")))
    if not folder.is_relative_to(base):
        raise RequestError(f"output_dir must be within {base}. {PROFILE_VARIABLE} sets that folder.")
    if body.profile_by_stage and config.role == "colocated":
        raise RequestError("profile_by_stage is not supported on a worker that has both stages")
    if body.merge_profiles and Topology.from_config(config).world_size > 1:
        raise RequestError("merge_profiles is not supported: each rank writes its own trace")
    activities = body.activities or ["CPU", "GPU"]
    return ProfileSettings(
        folder=str(folder),
        skip_steps=body.start_step or 0,
        num_steps=body.num_steps or PROFILE_STEPS,
        host="CPU" in activities,
        device="GPU" in activities,
        with_stack=bool(body.with_stack),
        record_shapes=bool(body.record_shapes),
    )
