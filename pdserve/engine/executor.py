"""The leader's handle on ranks, whether in its own process or in others."""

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
from pdserve.runner import biases
from pdserve.runner import commands as o


class RankHandle(Protocol):
    def submit(self, order: o.RankCommand, answered: o.ReplyCallback | None = None) -> None: ...


class RemoteRank:
    """A rank at the other end of a channel."""

    def __init__(self, channel: Channel) -> None:
        self.channel, self.last_heard, self.staging_bytes = channel, time.monotonic(), 0
        self._events, self._numbers = asyncio.get_running_loop(), itertools.count()
        self._questions: dict[int, o.ReplyCallback] = {}

    def submit(self, order: o.RankCommand, answered: o.ReplyCallback | None = None) -> None:
        if answered is None:
            self.send(order)
        else:
            order = biases.set_apart(order) if isinstance(order, o.StepInput) else order
            self._questions[number := next(self._numbers)] = answered
            self.send(o.RpcRequest(number, order))

    def send(self, message: msgspec.Struct) -> None:
        self._events.call_soon_threadsafe(self.channel.send, message)

    async def listen(self, notify: Callable[[o.RankNotice], None]) -> None:
        """Until it raises ChannelError."""
        while True:
            message, self.last_heard = await self.channel.receive(o.ToLeader), time.monotonic()
            if isinstance(message, o.RpcReply):
                self._questions.pop(message.number)(message.body)
            elif isinstance(message, o.RankHeartbeat):
                self.staging_bytes = message.staging_bytes
            else:
                notify(message)


class Executor:
    """Ranks that get the same orders. Nothing counts as done until all of them have answered."""

    def __init__(self, members: Sequence[RankHandle], sampler: int = 0) -> None:
        self._members, self._sampler = members, members[sampler]

    def broadcast(self, order: o.RankCommand) -> None:
        for member in self._members:
            member.submit(order)

    def execute_model(self, work: o.StepInput, answered: Callable[[o.StepOutput], None]) -> None:
        """The sampler's tokens depend on every rank's part, so its answer stands for all."""
        for member in reversed(self._members):  # this process's own rank would hold up the sending
            if member is self._sampler:
                member.submit(work, answered)
            else:
                member.submit(msgspec.structs.replace(work, draws=[], scorings=[]))

    def collective_rpc(self, order: o.RankCommand, answered: Callable[[list[Any]], None]) -> None:
        answers: dict[int, Any] = {}
        lock = threading.Lock()

        def collect(index: int, answer: Any) -> None:
            with lock:
                answers[index] = answer
                complete = len(answers) == len(self._members)
            if complete:
                answered([answer for _, answer in sorted(answers.items())])

        for index, member in enumerate(self._members):
            member.submit(order, partial(collect, index))

    async def collective_rpc_async(self, order: o.RankCommand) -> list[Any]:
        answers: Future[list[Any]] = Future()
        answers.set_running_or_notify_cancel()  # the ranks will answer, even if nobody waits any more
        self.collective_rpc(order, answers.set_result)
        return await asyncio.wrap_future(answers)
