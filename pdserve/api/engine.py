"""The HTTP process's handle on its engine process."""

import asyncio
import itertools
import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import msgspec

from pdserve.config import WorkerConfig
from pdserve.errors import Failure, RequestError, StartupError
from pdserve.processes import describe_exit, die_with_parent
from pdserve.protocol import Cancel, Command, Fatal, Load, Ready, Report, Start, Update
from pdserve.request import Failed, Output, Request
from pdserve.worker.frames import frame, read_frame

log = logging.getLogger(__name__)

Inbox = asyncio.Queue[Output | Failed]


class EngineClient:
    def __init__(self, config: WorkerConfig, bootstrap: socket.socket | None) -> None:
        self._config, self._bootstrap = config, bootstrap
        self.ready: Ready | None = None
        self.first_ready = asyncio.Event()
        self.update = Update([], [Load()] * config.dp_size)  # the latest
        self.ids = itertools.count()
        self._inboxes: dict[int, Inbox] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._heard = 0.0
        self._spawn()  # now, so that torch is imported while the model is found

    @property
    def status(self) -> str:
        if self.ready is None:
            return "starting"
        if time.monotonic() - self._heard > self._config.heartbeat_timeout:
            return "stuck"
        return "draining" if any(load.draining for load in self.update.loads) else "ok"

    async def run(self, start: Start) -> None:
        """Pass reports on until the engine dies, which raises. An engine that asks for a restart gets one."""
        while True:
            reader, self._writer = await asyncio.open_connection(sock=self._socket)
            self._writer.write(frame(start))
            await self._follow(reader)
            log.warning("restarting the engine: over half of its pool is in quarantine")
            self.stop("the worker is restarting")
            self._spawn()

    def stop(self, reason: str) -> None:
        self._fail_all(reason)
        self.ready, self.update = None, Update([], [Load()] * self._config.dp_size)
        if self._writer is not None:
            self._writer.close()
        self._process.kill()
        self._process.wait()

    def send(self, command: Command) -> None:
        if self.ready is not None and self._writer is not None and not self._writer.is_closing():
            self._writer.write(frame(command))

    @contextmanager
    def submit(self, requests: list[Request], finished: set[int]) -> Iterator[Inbox]:
        """On the way out, for whatever reason, requests that are not in `finished` are cancelled."""
        if self.status != "ok":
            raise RequestError(f"the {self._config.role} worker is {self.status}", 503)
        inbox: Inbox = asyncio.Queue()
        for request in requests:
            self._inboxes[request.id] = inbox
            self.send(request)
        try:
            yield inbox
        finally:
            for request in requests:
                del self._inboxes[request.id]
                if request.id not in finished:
                    self.send(Cancel(request.id))

    def _spawn(self) -> None:
        self._socket, theirs = socket.socketpair()
        descriptors = [end.fileno() for end in (theirs, self._bootstrap) if end is not None]
        with theirs:
            self._process = subprocess.Popen(
                # -P: a folder named like a module in the working directory must not shadow it.
                [sys.executable, "-P", "-m", "pdserve.worker", *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for this process, which then stops the engine
                preexec_fn=partial(die_with_parent, os.getpid()),
            )

    async def _follow(self, reader: asyncio.StreamReader) -> None:
        reports = msgspec.msgpack.Decoder(Report)
        watchdog = asyncio.create_task(self._watch())
        try:
            while (data := await read_frame(reader)) is not None:
                report, self._heard = reports.decode(data), time.monotonic()
                if isinstance(report, Update):
                    self.update, self._heard = report, self._heard - report.silence
                    for output in report.outputs:
                        if (inbox := self._inboxes.get(output.request)) is not None:
                            inbox.put_nowait(output)
                elif isinstance(report, Ready):
                    self.ready = report
                    self.first_ready.set()
                elif isinstance(report, Fatal):
                    raise StartupError(report.message)
                else:
                    return
        finally:
            watchdog.cancel()
        raise StartupError(f"the engine process {describe_exit(await asyncio.to_thread(self._process.wait))}")

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            if self.status == "stuck":
                await asyncio.sleep(0.05)  # it may be this process that stood still, with reports unread
            if self.status == "stuck":
                self._fail_all(
                    f"its engine or one of its ranks has been silent for {self._config.heartbeat_timeout:g} s"
                )

    def _fail_all(self, reason: str) -> None:
        for request, inbox in self._inboxes.items():
            inbox.put_nowait(Failed(request, Failure(503, f"the {self._config.role} worker failed: {reason}")))
