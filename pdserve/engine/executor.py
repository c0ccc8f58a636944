"""Sends the leader's commands to ranks, whether in its own process or in others, and collects their replies."""

import asyncio
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol

import msgspec

from pdserve.handover.control.channel import Channel
from pdserve.runner.commands import (
    RankCommand,
    RankHeartbeat,
    RankNotice,
    ReplyCallback,
    RpcReply,
    RpcRequest,
    StepOutput,
    ToLeader,
)
from pdserve.runner.step_input import StepInput


class RankHandle(Protocol):
    """A `Rank` in this process, or a `RemoteRank`."""

    def submit(self, command: RankCommand, on_reply: ReplyCallback | None = None) -> None: ...


class Executor:
    """A group of ranks that get the same commands. No method waits: replies come by callback, on any thread."""

    def __init__(self, ranks: Sequence[RankHandle], sampler_index: int = 0) -> None:
        """`sampler_index` is that of the rank that samples: the first of the last pipeline stage."""
        self._ranks = ranks
        self._sampler = ranks[sampler_index]

    def execute_model(self, step: StepInput, on_output: Callable[[StepOutput], None]) -> None:
        """Runs a step on every rank. Only the sampler replies, since its tokens depend on every rank's part."""
        for rank in reversed(self._ranks):  # this process's own rank is the first, and would hold up the sending
            if rank is self._sampler:
                rank.submit(step, on_output)
            else:
                rank.submit(msgspec.structs.replace(step, sampling=None))

    def broadcast(self, command: RankCommand) -> None:
        """Sends every rank a command that has no reply."""
        for rank in self._ranks:
            rank.submit(command)

    def collective_rpc(self, command: RankCommand, on_replies: Callable[[list[Any]], None]) -> None:
        """Sends every rank a command. Once all have replied, `on_replies` gets their replies in the ranks' order."""
        replies: dict[int, Any] = {}
        lock = threading.Lock()

        def collect(index: int, reply: Any) -> None:
            with lock:
                replies[index] = reply
                complete = len(replies) == len(self._ranks)
            if complete:
                on_replies([replies[each] for each in range(len(self._ranks))])

        for index, rank in enumerate(self._ranks):
            rank.submit(command, partial(collect, index))

    async def collective_rpc_async(self, command: RankCommand) -> list[Any]:
        """`collective_rpc` for the event loop."""
        replies: Future[list[Any]] = Future()
        replies.set_running_or_notify_cancel()  # the ranks will reply, even if nobody waits any more
        self.collective_rpc(command, replies.set_result)
        return await asyncio.wrap_future(replies)


class RemoteRank:
    """A rank in another process, at the other end of a channel."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.last_heard = time.monotonic()
        self.staging_bytes = 0  # as of its last heartbeat
        self._event_loop = asyncio.get_running_loop()
        self._request_numbers = itertools.count()
        self._awaiting_reply: dict[int, ReplyCallback] = {}

    def submit(self, command: RankCommand, on_reply: ReplyCallback | None = None) -> None:
        if on_reply is None:
            self.send(command)
        else:
            number = next(self._request_numbers)
            self._awaiting_reply[number] = on_reply
            self.send(RpcRequest(number, command))

    def send(self, message: msgspec.Struct) -> None:
        """From any thread. The message is encoded later, on the event loop, so it must not change any more."""
        self._event_loop.call_soon_threadsafe(self.channel.send, message)

    async def listen(self, notify: Callable[[RankNotice], None]) -> None:
        """Passes on the rank's replies and notices, until the channel raises `ChannelError`."""
        while True:
            message = await self.channel.receive(ToLeader)
            self.last_heard = time.monotonic()
            if isinstance(message, RpcReply):
                on_reply = self._awaiting_reply.pop(message.number)
                on_reply(message.body)
            elif isinstance(message, RankHeartbeat):
                self.staging_bytes = message.staging_bytes
            else:
                notify(message)
