"""Runs a worker's HTTP server from start to drain. It answers from the first second, with 503 until the model loads."""

import asyncio
import contextlib
import logging
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from pdserve.api.admin.registration import keep_registered
from pdserve.api.app import create_app
from pdserve.api.engine_client import EngineClient
from pdserve.api.engine_process import EngineProcess
from pdserve.api.input.draft_vocabulary import check_draft_vocabulary
from pdserve.api.input.processor import InputProcessor
from pdserve.api.input.served_model import describe_model, read_chat_template
from pdserve.api.input.tokenizer import NO_CHAT_TEMPLATE, Tokenizer
from pdserve.api.output.collector import ResponseMemoryBudget
from pdserve.api.output.request_stats import WorkerTelemetry
from pdserve.api.state import ServerState
from pdserve.config import Address, WorkerConfig
from pdserve.ipc.messages import Drain, StartEngine
from pdserve.models.drafters.files import locate_draft_files
from pdserve.models.loading.config import read_config
from pdserve.models.loading.folder import tokenizer_digest
from pdserve.models.loading.hub import locate_served_model, locate_tokenizer
from pdserve.system import machine
from pdserve.system.processes import ShutdownSignals, address_space_limit, trim_and_freeze_heap
from router.guards.origins import is_loopback

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

log = logging.getLogger(__name__)

MAX_HEADER_BYTES = 64 << 10
KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they are the ones to close it
NOTICE_SECONDS = 0.75  # for balancers to see that it drains, or they would take its exit for a death
LAST_BYTES_SECONDS = 10  # after a drain, for slow clients to read what has been written


async def run_worker(
    config: WorkerConfig,
    cluster_keys: tuple[bytes, ...],
    listener: socket.socket,
    engine_process: EngineProcess,
    tracer: "Tracer | None",
) -> None:
    """Serves until it has drained or is stopped. Raises StartupError if the model cannot load or the engine dies."""
    signals = ShutdownSignals()
    sys.setswitchinterval(0.0005)  # how long streams may wait for a thread that renders a large prompt or response
    bootstrap_listener = engine_process.bootstrap_listener
    state = ServerState(
        config=config,
        engine=EngineClient(config, engine_process, signals.drain),
        telemetry=WorkerTelemetry(config, tracer),
        memory_budget=ResponseMemoryBudget(min(machine.available_memory(), address_space_limit())),
        bootstrap_port=bootstrap_listener.getsockname()[1] if bootstrap_listener else None,
    )
    options = uvicorn.Config(
        create_app(state, cluster_keys, loopback=is_loopback(listener.getsockname()[0])),
        log_config=None,
        access_log=False,
        lifespan="off",
        http=BoundedHeadersProtocol,
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=2,
    )
    server = _UvicornServer(options)

    # The first of these to end, ends the worker.
    serving = asyncio.create_task(server.serve([listener]))
    drained = asyncio.create_task(_until_drained(state, cluster_keys))
    engine_running = asyncio.create_task(_run_engine(state, cluster_keys))
    stopped = asyncio.create_task(signals.stop.wait())
    tasks = [drained, engine_running, stopped]
    done, _ = await asyncio.wait([serving, *tasks], return_when=asyncio.FIRST_COMPLETED)

    errors = [error for task in done if (error := task.exception()) is not None]
    if config.node_rank and signals.drain.is_set():
        errors.clear()  # node 0 has left
    for task in tasks:
        task.cancel()
    state.engine.stop(str(errors[0]) if errors else "it was told to stop")
    if drained in done:
        options.timeout_graceful_shutdown = LAST_BYTES_SECONDS
    server.should_exit = True
    await asyncio.wait([serving, *tasks])
    if state.processor is not None:
        state.processor.close()
    if errors:
        raise errors[0]


async def _run_engine(state: ServerState, cluster_keys: tuple[bytes, ...]) -> None:
    """Finds the model's files, and has both processes load their part. It ends only if the engine fails."""
    config = state.config
    folder = await asyncio.to_thread(locate_served_model, config)
    tokenizer_folder = folder
    if config.tokenizer_path not in (None, config.model):
        tokenizer_folder = await asyncio.to_thread(locate_tokenizer, str(config.tokenizer_path))
    model_config = await asyncio.to_thread(read_config, folder, config.json_model_override_args, config.context_length)
    draft_files = await asyncio.to_thread(locate_draft_files, config, model_config)
    if draft_files is not None and draft_files.folder is not None and config.speculative_algorithm == "STANDALONE":
        await asyncio.to_thread(check_draft_vocabulary, tokenizer_folder, Path(draft_files.folder))
    start = StartEngine(
        config, str(folder), model_config, cluster_keys, tokenizer_digest(tokenizer_folder), draft_files
    )
    await asyncio.gather(state.engine.run(start), _open_for_requests(state, folder, tokenizer_folder))


async def _open_for_requests(state: ServerState, folder: Path, tokenizer_folder: Path) -> None:
    """Loads the tokenizer while the engine loads the weights, and lets requests in once both are done."""
    config = state.config
    if config.node_rank:
        await state.engine.first_ready.wait()
        log.info("node %d is ready", config.node_rank)
        return
    tokenizer = await asyncio.to_thread(Tokenizer, tokenizer_folder, read_chat_template(config))
    model = describe_model(config, folder, tokenizer)
    trim_and_freeze_heap()
    await state.engine.first_ready.wait()
    if not tokenizer.has_text:
        log.warning("%s has no tokenizer files, so prompts must be token ids and answers have no text", folder)
    elif not tokenizer.chat_templates:
        log.info(NO_CHAT_TEMPLATE)
    else:
        log.info("tool calls: %s", model.output_format.summarize_tool_calls())
    state.processor = InputProcessor(config, state.engine, tokenizer, model)
    pairing = f", bootstrap port {state.bootstrap_port}" if state.bootstrap_port else ""
    log.info("ready on http://%s%s", Address(config.host, config.port), pairing)


async def _until_drained(state: ServerState, cluster_keys: tuple[bytes, ...]) -> None:
    """Stays registered with the balancer until a drain begins. Then waits for the last response, or --drain-timeout."""
    config = state.config
    async with asyncio.TaskGroup() as group:
        registration = None
        if config.lb_url and not config.node_rank:
            registration = group.create_task(keep_registered(state, cluster_keys, config.lb_url))
        await state.engine.drain.wait()
        if registration is not None:
            registration.cancel()

    state.engine.send(Drain())
    log.info("draining, with %d requests", state.num_open_responses)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(config.drain_timeout):
            await asyncio.sleep(0 if config.role == "colocated" else NOTICE_SECONDS)
            while _has_work(state):
                await asyncio.sleep(0.02)


def _has_work(state: ServerState) -> bool:
    if state.config.node_rank:
        return state.engine.is_ready  # node 0 has the requests, and ends this node's engine after them
    return state.num_open_responses > 0


class _UvicornServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `run_worker` takes them, to end requests with an error before their connections close


class BoundedHeadersProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with the limit on a request's headers that it lacks.

    Without it, a header or a trailer that never ends would be kept whole, outside the budget for bodies.
    """

    _header_bytes = 0  # received since the last part of a body, or the last request

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the request's headers are larger than {MAX_HEADER_BYTES >> 10} KiB")

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()
