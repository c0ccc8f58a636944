"""Sessions with other workers: pairing, passing messages to a replica's core, and fencing when one ends."""

import asyncio
import contextlib
import itertools
import logging
from typing import Any

import msgspec

from pdserve.config import Role
from pdserve.engine.loop import EngineLoop, Replica
from pdserve.engine.pool_sizing import EngineSizing
from pdserve.errors import Failure, RequestError
from pdserve.handover.control.channel import Channel, ChannelError, DamagedMessageError
from pdserve.handover.control.client import open_channel
from pdserve.handover.protocol import messages as m
from pdserve.handover.protocol.actions import CloseAction, PairAction, SendAction, Session
from pdserve.handover.protocol.rank_paths import linked_ranks
from pdserve.ipc.request import Address, Room
from pdserve.runner import commands as o

log = logging.getLogger(__name__)

ROOMS_SECONDS = 1.0


class SessionManager:
    def __init__(self, sizing: EngineSizing, keys: tuple[bytes, ...], loop: EngineLoop, incarnation: str) -> None:
        self._config, self._keys, self._loop = sizing.config, keys, loop
        self._hello = m.Hello(
            protocol=m.PROTOCOL_VERSION,
            incarnation=incarnation,
            fingerprint=sizing.fingerprint,
            layout=sizing.layout,
            replicas=len(loop.replicas),
            role=self._config.role,
            port=self._config.port,
            wire=self._config.wire_dtype,
            verify=self._config.verify_transfer,
            device=self._config.device,
        )
        self.may_send = self._config.role == "prefill"  # a decode worker does once it drains or has switched
        self._numbers = itertools.count()
        self._channels: dict[Session, Channel] = {}
        self._sending: dict[int, tuple[Replica, Session]] = {}  # while the ranks have links, by number
        self._tasks: set[asyncio.Task[None]] = set()
        self._events = asyncio.get_running_loop()

    def perform(self, replica: Replica, action: PairAction | SendAction | CloseAction) -> None:
        if isinstance(action, PairAction):
            task = asyncio.create_task(self._receive_from(replica, action.room))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.remove)
            task.add_done_callback(asyncio.Task.result)  # a bug must surface, not strand this peer's requests
        elif (channel := self._channels.get(action.session)) is None:
            pass  # the core already knows that the session is over
        elif isinstance(action, SendAction):
            channel.send(action.message)
        else:
            channel.close(action.reason)

    def switch_role(self, role: Role) -> None:
        self.may_send, self._hello = True, msgspec.structs.replace(self._hello, role=role)

    def end_sending(self, number: int, reason: str) -> None:
        """From any thread. The core hears of it before it hears that a failed write has drained."""
        with self._loop.event() as now:
            if number in self._sending:
                replica, session = self._sending.pop(number)
                log.warning("lost %s: %s", session.peer, reason)
                replica.core.sender.on_session_lost(session, Failure(503, f"lost {session.peer}: {reason}"), now)
                replica.executor.broadcast(o.DropLinks(number))
                self._events.call_soon_threadsafe(self.perform, replica, CloseAction(session, reason))

    async def serve_receiver(self, channel: Channel, host: str) -> None:
        """Serve a receiver that has connected to our bootstrap server."""
        peer = f"the decode worker at {host}"
        try:
            hello: m.Hello = await channel.receive(m.Hello)
            peer = f"the {hello.role} worker at {Address(host, hello.port)}"
            replica = self._replica_of(hello.room)
            session = await self._connect(replica, channel, peer, hello)
        except (ChannelError, RequestError) as error:
            log.warning("cannot pair with %s: %s", peer, error)
            channel.send(m.Refusal(error.failure if isinstance(error, RequestError) else Failure(502, str(error))))
            if isinstance(error, RequestError):
                await self._hear_rooms(channel)
            return
        self._channels[session], self._sending[session.number] = channel, (replica, session)
        try:
            while True:
                messages = await channel.receive_burst(m.ToSender)
                with self._loop.event() as now:
                    for message in messages:
                        replica.core.sender.on_message(session, message, now)
        except ChannelError as error:
            self._count_damage(replica, isinstance(error, DamagedMessageError))
            self.end_sending(session.number, str(error))
        finally:
            del self._channels[session]

    async def _connect(self, replica: Replica, channel: Channel, peer: str, hello: m.Hello) -> Session:
        if not self.may_send:
            raise RequestError(f"that bootstrap port belongs to a {self._config.role} worker", 409)
        if (difference := m.describe_mismatch(self._hello, hello)) is not None:
            raise RequestError(difference, 409)
        channel.send(self._hello)
        offer: m.LinkTickets = await channel.receive(m.LinkTickets)
        number, terms = next(self._numbers), m.negotiate_terms(self._hello, hello)
        try:
            used = _tickets(
                await replica.executor.collective_rpc_async(o.ConnectLinks(number, hello.layout, terms, offer.tickets))
            )
        except RequestError:
            replica.executor.broadcast(o.DropLinks(number))
            raise
        channel.send(m.LinkTickets(used))
        return self._session(number, peer, hello, used)

    async def _hear_rooms(self, channel: Channel) -> None:
        """A receiver that is refused names the rooms that it came for. Under another router they would wait in vain."""
        with contextlib.suppress(ChannelError, TimeoutError):
            async with asyncio.timeout(ROOMS_SECONDS):
                while True:
                    abort: m.Abort = await channel.receive(m.Abort)
                    with self._loop.event() as now:
                        self._replica_of(abort.room).core.sender.on_receiver_failed(abort.room, abort.failure, now)

    def _replica_of(self, room: int) -> Replica:
        return self._loop.replicas[room % len(self._loop.replicas)]

    async def _receive_from(self, replica: Replica, room: Room) -> None:
        number, waiting, opened = next(self._numbers), True, False
        try:
            async with open_channel(room.server, "/pair", self._keys, self._config.heartbeat_timeout) as channel:
                try:
                    hello = await self._greet(channel, room)
                    order, opened = (
                        o.OpenInlets(number, hello.layout, m.negotiate_terms(self._hello, hello), channel.local_host),
                        True,
                    )
                    used = await self._offer(
                        channel, hello, _tickets(await replica.executor.collective_rpc_async(order))
                    )
                except RequestError as error:
                    waiting = False
                    for abort in self._give_up(replica, room.server, error):
                        channel.send(abort)
                    raise
                replica.executor.broadcast(o.KeepInlets(number, used))
                peer = f"the {hello.role} worker at {Address(room.server.host, hello.port)}"
                session, waiting, opened = self._session(number, peer, hello, used), False, False
                session.replica, session.num_replicas = room.number % hello.replicas, hello.replicas
                await self._follow(replica, room.server, session, channel)
        except RequestError as error:
            if waiting:
                self._give_up(replica, room.server, error)
            if opened:
                await replica.executor.collective_rpc_async(o.FenceSession(number))

    def _give_up(self, replica: Replica, server: Address, error: RequestError) -> list[m.Abort]:
        own = f"the {self._hello.role} worker on port {self._config.port}"
        log.warning("%s", said := f"{own} cannot pair with the worker with the bootstrap server {server}: {error}")
        with self._loop.event() as now:
            return replica.core.receiver.on_pairing_failed(server, Failure(error.failure.status, said), now)

    async def _greet(self, channel: Channel, room: Room) -> m.Hello:
        channel.send(msgspec.structs.replace(self._hello, room=room.number))
        hello: m.Hello = await _unless_refused(channel, m.Hello)
        if m.describe_mismatch(self._hello, hello):
            raise ChannelError("its greeting does not match ours")
        return hello

    async def _offer(self, channel: Channel, hello: m.Hello, tickets: list[m.LinkTicket]) -> list[m.LinkTicket]:
        channel.send(m.LinkTickets(tickets))
        used: list[m.LinkTicket] = (await _unless_refused(channel, m.LinkTickets)).tickets
        offered = {msgspec.structs.replace(ticket, secret=b"") for ticket in tickets}
        pairs = sorted((ticket.sender, ticket.receiver) for ticket in used)
        if not offered.issuperset(used) or pairs != linked_ranks(hello.layout, self._hello.layout):
            raise ChannelError("its links are not those that we offered")
        return used

    def _session(self, number: int, peer: str, hello: m.Hello, used: list[m.LinkTicket]) -> Session:
        backend = "+".join(sorted({ticket.backend for ticket in used}))
        log.info("paired with %s over %s%s", peer, backend, m.negotiate_terms(self._hello, hello))
        return Session(peer, hello.incarnation, hello.layout, backend, number)

    async def _follow(self, replica: Replica, address: Address, session: Session, channel: Channel) -> None:
        self._channels[session], receiver = channel, replica.core.receiver
        with self._loop.event() as now:
            receiver.on_paired(address, session, now)
        try:
            while True:
                messages = await channel.receive_burst(m.ToReceiver)
                with self._loop.event() as now:
                    for message in messages:
                        receiver.on_message(session, message, now)
        except ChannelError as error:
            self._count_damage(replica, isinstance(error, DamagedMessageError))
            log.warning("%s", said := f"lost {session.peer}: {error}")
            with self._loop.event() as now:
                receiver.on_session_lost(session, Failure(503, said), now)
        del self._channels[session]

        def fenced(answers: list[o.TransferResult]) -> None:
            self._count_damage(replica, not all(done.intact for done in answers))
            with self._loop.event() as now:
                receiver.on_fenced(session, now)

        replica.executor.collective_rpc(o.FenceSession(session.number), fenced)

    def _count_damage(self, replica: Replica, damaged: bool) -> None:
        if damaged:
            with self._loop.event():
                replica.core.scheduler.counts["transfer_corruptions"] += 1


async def _unless_refused(channel: Channel, kind: Any) -> Any:
    if isinstance(answer := await channel.receive(kind | m.Refusal), m.Refusal):
        raise RequestError(answer.failure.message, answer.failure.status)
    return answer


def _tickets(answers: list[o.LinkResult]) -> list[m.LinkTicket]:
    for failure in (answer.failure for answer in answers if answer.failure is not None):
        raise RequestError(failure.message, failure.status)
    return [ticket for answer in answers for ticket in answer.tickets]
