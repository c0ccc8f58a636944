"""Sessions with other workers: pairing, passing their messages to the state machines, and fencing when one ends.

The receiver always calls. It connects to the sender's bootstrap server, the two compare their Hellos, and their ranks
connect links with the tickets that the receiver issues. `protocol/messages.py` shows that exchange.
"""

import asyncio
import contextlib
import itertools
import logging
from typing import Any

from msgspec.structs import replace

from pdserve.config import Address, Role
from pdserve.errors import Failure, RequestError
from pdserve.handover.control.channel import Channel, ChannelError, DamagedMessageError
from pdserve.handover.control.client import open_channel
from pdserve.handover.control.engine_interface import EngineLoopLike, ReplicaLike, WorkerDescription
from pdserve.handover.data.commands import (
    ConnectLinks,
    DropLinks,
    FenceSession,
    KeepInlets,
    LinkResult,
    OpenInlets,
    TransferResult,
)
from pdserve.handover.protocol.actions import CloseAction, PairAction, SendAction, Session
from pdserve.handover.protocol.messages import (
    PROTOCOL_VERSION,
    Abort,
    Hello,
    LinkTicket,
    LinkTickets,
    Refusal,
    ToReceiver,
    ToSender,
    describe_mismatch,
    negotiate_terms,
)
from pdserve.handover.protocol.rank_paths import linked_ranks
from pdserve.ipc.request import Room

log = logging.getLogger(__name__)

REFUSED_ROOMS_SECONDS = 1.0
"""How long a sender listens for the rooms of a receiver that it has refused."""


