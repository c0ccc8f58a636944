"""Sessions with other workers: pairing, passing messages to the core, and fencing when one ends."""

import asyncio
import logging
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import msgspec

from pdserve.config import WorkerConfig
from pdserve.errors import Failure, RequestError
from pdserve.handover import messages as m
from pdserve.handover.actions import Close, Pair, Send, Session
from pdserve.handover.calling import call
from pdserve.handover.channel import Channel, ChannelError, DamagedError
from pdserve.network import named_host
from pdserve.request import Address
from pdserve.worker.engine import Engine
from pdserve.worker.loop import Loop
from transfer_backends import Backend, Inlet, Link, Pieces, TransferError

log = logging.getLogger(__name__)

PROBE_SECONDS = 0.5


class Peers:
    def __init__(
        self, config: WorkerConfig, keys: tuple[bytes, ...], engine: Engine, backends: dict[str, Backend], loop: Loop
    ) -> None:
        self._config, self._keys, self._backends, self._loop = config, keys, backends, loop
        self._hello = m.Hello(
            protocol=m.PROTOCOL,
            incarnation=secrets.token_hex(16),
            fingerprint=engine.model.fingerprint,
            layouts=[engine.pool.layout],
            tickets={},
            port=config.port,
            wire=config.wire_dtype,
            verify=config.verify_transfer,
        )
        self._channels: dict[Session, Channel] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._events = asyncio.get_running_loop()

    def perform(self, action: Pair | Send | Close) -> None:
        if isinstance(action, Pair):
            task = asyncio.create_task(self._receive_from(action.address))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.remove)
            task.add_done_callback(asyncio.Task.result)  # a bug must surface, not strand this peer's requests
        elif (channel := self._channels.get(action.session)) is None:
            pass  # the core already knows that the session is over
        elif isinstance(action, Send):
            channel.send(action.message)
        else:
            channel.close(action.reason)

    def end_sending(self, session: Session, reason: str) -> None:
        """From any thread. The core hears of it before it hears that the failed write has drained."""
        with self._loop.event() as now:
            if session.open:
                log.warning("lost %s: %s", session.peer, reason)
                self._loop.core.sender.lost(session, Failure(503, f"lost {session.peer}: {reason}"), now)
                self._loop.links.pop(session).close()
                self._events.call_soon_threadsafe(self.perform, Close(session, reason))

    async def send_to(self, channel: Channel, host: str) -> None:
        """Serve a receiver that has connected to our bootstrap server."""
        peer = f"the decode worker at {host}"
        try:
            hello: m.Hello = await channel.receive(m.Hello)
            peer = f"the decode worker at {Address(host, hello.port)}"
            backend, link = await self._connect(hello)
        except (ChannelError, RequestError) as error:
            log.warning("cannot pair with %s: %s", peer, error)
            channel.send(m.Refusal(error.failure if isinstance(error, RequestError) else Failure(502, str(error))))
            return
        session = self._session(peer, hello, backend)
        self._channels[session], self._loop.links[session] = channel, link
        channel.send(msgspec.structs.replace(self._hello, tickets={backend: b""}))
        watching = asyncio.create_task(self._watch(session, link))
        try:
            while True:
                message = await channel.receive(m.ToSender)
                with self._loop.event() as now:
                    self._loop.core.sender.receive(session, message, now)
        except ChannelError as error:
            self._count_damage(isinstance(error, DamagedError))
            self.end_sending(session, str(error))
        finally:
            watching.cancel()
            del self._channels[session]

    async def _watch(self, session: Session, link: Link) -> None:
        """Find a link that has died in silence before a request does."""
        while True:
            probe = link.write(Pieces.of()).landed
            await asyncio.sleep(PROBE_SECONDS)
            while not probe.done():
                await asyncio.sleep(PROBE_SECONDS)
            if (error := probe.exception()) is not None:
                self.end_sending(session, f"the link failed ({error})")
                return

    async def _connect(self, hello: m.Hello) -> tuple[str, Link]:
        if self._config.role != "prefill":
            raise RequestError(f"that bootstrap port belongs to a {self._config.role} worker", 409)
        if (difference := m.mismatch(self._hello, hello)) is not None:
            raise RequestError(difference, 409)
        problems = []
        for name in (name for name in hello.tickets if name in self._backends):
            try:
                return name, await _on_own_thread(partial(self._backends[name].connect, hello.tickets[name]))
            except TransferError as error:
                problems.append(f"{name}: {error}")
        if problems:
            raise RequestError(f"no transfer backend connects ({'; '.join(problems)})", 502)
        both = f"{' or '.join(hello.tickets)} on decode, {' or '.join(self._backends)} on prefill"
        raise RequestError(f"they differ in --transfer-backend ({both})", 409)

    async def _receive_from(self, address: Address) -> None:
        peer, patience = f"the prefill worker with the bootstrap server {address}", self._config.heartbeat_timeout
        inlets: dict[str, Inlet] = {}
        try:
            async with call(address, "/pair", self._keys, patience) as channel:
                host = named_host(self._config.host, self._config.advertise_host) or channel.local_host
                for name, backend in self._backends.items():
                    inlets[name] = backend.open_inlet(host)
                session = await self._greet(channel, address.host, inlets)
                chosen = inlets.pop(session.backend)
                while inlets:
                    inlets.popitem()[1].close()
                await self._follow(address, session, channel, chosen)
            return
        except RequestError as error:
            failure = error.failure
        except TransferError as error:
            failure = Failure(503, str(error))
        finally:
            for inlet in inlets.values():
                inlet.close()
        message = f"the decode worker on port {self._config.port} cannot pair with {peer}: {failure.message}"
        self._lose(address, Failure(failure.status, message))

    async def _greet(self, channel: Channel, host: str, inlets: dict[str, Inlet]) -> Session:
        channel.send(msgspec.structs.replace(self._hello, tickets={name: i.ticket for name, i in inlets.items()}))
        answer: m.Hello | m.Refusal = await channel.receive(m.Hello | m.Refusal)
        if isinstance(answer, m.Refusal):
            raise RequestError(answer.failure.message, answer.failure.status)
        backend = next(iter(answer.tickets), "")
        if backend not in inlets or m.mismatch(self._hello, answer):
            raise ChannelError("its greeting does not match ours")
        return self._session(f"the prefill worker at {Address(host, answer.port)}", answer, backend)

    def _session(self, peer: str, hello: m.Hello, backend: str) -> Session:
        terms = m.terms(self._hello, hello)
        log.info("paired with %s over %s%s", peer, backend, terms)
        return Session(peer, hello.incarnation, hello.layouts[0], backend, wire=terms.wire, verify=terms.verify)

    async def _follow(self, address: Address, session: Session, channel: Channel, inlet: Inlet) -> None:
        self._channels[session] = channel
        with self._loop.event() as now:
            self._loop.core.receiver.paired(address, session, now)
        try:
            while True:
                message = await channel.receive(m.ToReceiver)
                with self._loop.event() as now:
                    self._loop.core.receiver.receive(session, message, now)
        except ChannelError as error:
            self._count_damage(isinstance(error, DamagedError))
            self._lose(address, Failure(503, f"lost {session.peer}: {error}"))
        del self._channels[session]

        def fenced(_: Future[None]) -> None:
            self._count_damage(inlet.damaged)
            with self._loop.event() as now:
                self._loop.core.receiver.fenced(session, now)

        inlet.close().add_done_callback(fenced)

    def _lose(self, address: Address, failure: Failure) -> None:
        log.warning("%s", failure.message)
        with self._loop.event() as now:
            self._loop.core.receiver.lost(address, failure, now)

    def _count_damage(self, damaged: bool) -> None:
        if damaged:
            with self._loop.event():
                self._loop.core.scheduler.counts["transfer_corruptions"] += 1


async def _on_own_thread(connect: Callable[[], Link]) -> Link:
    """In a shared pool of threads, a few frozen peers would keep the others from pairing."""
    result: Future[Link] = Future()

    def run() -> None:
        try:
            result.set_result(connect())
        except TransferError as error:
            result.set_exception(error)
        except OSError as error:  # out of descriptors or memory
            result.set_exception(TransferError(str(error)))

    threading.Thread(target=run, name="transfer-connect", daemon=True).start()
    return await asyncio.wrap_future(result)
