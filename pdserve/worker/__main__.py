"""The engine process. Its arguments are the descriptors of the HTTP process's socket and the bootstrap listener."""

import asyncio
import logging
import os
import socket
import sys
import threading
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from pdserve.errors import StartupError
from pdserve.handover.actions import Action, Close, Pair, Send, Session
from pdserve.handover.bootstrap import BootstrapServer, Service
from pdserve.network import named_host
from pdserve.processes import configure_logging, tidy_after_loading
from pdserve.request import Failed, Output
from pdserve.worker.backends import start_backends
from pdserve.worker.engine import Engine
from pdserve.worker.frames import frame, read_frame
from pdserve.worker.loop import Loop, crash
from pdserve.worker.peers import Peers
from pdserve.worker.protocol import Command, Fatal, Load, Ready, Restart, Start, Update
from pdserve.worker.surveys import Surveys

log = logging.getLogger("pdserve.worker")

TICK_SECONDS = 0.25


class Process:
    def __init__(self, start: Start, engine: Engine, writer: asyncio.StreamWriter) -> None:
        config, self._keys = start.config, start.keys
        self._config, self._engine, self._writer = config, engine, writer
        self._loop = Loop(engine, self._perform, self._broken)
        self._backends, self._peers = {}, None
        if config.role != "colocated":
            self._backends = start_backends(config, start.keys, engine.pool.region, self._loop)
            self._peers = Peers(config, start.keys, engine, self._backends, self._loop)
        self._reported: Load | None = None

    async def run(self, reader: asyncio.StreamReader, bootstrap: socket.socket | None) -> None:
        config, engine = self._config, self._engine
        if self._peers is not None and bootstrap is not None:
            surveys = Surveys(config, self._backends, engine.pool, self._loop)
            services: dict[str, Service] = {"/pair": self._peers.send_to, "/measure": surveys.serve}
            host = named_host(config.host, config.advertise_host)
            await BootstrapServer(host, config.heartbeat_timeout, self._keys, services).start(bootstrap)
        moves_bytes = all(backend.moves_bytes for backend in self._backends.values())
        if not moves_bytes:
            log.warning("the %s backend moves no state, so answers are meaningless", config.transfer_backend)
        tidy_after_loading()
        self._loop.start()
        pool_tokens = engine.pool.layout.pages * engine.pool.layout.page_size
        self._writer.write(
            frame(Ready(engine.model.decoder.head.width, engine.context_length, pool_tokens, moves_bytes))
        )
        self._tick()
        commands = msgspec.msgpack.Decoder(Command)
        while (data := await read_frame(reader)) is not None:
            command = commands.decode(data)
            with self._loop.event() as now:
                self._loop.core.command(command, now)
            await asyncio.sleep(0)  # a burst is already buffered, and must not hold up the heartbeats

    def _tick(self) -> None:
        self._reported = None  # so that an update goes out as the heartbeat
        with self._loop.event() as now:
            self._loop.core.tick(now)
        asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)

    def _perform(self, actions: list[Action], load: Load) -> None:
        outputs = [action for action in actions if isinstance(action, Output | Failed)]
        for action in actions:
            if isinstance(action, Pair | Send | Close) and self._peers is not None:
                self._peers.perform(action)
        if outputs or load != self._reported:
            self._writer.write(frame(Update(outputs, load)))
            self._reported = load
        if load.draining and not load.requests:
            self._writer.write(frame(Restart()))

    def _broken(self, session: Session, reason: str) -> None:
        assert self._peers is not None
        self._peers.end_sending(session, reason)


def _on_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if "exception" in context and not isinstance(context["exception"], OSError):
        crash(context["exception"])
    loop.default_exception_handler(context)


async def main(parent: socket.socket, bootstrap: socket.socket | None) -> None:
    threading.excepthook = lambda arguments: crash(arguments.exc_value)
    asyncio.get_running_loop().set_exception_handler(_on_loop_error)
    sys.setswitchinterval(0.0005)  # how long the step thread may wait for the GIL
    reader, writer = await asyncio.open_connection(sock=parent)
    if (data := await read_frame(reader)) is None:
        return
    start = msgspec.msgpack.decode(data, type=Start)
    configure_logging(start.config.name)
    try:
        process = Process(start, Engine.load(start.config, Path(start.folder), start.model_config), writer)
    except StartupError as error:
        writer.write(frame(Fatal(str(error))))
        await reader.read()
    else:
        await process.run(reader, bootstrap)
        os._exit(0)  # the HTTP process is gone. Unwinding would only cancel sessions, and wait for engines.


if __name__ == "__main__":
    sockets = [socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]]
    uvloop.run(main(sockets[0], sockets[1] if len(sockets) > 1 else None))
