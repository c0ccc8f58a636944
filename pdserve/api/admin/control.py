"""The routes that check on a worker or act on it: health, drain, role switch, cache flush, abort and profiling."""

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
from pdserve.api.input.limits import MAX_SEQUENCES
from pdserve.api.input.parsing import Body, check_json_size, parse
from pdserve.api.input.served_model import ServedModel
from pdserve.api.middleware import take_body
from pdserve.api.state import ServerState
from pdserve.config import WorkerConfig
from pdserve.errors import RequestError
from pdserve.ipc.messages import Cancel, FlushCache, ProfileSettings, SetProfiler
from pdserve.ipc.request import EngineRequest, RequestFailed
from pdserve.sampling.params import SamplingParams
from pdserve.system.terminal import printable
from pdserve.system.topology import Topology
from router.protocol.health import OK, STARTING, STUCK, HealthReport, LastRoleSwitch

log = logging.getLogger(__name__)

MAX_FLUSH_SECONDS = 600
PROFILE_VARIABLE = "SGLANG_TORCH_PROFILER_DIR"
PROFILE_STEPS = 10_000  # after which a forgotten profile ends, since it grows in memory


def routes(state: ServerState) -> APIRouter:
    router = APIRouter()
    engine = state.engine

    @router.get("/health")
    @router.get("/readiness")
    async def health() -> Response:
        is_loading = state.processor is None and not state.config.node_rank
        return _health_response(state, STARTING if is_loading else engine.status)

    @router.get("/health_generate")
    async def health_generate() -> Response:
        """An idle worker generates a token, without a peer. On a busy one that would only measure its queue."""
        if state.processor is None or engine.status != OK or not engine.is_idle:
            return await health()
        probe = EngineRequest(next(engine.request_ids), [0], SamplingParams(1), seed=0, fake_transfer=True)
        finished: set[int] = set()
        try:
            with engine.submit([probe], finished=finished) as queue:
                output = await asyncio.wait_for(queue.get(), state.config.health_check_timeout)
                finished.add(probe.id)
        except TimeoutError:
            return _health_response(state, STUCK)
        return _health_response(state, output.failure.message if isinstance(output, RequestFailed) else OK)

    @router.get("/debug/handovers")
    async def handovers() -> Any:
        """The attempts that are alive, oldest first."""
        state.require_loaded()
        report = await engine.list_handovers()
        listed = msgspec.to_builtins(report.oldest)
        for entry in listed:
            prompt = state.running_prompts.get(entry.pop("request"))
            entry["request_id"] = prompt.http_request_id if prompt else None
        return JSONResponse({"handovers": listed, "total": report.total})

    @router.post("/drain", include_in_schema=False)  # or a tool that tries every route would stop the worker
    async def drain() -> Response:
        """The worker migrates or finishes its requests, and exits."""
        engine.drain.set()
        return JSONResponse({"status": "draining"}, 202)

    @router.post("/role", include_in_schema=False)
    async def role(request: Request) -> Response:
        """The worker takes this role for new requests, and migrates or finishes those that it has."""
        body = _parse_body(request, RoleBody)
        previous_role = engine.role
        if previous_role == "colocated":
            raise RequestError("`pdserve serve` has both roles. Start a prefill or decode worker.", 409)
        state.require_loaded()
        if not engine.info.can_migrate:
            backend = state.config.transfer_backend
            raise RequestError(f"the {backend} backend cannot both send and receive, so the role is fixed", 409)
        engine.require_health()
        if body.role != previous_role:
            reason = printable(body.reason) or "it was asked to"
            engine.switch_role(body.role, reason)
            log.info("now a %s worker: %s", body.role, reason)
        return JSONResponse({"role": body.role, "previous_role": previous_role})

    @router.get("/flush_cache")
    @router.post("/flush_cache")
    async def flush_cache(timeout: Annotated[float, Query(ge=0, le=MAX_FLUSH_SECONDS)] = 0) -> Response:
        """Waits up to `timeout` seconds for the worker to be idle."""
        state.require_loaded()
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
        body = _parse_body(request, AbortBody)
        if not (body.rid or body.abort_all):
            raise RequestError("give the rid to abort, or abort_all")
        state.require_loaded()
        for request_id, prompt in state.running_prompts.items():
            if body.abort_all or prompt.rid == body.rid:
                engine.send(Cancel(request_id, aborted=True))
        return Response()

    @router.get("/start_profile")
    @router.post("/start_profile", openapi_extra=request_body_schema(ProfileBody, required=False))
    async def start_profile(request: Request) -> Response:
        body = _parse_body(request, ProfileBody)
        state.require_loaded()
        await set_profiler(_profile_settings(body, state.config))
        return PlainTextResponse("Start profiling.\n")

    @router.get("/stop_profile")
    @router.post("/stop_profile")
    async def stop_profile() -> Response:
        state.require_loaded()
        await set_profiler(None)
        return PlainTextResponse("Stop profiling.\n")

    async def set_profiler(settings: ProfileSettings | None) -> None:
        failure = await engine.set_profiler(SetProfiler(settings))
        if failure is not None:
            raise RequestError(failure.message, failure.status)

    return router


