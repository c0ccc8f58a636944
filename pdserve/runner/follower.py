"""A rank in a process of its own: it joins its leader, and then relays commands to the rank and replies back."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from pdserve import __version__
from pdserve.config import Address, WorkerConfig, flag_name
from pdserve.errors import RequestError
from pdserve.handover.control.channel import Channel
from pdserve.handover.control.client import open_channel
from pdserve.ipc.messages import Drain, EngineInfo, EngineUpdate, Fatal, Restart, StartEngine
from pdserve.runner.commands import Join, RankHeartbeat, RankReply, RpcReply, RpcRequest, ToRank
from pdserve.runner.rank import Rank

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.25
JOIN_SECONDS = 1800.0  # nodes start in any order, and each may have to fetch the model
SILENT_SECONDS = 60.0  # after which a rank counts as dead. Before that, its worker only says that it is stuck.

SHARED_FLAGS = (
    "device",
    "tp_size",
    "pp_size",
    "dp_size",
    "ep_size",
    "enable_dp_attention",
    "nnodes",
    "transfer_backend",
    "speculative_algorithm",
    "speculative_draft_model_quantization",
    "speculative_num_steps",
    "speculative_num_draft_tokens",
)


@dataclass
class LocalHttpProcess:
    """The HTTP process of the rank's own node. On nodes other than 0 it serves no requests, and only reports health."""

    report: Callable[[msgspec.Struct], None]
    drain_requested: bool = False  # it has been told to drain, and the leader has yet to hear
    ready: bool = False

    def heartbeat(self, ready: bool) -> None:
        if ready and not self.ready:
            self.report(EngineInfo(vocab_size=0, context_length=0, max_request_tokens=0, transfers_kv=False))
        else:
            self.report(EngineUpdate(outputs=[], loads=[]))
        self.ready = ready


def shared_settings(config: WorkerConfig) -> dict[str, str]:
    """The settings that all nodes of a worker must agree on, by the names that users know."""
    flags = {flag_name(name): str(vars(config)[name]) for name in SHARED_FLAGS}
    return {"pdserve version": __version__, "role": config.role, **flags}


def rank_timeout(config: WorkerConfig) -> float:
    """The seconds of silence after which a leader and a rank take each other for dead."""
    return max(SILENT_SECONDS, config.heartbeat_timeout)


async def follow(
    start: StartEngine, rank: int, leader: Address, keys: tuple[bytes, ...], http_process: LocalHttpProcess
) -> Fatal | Restart:
    """Joins the leader once it is up, and serves it until the worker ends. Returns why it ended."""
    deadline = time.monotonic() + JOIN_SECONDS
    joined = False
    warned = False
    while True:
        try:
            async with open_channel(leader, "/join", keys, rank_timeout(start.config)) as channel:
                joined = True
                return await _serve(start, rank, channel, http_process)
        except RequestError as error:
            if joined:
                return Fatal(f"rank {rank} has lost rank 0 at {leader}: {error}")
            if error.failure.status != 503 or time.monotonic() > deadline:
                return Fatal(f"cannot join node 0 at --dist-init-addr {leader}: {error}")
            if not warned:
                log.warning("waiting for node 0 at %s: %s", leader, error)
            warned = True
        await asyncio.sleep(HEARTBEAT_SECONDS)


async def _serve(start: StartEngine, number: int, channel: Channel, http_process: LocalHttpProcess) -> Fatal | Restart:
    """Runs a rank at the command of the leader at the other end of the channel."""
    event_loop = asyncio.get_running_loop()

    def send(message: msgspec.Struct) -> None:
        event_loop.call_soon_threadsafe(channel.send, message)

    def reply(request_number: int, body: RankReply) -> None:
        send(RpcReply(request_number, body))

    def heartbeat() -> None:
        send(RankHeartbeat(rank.staging_bytes))
        http_process.heartbeat(rank.ready)
        if http_process.drain_requested:
            http_process.drain_requested = False
            send(Drain())
        event_loop.call_later(HEARTBEAT_SECONDS, heartbeat)

    rank = Rank(start, number, send, channel.local_host if start.config.node_rank else None)
    channel.send(Join(number, shared_settings(start.config)))
    heartbeat()
    while True:
        match await channel.receive(ToRank):
            case Fatal() | Restart() as cause:
                return cause
            case Drain() as drain:
                http_process.report(drain)
            case RpcRequest(request_number, command):
                rank.submit(command, partial(reply, request_number))
            case command:
                rank.submit(command)
