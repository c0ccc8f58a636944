"""The engine process. Its arguments are the descriptors of the HTTP process's socket and of the bootstrap listener.

It forks this node's other ranks. Then rank 0 runs `lead`, and every other rank `follow_leader`.
"""

import asyncio
import logging
import os
import socket
import sys
import threading
from typing import Any

import msgspec
import uvloop

from pdserve.errors import StartupError
from pdserve.system.logs import configure_logging
from pdserve.system.processes import crash, gc_paused

with gc_paused():
    from pdserve.engine.leader import Leader
    from pdserve.engine.rendezvous import RankProcess, fork_ranks, watch_children
    from pdserve.ipc.messages import EngineCommand, Fatal, StartEngine
    from pdserve.runner.follower import LocalHttpProcess, follow
    from pdserve.system.framing import encode_frame, read_frame, read_frame_blocking

GIL_SWITCH_SECONDS = 0.0005  # how long the step thread may wait for the GIL


async def lead(
    start: StartEngine, process: RankProcess, http_socket: socket.socket, bootstrap: socket.socket | None
) -> None:
    """Starts the leader, and gives it the HTTP process's commands until that process is gone."""
    reader, writer = await asyncio.open_connection(sock=http_socket)
    leader = Leader(start, lambda report: writer.write(encode_frame(report)))
    watch_children(process, leader.notify)
    try:
        await leader.start(process, bootstrap)
    except StartupError as error:
        leader.notify(Fatal(str(error)))
    decoder = msgspec.msgpack.Decoder(EngineCommand)
    while (data := await read_frame(reader)) is not None:
        leader.handle_command(decoder.decode(data))
        await asyncio.sleep(0)  # many commands may be buffered already, and must not hold up the heartbeats


async def follow_leader(start: StartEngine, process: RankProcess, http_socket: socket.socket | None) -> None:
    """Runs a rank other than 0. Only a node's first has an HTTP process to report to. The others end with it."""
    event_loop = asyncio.get_running_loop()
    reader = writer = None
    if http_socket is not None:
        reader, writer = await asyncio.open_connection(sock=http_socket)

    def report(message: msgspec.Struct) -> None:
        if writer is not None:
            event_loop.call_soon_threadsafe(writer.write, encode_frame(message))

    async def wait_for_drain() -> None:
        """`Drain` is the only command that the HTTP process of such a node sends."""
        if reader is not None and await read_frame(reader) is not None:
            http_process.drain_requested = True

    assert process.dist_init_addr is not None
    watch_children(process, report)
    http_process = LocalHttpProcess(report)
    async with asyncio.TaskGroup() as tasks:
        waiting = tasks.create_task(wait_for_drain())
        report(await follow(start, process.rank, process.dist_init_addr, process.keys, http_process))
        waiting.cancel()
    await asyncio.Event().wait()  # to be killed. An exit would be reported in place of the real cause.


def _on_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """An exception that nobody handled is a bug, and ends the engine, unless it came from the network."""
    if "exception" in context and not isinstance(context["exception"], OSError):
        crash(context["exception"])
    loop.default_exception_handler(context)


def main(http_socket: socket.socket, bootstrap: socket.socket | None = None) -> None:
    data = read_frame_blocking(http_socket)
    if data is None:
        return
    start = msgspec.msgpack.decode(data, type=StartEngine)
    first_pid = os.getpid()
    try:
        process = fork_ranks(start.config, start.keys)
    except StartupError as error:
        http_socket.sendall(encode_frame(Fatal(str(error))))
        http_socket.recv(1)  # until the HTTP process has read that, and ends this one
        return

    is_forked = os.getpid() != first_pid
    configure_logging(f"{start.config.name} rank {process.rank}" if process.rank else start.config.name)
    if is_forked:
        logging.getLogger("pdserve").setLevel(logging.ERROR)  # it would only repeat its node's first rank
        http_socket.close()
        if bootstrap is not None:
            bootstrap.close()
    threading.excepthook = lambda arguments: crash(arguments.exc_value)
    sys.setswitchinterval(GIL_SWITCH_SECONDS)

    event_loop = uvloop.new_event_loop()
    event_loop.set_exception_handler(_on_loop_error)
    try:
        if process.rank == 0:
            event_loop.run_until_complete(lead(start, process, http_socket, bootstrap))
        else:
            event_loop.run_until_complete(follow_leader(start, process, None if is_forked else http_socket))
    except Exception as error:
        crash(error)
    os._exit(0)  # the HTTP process is gone. Unwinding would only cancel sessions, and wait for transfer engines.


if __name__ == "__main__":
    main(*(socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]))