def _health_response(state: ServerState, status: str) -> Response:
    """The response of /health. Until the model has loaded, it has only the fields that are known from the flags."""
    engine = state.engine
    if state.processor is None or not engine.is_ready:
        model_name = state.config.served_model_name or state.config.model
        body = {"status": status, "role": engine.role, "bootstrap_port": state.bootstrap_port, "model": model_name}
    else:
        body = msgspec.to_builtins(_health_report(state, status, state.processor.model))
    return JSONResponse(body, 200 if status == OK else 503)


def _health_report(state: ServerState, status: str, model: ServedModel) -> HealthReport:
    """All that a balancer needs to pair this worker with others, and to place requests on it."""
    engine = state.engine
    engine_info = engine.info
    loads = engine.last_update.loads
    switches = engine.role_switches
    return HealthReport(
        status=status,
        role=engine.role,
        bootstrap_port=state.bootstrap_port,
        incarnation=engine_info.incarnation,
        model=model.name,
        fingerprint={**engine_info.fingerprint, **model.fingerprint},
        max_running=engine_info.max_running * len(loads),
        pool_tokens=engine_info.max_request_tokens * len(loads),
        max_request_tokens=min(engine_info.context_length, engine_info.max_request_tokens),
        flushes=max(load.counts.get("flushes", 0) for load in loads),
        requests=sum(load.num_requests for load in loads),
        waiting_tokens=sum(load.num_waiting_tokens for load in loads),
        held_tokens=sum(load.count_tokens(lambda usage: usage.held) for load in loads),
        quarantined_tokens=sum(load.count_tokens(lambda usage: usage.quarantined) for load in loads),
        pool_use=pool_use(loads),
        prefill_rate=engine.last_update.prefill_rate,
        spec_accept_length=engine.meter.acceptance.accept_length if engine_info.max_drafts else None,
        running=sum(load.num_requests - load.num_waiting for load in loads),
        blocked_tokens=sum(load.num_blocked_tokens for load in loads),
        busy=engine.meter.busy,
        seconds_per_token=engine.meter.seconds_per_token,
        switches=switches.times if engine_info.can_migrate else None,
        switch=LastRoleSwitch(time.monotonic() - switches.at, switches.reason) if switches.times else None,
    )


def _parse_body(request: Request, body_type: type[Body]) -> Body:
    """The body of a control route. An empty one, or null, has every default."""
    raw = take_body(request)
    check_json_size(raw, MAX_SEQUENCES)
    is_empty = bytes(raw.strip()) in (b"", b"null")
    return parse(b"{}" if is_empty else raw, body_type)


def _profile_settings(body: ProfileBody, config: WorkerConfig) -> ProfileSettings:
    """Validates the body of /start_profile. A client may have traces written only within one folder."""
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
