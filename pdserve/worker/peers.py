"""Sessions with other workers: pairing, passing messages to the core, and fencing when one ends."""

import asyncio
import logging
import secrets
from concurrent.futures import Future

import aiohttp
import msgspec
import numpy as np

from pdserve.config import WorkerConfig
from pdserve.errors import Failure, RequestError, StartupError, one_line
from pdserve.handover import messages as m
from pdserve.handover.actions import Close, Pair, Send, Session
from pdserve.handover.bootstrap import QUERY, Route
from pdserve.handover.channel import MAX_MESSAGE_BYTES, Channel, ChannelError
from pdserve.network import named_host
from pdserve.request import Address
from pdserve.worker.engine import Engine
from pdserve.worker.loop import Loop
from transfer_backends import Backend, Inlet, Link, Options, Pieces, TransferError, load

log = logging.getLogger(__name__)

AUTO = ("shm", "tcp")
PROBE_SECONDS = 0.5


class Peers:
    def __init__(self, config: WorkerConfig, engine: Engine, loop: Loop) -> None:
        self._config, self._loop = config, loop
        self._hello = m.Hello(
            m.PROTOCOL, secrets.token_hex(16), engine.model.fingerprint, [engine.pool.layout], {}, config.port
        )
        self._channels: dict[Session, Channel] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._events = asyncio.get_running_loop()
        names = AUTO if config.transfer_backend == "auto" else (config.transfer_backend,)
        try:
            options = Options(config.host, config.transfer_port, config.heartbeat_timeout)
            self.backends: dict[str, Backend] = {name: load(name)(engine.pool.region, options) for name in names}
        except TransferError as error:
            raise StartupError(str(error)) from error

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
        session = Session(peer, hello.incarnation, hello.layouts[0], backend)
        self._channels[session], self._loop.links[session] = channel, link
        channel.send(msgspec.structs.replace(self._hello, tickets={backend: b""}))
        log.info("paired with %s over %s", peer, backend)
        watching = asyncio.create_task(self._watch(session, link))
        try:
            while True:
                message = await channel.receive(m.ToSender)
                with self._loop.event() as now:
                    self._loop.core.sender.receive(session, message, now)
        except ChannelError as error:
            self.end_sending(session, str(error))
        finally:
            watching.cancel()
            del self._channels[session]

    async def _watch(self, session: Session, link: Link) -> None:
        """Find a link that has died in silence before a request does."""
        nothing = Pieces(*np.empty((3, 0), np.int64))
        while True:
            probe = link.write(nothing).landed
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
        for name in (name for name in hello.tickets if name in self.backends):
            try:
                return name, await asyncio.to_thread(self.backends[name].connect, hello.tickets[name])
            except TransferError as error:
                problems.append(f"{name}: {error}")
        if problems:
            raise RequestError(f"no transfer backend connects ({'; '.join(problems)})", 502)
        both = f"{' or '.join(hello.tickets)} on decode, {' or '.join(self.backends)} on prefill"
        raise RequestError(f"they differ in --transfer-backend ({both})", 409)

    async def _receive_from(self, address: Address) -> None:
        peer, patience = f"the prefill worker with the bootstrap server {address}", self._config.heartbeat_timeout
        inlets: dict[str, Inlet] = {}
        try:
            async with aiohttp.ClientSession() as client:
                async with asyncio.timeout(patience):
                    route = await _look_up(client, address)
                    connection = await client.ws_connect(f"http://{route}/pair", max_msg_size=MAX_MESSAGE_BYTES)
                async with Channel(connection, patience) as channel:
                    host = named_host(self._config.host, self._config.advertise_host)
                    host = host or connection.get_extra_info("sockname", ("",))[0]
                    inlets = {name: backend.open_inlet(host) for name, backend in self.backends.items()}
                    session = await self._greet(channel, address.host, inlets)
                    await self._follow(address, session, channel, inlets.pop(session.backend))
            return
        except RequestError as error:
            failure = error.failure
        except TimeoutError:
            failure = Failure(503, f"no answer within {patience:g} s")
        except aiohttp.ClientConnectorError:
            failure = Failure(503, "nothing can be reached there")
        except (aiohttp.ClientError, OSError, ValueError, msgspec.DecodeError, ChannelError) as error:
            failure = Failure(503, one_line(error))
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
        peer = f"the prefill worker at {Address(host, answer.port)}"
        return Session(peer, answer.incarnation, answer.layouts[0], backend)

    async def _follow(self, address: Address, session: Session, channel: Channel, inlet: Inlet) -> None:
        log.info("paired with %s over %s", session.peer, session.backend)
        self._channels[session] = channel
        with self._loop.event() as now:
            self._loop.core.receiver.paired(address, session, now)
        try:
            while True:
                message = await channel.receive(m.ToReceiver)
                with self._loop.event() as now:
                    self._loop.core.receiver.receive(session, message, now)
        except ChannelError as error:
            self._lose(address, Failure(503, f"lost {session.peer}: {error}"))
        del self._channels[session]

        def fenced(_: Future[None]) -> None:
            with self._loop.event() as now:
                self._loop.core.receiver.fenced(session, now)

        inlet.close().add_done_callback(fenced)

    def _lose(self, address: Address, failure: Failure) -> None:
        log.warning("%s", failure.message)
        with self._loop.event() as now:
            self._loop.core.receiver.lost(address, failure, now)


async def _look_up(client: aiohttp.ClientSession, address: Address) -> Address:
    query = dict.fromkeys(QUERY, 0)
    async with client.get(f"http://{address}/route", params=query, allow_redirects=False) as response:
        if response.status != 200:
            raise RequestError(f"GET /route gave {response.status}, so that is not a bootstrap port", 502)
        route = msgspec.json.decode(await response.read(), type=Route)
    if route.protocol != m.PROTOCOL:
        raise RequestError(m.protocol_mismatch(decode=m.PROTOCOL, prefill=route.protocol), 409)
    return Address(route.rank_ip, route.rank_port)
