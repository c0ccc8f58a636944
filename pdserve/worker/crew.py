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

from pdserve.handover.channel import Channel
from pdserve.rank import biases
from pdserve.rank import orders as o


class Member(Protocol):
    def order(self, order: o.Order, answered: o.Answered | None = None) -> None: ...


class Remote:
    """A rank at the other end of a channel."""

    def __init__(self, channel: Channel) -> None:
        self.channel, self.heard, self.staging_bytes = channel, time.monotonic(), 0
        self._events, self._numbers = asyncio.get_running_loop(), itertools.count()
        self._questions: dict[int, o.Answered] = {}

    def order(self, order: o.Order, answered: o.Answered | None = None) -> None:
        if answered is None:
            self.send(order)
        else:
            order = biases.set_apart(order) if isinstance(order, o.Work) else order
            self._questions[number := next(self._numbers)] = answered
            self.send(o.Question(number, order))

    def send(self, message: msgspec.Struct) -> None:
        self._events.call_soon_threadsafe(self.channel.send, message)

    async def listen(self, notify: Callable[[o.Notice], None]) -> None:
        """Until it raises ChannelError."""
        while True:
            message, self.heard = await self.channel.receive(o.ToLeader), time.monotonic()
            if isinstance(message, o.Answer):
                self._questions.pop(message.number)(message.body)
            elif isinstance(message, o.Beat):
                self.staging_bytes = message.staging_bytes
            else:
                notify(message)


class Crew:
    """Ranks that get the same orders. Nothing counts as done until all of them have answered."""

    def __init__(self, members: Sequence[Member], sampler: int = 0) -> None:
        self._members, self._sampler = members, members[sampler]

    def tell(self, order: o.Order) -> None:
        for member in self._members:
            member.order(order)

    def step(self, work: o.Work, answered: Callable[[o.Drawn], None]) -> None:
        """The sampler's tokens depend on every rank's part, so its answer stands for all."""
        for member in reversed(self._members):  # this process's own rank would hold up the sending
            if member is self._sampler:
                member.order(work, answered)
            else:
                member.order(msgspec.structs.replace(work, draws=[], scorings=[]))

    def ask(self, order: o.Order, answered: Callable[[list[Any]], None]) -> None:
        answers: dict[int, Any] = {}
        lock = threading.Lock()

        def collect(index: int, answer: Any) -> None:
            with lock:
                answers[index] = answer
                complete = len(answers) == len(self._members)
            if complete:
                answered([answer for _, answer in sorted(answers.items())])

        for index, member in enumerate(self._members):
            member.order(order, partial(collect, index))

    async def gather(self, order: o.Order) -> list[Any]:
        answers: Future[list[Any]] = Future()
        answers.set_running_or_notify_cancel()  # the ranks will answer, even if nobody waits any more
        self.ask(order, answers.set_result)
        return await asyncio.wrap_future(answers)
