"""A rank's connections for each session, through the transfer backends.

A receiving rank opens an *inlet* for each sending rank, and issues a ticket for it. With that ticket the sending rank
connects a *link*, through which it writes to the receiver's pool.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from pdserve.errors import Failure
from pdserve.handover.data.commands import ConnectLinks, KeepInlets, LinkBroken, LinkResult, OpenInlets, TransferResult
from pdserve.handover.protocol.messages import LinkTicket, TransferTerms
from pdserve.handover.protocol.rank_paths import RankPath, rank_paths
from pdserve.state.layout import StateLayout
from transfer_backends import Backend, Inlet, Link, Pieces, TransferError

PROBE_SECONDS = 0.5


@dataclass(eq=False)
class SessionLinks:
    """What one rank knows of one session. A sender has links, and a receiver inlets."""

    peer_layout: StateLayout
    terms: TransferTerms
    paths: list[RankPath]  # from or to this rank
    links: dict[int, Link] = field(default_factory=dict)  # by receiving rank
    inlets: dict[tuple[int, str], Inlet] = field(default_factory=dict)  # by sending rank and backend


class LinkManager:
    """The links and inlets of one rank. All methods but `drop` run on the event loop."""

    def __init__(
        self, layout: StateLayout, rank: int, backends: dict[str, Backend], on_broken: Callable[[LinkBroken], None]
    ) -> None:
        self._layout = layout
        self._rank = rank
        self._backends = backends
        self._on_broken = on_broken
        self.sessions: dict[int, SessionLinks] = {}  # by the session's number

    # On a receiver.

    def open(self, command: OpenInlets, host: str) -> LinkResult:
        """Open an inlet in every backend for each rank that will send to this one, which it reaches at `host`."""
        paths = [path for path in rank_paths(command.peer, self._layout).values() if path.receiver == self._rank]
        inlets = self.sessions.setdefault(command.session, SessionLinks(command.peer, command.terms, paths)).inlets
        try:
            for sender in {path.sender for path in paths}:
                for name, backend in self._backends.items():
                    inlets[sender, name] = backend.open_inlet(host)
        except TransferError as error:
            return LinkResult([], Failure(503, str(error)))
        tickets = [LinkTicket(sender, self._rank, name, inlet.ticket) for (sender, name), inlet in inlets.items()]
        return LinkResult(tickets)

    def keep(self, command: KeepInlets) -> None:
        """Close the inlets that the sender has not used."""
        inlets = self.sessions[command.session].inlets
        used = {(ticket.sender, ticket.backend) for ticket in command.tickets if ticket.receiver == self._rank}
        for unused in inlets.keys() - used:
            inlets.pop(unused).close()

    async def fence(self, session: int) -> TransferResult:
        """Close a session's inlets, and return once it is certain that nothing more can land through them."""
        inlets = self.sessions.pop(session).inlets.values()
        await asyncio.gather(*(asyncio.wrap_future(inlet.close()) for inlet in inlets))
        return TransferResult(intact=not any(inlet.damaged for inlet in inlets))

    # On a sender.

    async def connect(self, command: ConnectLinks) -> LinkResult:
        """Connect a link to each rank that this one will send to."""
        paths = [path for path in rank_paths(self._layout, command.peer).values() if path.sender == self._rank]
        session = SessionLinks(command.peer, command.terms, paths)
        self.sessions[command.session] = session
        used = []
        for receiver in sorted({path.receiver for path in paths}):
            offered = [each for each in command.tickets if each.sender == self._rank and each.receiver == receiver]
            outcome = await self._connect_first_that_works(session, offered)
            if isinstance(outcome, Failure):
                return LinkResult([], outcome)
            used.append(outcome)
        return LinkResult(used)

    async def _connect_first_that_works(self, session: SessionLinks, offered: list[LinkTicket]) -> LinkTicket | Failure:
        """Try one receiving rank's tickets in order. Returns the one that was used, without its secret."""
        problems = []
        for ticket in offered:
            if ticket.backend not in self._backends:
                continue
            try:
                link = await _on_own_thread(partial(self._backends[ticket.backend].connect, ticket.secret))
            except TransferError as error:
                problems.append(f"{ticket.backend}: {error}")
                continue
            session.links[ticket.receiver] = link
            return LinkTicket(ticket.sender, ticket.receiver, ticket.backend, b"")
        if problems:
            return Failure(502, f"no transfer backend connects ({'; '.join(problems)})")
        theirs = " or ".join(ticket.backend for ticket in offered)
        ours = " or ".join(self._backends)
        return Failure(409, f"they differ in --transfer-backend ({theirs} on decode, {ours} on prefill)")

    async def watch(self, session: int) -> None:
        """Probe a session's links with empty writes until it ends, to find a dead one before a request does."""
        probes: dict[Link, Future[None]] = {}
        while (session_links := self.sessions.get(session)) is not None:
            for link in session_links.links.values():
                last_probe = probes.get(link)
                if last_probe is not None and not last_probe.done():
                    continue
                if last_probe is not None and last_probe.exception() is not None:
                    self._on_broken(LinkBroken(session, f"the link failed ({last_probe.exception()})"))
                    return
                probes[link] = link.write(Pieces.of()).landed
            await asyncio.sleep(PROBE_SECONDS)

    def drop(self, session: int) -> None:
        """Close a session's links. Their writes in flight fail, and still report when they have drained."""
        for link in self.sessions.pop(session).links.values():
            link.close()


async def _on_own_thread(connect: Callable[[], Link]) -> Link:
    """Connect on a new thread. In a shared pool of threads, a few frozen peers would keep the others from pairing."""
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
