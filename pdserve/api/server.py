"""Starts and stops a worker. HTTP answers from the first second, with 503 until the model is loaded."""

import asyncio
import contextlib
import logging
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import uvicorn

from pdserve.api.admin.registration import keep_registered
from pdserve.api.app import create_app
from pdserve.api.engine_client import EngineClient
from pdserve.api.http_protocol import BoundedHeadersProtocol
from pdserve.api.input import served_model
from pdserve.api.input.processor import InputProcessor, ServerState
from pdserve.api.input.tokenizer import Tokenizer
from pdserve.api.output.request_stats import WorkerTelemetry
from pdserve.config import WorkerConfig
from pdserve.ipc.messages import Drain, StartEngine
from pdserve.ipc.request import Address
from pdserve.models.loading import files
from pdserve.models.loading.config import read_config
from pdserve.system.processes import ShutdownSignals, trim_and_freeze_heap
from router.guards.origins import is_loopback

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they are the ones to close it
NOTICE_SECONDS = 0.75  # for balancers to see that it drains, or they would take its exit for a death
LAST_BYTES_SECONDS = 10  # after a drain, for slow clients to read what has been written


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `run_worker` takes them, to end requests with an error before their connections close


async def run_worker(
    config: WorkerConfig,
    keys: tuple[bytes, ...],
    listener: socket.socket,
    bootstrap: socket.socket | None,
    observer: WorkerTelemetry,
) -> None:
    """Serve until it has drained or is stopped. Raises StartupError if the model cannot load or the engine dies."""
    signals = ShutdownSignals()
    sys.setswitchinterval(0.0005)  # how long streams may wait for a thread that renders a large prompt or answer
    port = bootstrap.getsockname()[1] if bootstrap else None
    worker = ServerState(config, EngineClient(config, bootstrap, signals.drain), port)
    options = uvicorn.Config(
        create_app(worker, keys, observer, loopback=is_loopback(listener.getsockname()[0])),
        log_config=None,
        access_log=False,
        lifespan="off",
        http=BoundedHeadersProtocol,
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=2,
    )
    server = _Server(options)
    serving = asyncio.create_task(server.serve([listener]))
    drained = asyncio.create_task(_until_drained(worker, keys))
    tasks = [drained, asyncio.create_task(_load_and_follow(worker, keys)), asyncio.create_task(signals.stop.wait())]
    done, _ = await asyncio.wait([serving, *tasks], return_when=asyncio.FIRST_COMPLETED)

    errors = [error for task in done if (error := task.exception()) is not None]
    if config.node_rank and signals.drain.is_set():
        errors.clear()  # node 0 has left
    for task in tasks:
        task.cancel()
    worker.engine.stop(str(errors[0]) if errors else "it was told to stop")
    if drained in done:
        options.timeout_graceful_shutdown = LAST_BYTES_SECONDS
    server.should_exit = True
    await asyncio.wait([serving, *tasks])
    if worker.service is not None and worker.service.compiler is not None:
        worker.service.compiler.close()
    if errors:
        raise errors[0]


async def _until_drained(worker: ServerState, keys: tuple[bytes, ...]) -> None:
    config, engine = worker.config, worker.engine
    async with asyncio.TaskGroup() as group:
        lb_url = None if config.node_rank else config.lb_url
        registering = lb_url and group.create_task(keep_registered(worker, keys, lb_url))
        await engine.drain.wait()
        if registering:
            registering.cancel()
    engine.send(Drain())
    log.info("draining, with %d requests", worker.service.answers if worker.service else 0)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(config.drain_timeout):
            await asyncio.sleep(0 if config.role == "colocated" else NOTICE_SECONDS)
            # Other nodes hear of the end from node 0.
            while engine.ready if config.node_rank else worker.service and worker.service.answers:
                await asyncio.sleep(0.02)


async def _load_and_follow(worker: ServerState, keys: tuple[bytes, ...]) -> None:
    config = worker.config
    folder = await asyncio.to_thread(
        files.locate_model, config.model, config.revision, weights=config.load_format != "dummy"
    )
    words = folder
    if config.tokenizer_path not in (None, config.model):
        words = await asyncio.to_thread(files.locate_tokenizer, str(config.tokenizer_path))
    model_config = await asyncio.to_thread(read_config, folder)
    start = StartEngine(config, str(folder), model_config, keys, files.tokenizer_digest(words))
    await asyncio.gather(worker.engine.run(start), _open(worker, folder, words))


async def _open(worker: ServerState, folder: Path, words: Path) -> None:
    if worker.config.node_rank:
        await worker.engine.first_ready.wait()
        log.info("node %d is ready", worker.config.node_rank)
        return
    tokenizer = await asyncio.to_thread(Tokenizer, words, served_model.read_chat_template(worker.config))
    model = served_model.describe_model(worker.config, folder, tokenizer)
    trim_and_freeze_heap()
    await worker.engine.first_ready.wait()
    if not tokenizer.has_text:
        log.warning("%s has no tokenizer files, so prompts must be token ids and answers have no text", folder)
    if model.style.tool_format and "tools" not in (tokenizer.chat_template or ""):
        log.warning("the chat template does not show the model its tools. Give one that does with --chat-template.")
    worker.service = InputProcessor(worker.config, worker.engine, tokenizer, model)
    pairing = f", bootstrap port {worker.bootstrap_port}" if worker.bootstrap_port else ""
    log.info("ready on http://%s%s", Address(worker.config.host, worker.config.port), pairing)
