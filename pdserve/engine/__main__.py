"""The engine process. Its arguments are the descriptors of the HTTP process's socket and the bootstrap listener."""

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
    from pdserve.ipc.framing import encode_frame, read_frame, read_frame_blocking
    from pdserve.ipc.messages import EngineCommand, Fatal, StartEngine
    from pdserve.runner.follower import LocalHttpProcess, follow


async def lead(start: StartEngine, node: RankProcess, parent: socket.socket, bootstrap: socket.socket | None) -> None:
    reader, writer = await asyncio.open_connection(sock=parent)
    leader, commands = (
        Leader(start, lambda report: writer.write(encode_frame(report))),
        msgspec.msgpack.Decoder(EngineCommand),
    )
    watch_children(node, leader.notify)
    try:
        await leader.start(node, bootstrap)
    except StartupError as error:
        leader.notify(Fatal(str(error)))
    while (data := await read_frame(reader)) is not None:
        leader.handle_command(commands.decode(data))
        await asyncio.sleep(0)  # a burst is already buffered, and must not hold up the heartbeats


async def follow_leader(start: StartEngine, node: RankProcess, parent: socket.socket | None) -> None:
    """A node's first process has an HTTP process to report to. The others end with it."""
    events = asyncio.get_running_loop()
    reader, writer = (None, None) if parent is None else await asyncio.open_connection(sock=parent)

    def report(message: msgspec.Struct) -> None:
        if writer is not None:
            events.call_soon_threadsafe(writer.write, encode_frame(message))

    async def listen() -> None:
        home.drain_requested = reader is not None and await read_frame(reader) is not None  # it has no other command

    assert node.dist_init_addr is not None
    watch_children(node, report)
    home = LocalHttpProcess(report)
    async with asyncio.TaskGroup() as group:
        listening = group.create_task(listen())
        report(await follow(start, node.rank, node.dist_init_addr, node.keys, home))
        listening.cancel()
    await asyncio.Event().wait()  # to be killed. Exiting would look like a cause.


def _on_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if "exception" in context and not isinstance(context["exception"], OSError):
        crash(context["exception"])
    loop.default_exception_handler(context)


def main(parent: socket.socket, bootstrap: socket.socket | None = None) -> None:
    if (data := read_frame_blocking(parent)) is None:
        return
    start, first = msgspec.msgpack.decode(data, type=StartEngine), os.getpid()
    try:
        node = fork_ranks(start.config, start.keys)
    except StartupError as error:
        parent.sendall(encode_frame(Fatal(str(error))))
        parent.recv(1)
        return
    forked = os.getpid() != first
    configure_logging(start.config.name + f" rank {node.rank}" * bool(node.rank))
    if forked:
        logging.getLogger("pdserve").setLevel(logging.ERROR)  # it would only repeat its node's first rank
        for inherited in filter(None, (parent, bootstrap)):
            inherited.close()
    threading.excepthook = lambda arguments: crash(arguments.exc_value)
    sys.setswitchinterval(0.0005)  # how long the step thread may wait for the GIL
    events = uvloop.new_event_loop()
    events.set_exception_handler(_on_loop_error)
    try:
        if node.rank:
            events.run_until_complete(follow_leader(start, node, None if forked else parent))
        else:
            events.run_until_complete(lead(start, node, parent, bootstrap))
    except Exception as error:
        crash(error)
    os._exit(0)  # the HTTP process is gone. Unwinding would only cancel sessions, and wait for engines.


if __name__ == "__main__":
    main(*(socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]))