class SessionManager:
    """All the sessions of one worker, as a sender and as a receiver. It runs on the event loop."""

    def __init__(
        self, worker: WorkerDescription, keys: tuple[bytes, ...], engine: EngineLoopLike, incarnation: str
    ) -> None:
        self._config = worker.config
        self._keys = keys
        self._engine = engine
        self._hello = Hello(
            protocol=PROTOCOL_VERSION,
            incarnation=incarnation,
            fingerprint=worker.fingerprint,
            layout=worker.layout,
            replicas=len(engine.replicas),
            role=self._config.role,
            port=self._config.port,
            wire=self._config.wire_dtype,
            verify=self._config.verify_transfer,
            device=self._config.device,
        )
        self.may_send = self._config.role == "prefill"  # a decode worker may once it drains or has switched roles
        self._session_numbers = itertools.count()
        self._channels: dict[Session, Channel] = {}
        self._sending: dict[int, tuple[ReplicaLike, Session]] = {}  # by number, for as long as the ranks have links
        self._tasks: set[asyncio.Task[None]] = set()
        self._event_loop = asyncio.get_running_loop()

    def perform(self, replica: ReplicaLike, action: PairAction | SendAction | CloseAction) -> None:
        """Carry out an action of a replica's state machines."""
        if isinstance(action, PairAction):
            task = asyncio.create_task(self._run_receiving_session(replica, action.room))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.remove)
            task.add_done_callback(asyncio.Task.result)  # a bug must surface, not strand this peer's requests
            return
        channel = self._channels.get(action.session)
        if channel is None:
            return  # the state machine already knows that the session is over
        if isinstance(action, SendAction):
            channel.send(action.message)
        else:
            channel.close(action.reason)

    def switch_role(self, role: Role) -> None:
        """Greet new peers in another role. In either, the worker may have running requests to migrate."""
        self.may_send = True
        self._hello = replace(self._hello, role=role)

    # As a sender.

    async def serve_receiver(self, channel: Channel, host: str) -> None:
        """Pair with a receiver that has connected to the bootstrap server, and serve it until the session ends."""
        peer = f"the decode worker at {host}"
        try:
            hello: Hello = await channel.receive(Hello)
            peer = _describe_peer(hello, host)
            replica = self._replica_of(hello.room)
            session = await self._accept_receiver(replica, channel, peer, hello)
        except ChannelError as error:
            log.warning("cannot pair with %s: %s", peer, error)
            channel.send(Refusal(Failure(502, str(error))))
            return
        except RequestError as error:
            log.warning("cannot pair with %s: %s", peer, error)
            channel.send(Refusal(error.failure))
            await self._fail_refused_rooms(channel)
            return

        self._channels[session] = channel
        self._sending[session.number] = (replica, session)
        try:
            while True:
                messages = await channel.receive_burst(ToSender)
                with self._engine.event() as now:
                    for message in messages:
                        replica.core.sender.on_message(session, message, now)
        except ChannelError as error:
            if isinstance(error, DamagedMessageError):
                self._count_corruption(replica)
            self.end_sending(session.number, str(error))
        finally:
            del self._channels[session]

    def end_sending(self, number: int, reason: str) -> None:
        """End a session in which this worker sends, because its channel or one of its links has failed.

        Any thread may call this. So the sender hears of it before it hears that a failed write has drained.
        """
        with self._engine.event() as now:
            if number not in self._sending:
                return
            replica, session = self._sending.pop(number)
            log.warning("lost %s: %s", session.peer, reason)
            replica.core.sender.on_session_lost(session, Failure(503, f"lost {session.peer}: {reason}"), now)
            replica.executor.broadcast(DropLinks(number))
            self._event_loop.call_soon_threadsafe(self.perform, replica, CloseAction(session, reason))

    async def _accept_receiver(self, replica: ReplicaLike, channel: Channel, peer: str, hello: Hello) -> Session:
        """Answer a receiver's Hello, and have the ranks connect with its tickets. Raises RequestError to refuse it."""
        if not self.may_send:
            raise RequestError(f"that bootstrap port belongs to a {self._config.role} worker", 409)
        mismatch = describe_mismatch(self._hello, hello)
        if mismatch is not None:
            raise RequestError(mismatch, 409)
        channel.send(self._hello)

        offered: LinkTickets = await channel.receive(LinkTickets)
        number = next(self._session_numbers)
        connect = ConnectLinks(number, hello.layout, negotiate_terms(self._hello, hello), offered.tickets)
        try:
            used = _tickets_of_all_ranks(await replica.executor.collective_rpc_async(connect))
        except RequestError:
            replica.executor.broadcast(DropLinks(number))
            raise
        channel.send(LinkTickets(used))
        return self._new_session(number, peer, hello, used)

    async def _fail_refused_rooms(self, channel: Channel) -> None:
        """Fail the rooms that a refused receiver says it came for. Under another router they would wait in vain."""
        with contextlib.suppress(ChannelError, TimeoutError):
            async with asyncio.timeout(REFUSED_ROOMS_SECONDS):
                while True:
                    abort: Abort = await channel.receive(Abort)
                    with self._engine.event() as now:
                        self._replica_of(abort.room).core.sender.on_receiver_failed(abort.room, abort.failure, now)

    def _replica_of(self, room: int) -> ReplicaLike:
        """The replica that sends a room."""
        return self._engine.replicas[room % len(self._engine.replicas)]

    # As a receiver.

    async def _run_receiving_session(self, replica: ReplicaLike, room: Room) -> None:
        """Pair with the sender of a room, and serve the session until it ends."""
        number = next(self._session_numbers)
        is_awaited = True  # the receiver's state machine has yet to hear how the pairing has ended
        has_stray_inlets = False  # the ranks have inlets that belong to no session
        try:
            async with open_channel(room.server, "/pair", self._keys, self._config.heartbeat_timeout) as channel:
                try:
                    hello = await self._greet_sender(channel, room)
                    has_stray_inlets = True
                    used = await self._exchange_tickets(replica, channel, number, hello)
                except RequestError as error:
                    # The channel still works, so the sender can be told which rooms have failed.
                    is_awaited = False
                    for abort in self._give_up_pairing(replica, room.server, error):
                        channel.send(abort)
                    raise
                session = self._new_session(number, _describe_peer(hello, room.server.host), hello, used)
                session.replica = room.number % hello.replicas
                session.num_replicas = hello.replicas
                is_awaited = False
                has_stray_inlets = False
                await self._listen_to_sender(replica, room.server, session, channel)
        except RequestError as error:
            if is_awaited:
                self._give_up_pairing(replica, room.server, error)
            if has_stray_inlets:
                await replica.executor.collective_rpc_async(FenceSession(number))

    async def _greet_sender(self, channel: Channel, room: Room) -> Hello:
        """Exchange Hellos, and return the sender's."""
        channel.send(replace(self._hello, room=room.number))
        hello: Hello = await _receive_unless_refused(channel, Hello)
        if describe_mismatch(self._hello, hello):
            raise ChannelError("its greeting does not match ours")
        return hello

    async def _exchange_tickets(
        self, replica: ReplicaLike, channel: Channel, number: int, hello: Hello
    ) -> list[LinkTicket]:
        """Have the ranks open inlets, offer their tickets, and keep those that the sender has used."""
        open_inlets = OpenInlets(number, hello.layout, negotiate_terms(self._hello, hello), channel.local_host)
        offered = _tickets_of_all_ranks(await replica.executor.collective_rpc_async(open_inlets))
        channel.send(LinkTickets(offered))
        answer: LinkTickets = await _receive_unless_refused(channel, LinkTickets)

        # The sender must have used exactly one of them for each pair of ranks that has a path.
        used = answer.tickets
        were_all_offered = {replace(ticket, secret=b"") for ticket in offered}.issuperset(used)
        connected_ranks = sorted((ticket.sender, ticket.receiver) for ticket in used)
        if not were_all_offered or connected_ranks != linked_ranks(hello.layout, self._hello.layout):
            raise ChannelError("its links are not those that we offered")
        replica.executor.broadcast(KeepInlets(number, used))
        return used

    def _give_up_pairing(self, replica: ReplicaLike, server: Address, error: RequestError) -> list[Abort]:
        """Fail the requests that wait for this pairing, and return what their sender should be told."""
        this_worker = f"the {self._hello.role} worker on port {self._config.port}"
        message = f"{this_worker} cannot pair with the worker with the bootstrap server {server}: {error}"
        log.warning("%s", message)
        with self._engine.event() as now:
            return replica.core.receiver.on_pairing_failed(server, Failure(error.failure.status, message), now)

    async def _listen_to_sender(
        self, replica: ReplicaLike, address: Address, session: Session, channel: Channel
    ) -> None:
        """Pass a sender's messages on until the channel ends, and then fence the session."""
        receiver = replica.core.receiver
        self._channels[session] = channel
        with self._engine.event() as now:
            receiver.on_paired(address, session, now)
        try:
            while True:
                messages = await channel.receive_burst(ToReceiver)
                with self._engine.event() as now:
                    for message in messages:
                        receiver.on_message(session, message, now)
        except ChannelError as error:
            if isinstance(error, DamagedMessageError):
                self._count_corruption(replica)
            failure = Failure(503, f"lost {session.peer}: {error}")
            log.warning("%s", failure.message)
            with self._engine.event() as now:
                receiver.on_session_lost(session, failure, now)
        del self._channels[session]
        self._fence(replica, session)

    def _fence(self, replica: ReplicaLike, session: Session) -> None:
        """Have the ranks close a lost session's inlets. Once all have, its quarantined pages are free."""

        def on_fenced(results: list[TransferResult]) -> None:
            if not all(result.intact for result in results):
                self._count_corruption(replica)
            with self._engine.event() as now:
                replica.core.receiver.on_fenced(session, now)

        replica.executor.collective_rpc(FenceSession(session.number), on_fenced)

    # On either side.

    def _new_session(self, number: int, peer: str, hello: Hello, used: list[LinkTicket]) -> Session:
        backend = "+".join(sorted({ticket.backend for ticket in used}))
        log.info("paired with %s over %s%s", peer, backend, negotiate_terms(self._hello, hello))
        layout = self._hello.layout
        if layout.has_draft_head and not layout.has_drafter_of(hello.layout):
            log.warning(
                "%s does not have this worker's draft head, so the head drafts nothing for the requests that they "
                "hand over. Start both with the same --speculative-algorithm and --speculative-draft-model-path.",
                peer,
            )
        return Session(peer, hello.incarnation, hello.layout, backend, number)

    def _count_corruption(self, replica: ReplicaLike) -> None:
        with self._engine.event():
            replica.core.scheduler.counts["transfer_corruptions"] += 1


def _describe_peer(hello: Hello, host: str) -> str:
    """A worker's name in logs and errors."""
    return f"the {hello.role} worker at {Address(host, hello.port)}"


async def _receive_unless_refused(channel: Channel, kind: Any) -> Any:
    """The sender's next message, of this type. A Refusal is raised as a RequestError."""
    answer = await channel.receive(kind | Refusal)
    if isinstance(answer, Refusal):
        raise RequestError(answer.failure.message, answer.failure.status)
    return answer


def _tickets_of_all_ranks(results: list[LinkResult]) -> list[LinkTicket]:
    """The tickets in the ranks' replies. The first failure among them is raised as a RequestError."""
    for result in results:
        if result.failure is not None:
            raise RequestError(result.failure.message, result.failure.status)
    return [ticket for result in results for ticket in result.tickets]
