"""A rank's ends of each session: links to a receiver's ranks, or inlets for a sender's."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from pdserve.errors import Failure
from pdserve.handover.protocol.messages import LinkTicket, TransferTerms
from pdserve.handover.protocol.rank_paths import RankPath, rank_paths
from pdserve.runner.commands import ConnectLinks, KeepInlets, LinkBroken, LinkResult, OpenInlets, TransferResult
from pdserve.state.layout import StateLayout
from transfer_backends import Backend, Inlet, Link, Pieces, TransferError

PROBE_SECONDS = 0.5


@dataclass(eq=False)
class SessionLinks:
    layout: StateLayout
    terms: TransferTerms
    routes: list[RankPath]  # from or to this rank
    links: dict[int, Link] = field(default_factory=dict)  # by receiver
    inlets: dict[tuple[int, str], Inlet] = field(default_factory=dict)  # by sender and backend


class LinkManager:
    """All but `drop` run on the event loop."""

    def __init__(
        self, layout: StateLayout, rank: int, backends: dict[str, Backend], broken: Callable[[LinkBroken], None]
    ) -> None:
        self._layout, self._rank, self._backends, self._broken = layout, rank, backends, broken
        self.sessions: dict[int, SessionLinks] = {}  # by session

    def open(self, order: OpenInlets, host: str) -> LinkResult:
        own = [route for route in rank_paths(order.peer, self._layout).values() if route.receiver == self._rank]
        inlets = self.sessions.setdefault(order.session, SessionLinks(order.peer, order.terms, own)).inlets
        try:
            for sender in {route.sender for route in own}:
                for name, backend in self._backends.items():
                    inlets[sender, name] = backend.open_inlet(host)
        except TransferError as error:
            return LinkResult([], Failure(503, str(error)))
        return LinkResult(
            [LinkTicket(sender, self._rank, name, inlet.ticket) for (sender, name), inlet in inlets.items()]
        )

    def keep(self, order: KeepInlets) -> None:
        inlets = self.sessions[order.session].inlets
        for unused in inlets.keys() - {(t.sender, t.backend) for t in order.tickets if t.receiver == self._rank}:
            inlets.pop(unused).close()

    async def fence(self, session: int) -> TransferResult:
        inlets = self.sessions.pop(session).inlets.values()
        await asyncio.gather(*(asyncio.wrap_future(inlet.close()) for inlet in inlets))
        return TransferResult(not any(inlet.damaged for inlet in inlets))

    async def connect(self, order: ConnectLinks) -> LinkResult:
        own = [route for route in rank_paths(self._layout, order.peer).values() if route.sender == self._rank]
        partner = self.sessions[order.session] = SessionLinks(order.peer, order.terms, own)
        used = []
        for receiver in sorted({route.receiver for route in own}):
            offered = [ticket for ticket in order.tickets if (ticket.sender, ticket.receiver) == (self._rank, receiver)]
            problems = []
            for ticket in (ticket for ticket in offered if ticket.backend in self._backends):
                try:
                    link = await _on_own_thread(partial(self._backends[ticket.backend].connect, ticket.secret))
                except TransferError as error:
                    problems.append(f"{ticket.backend}: {error}")
                else:
                    partner.links[receiver] = link
                    used.append(LinkTicket(self._rank, receiver, ticket.backend, b""))
                    break
            else:
                if problems:
                    return LinkResult([], Failure(502, f"no transfer backend connects ({'; '.join(problems)})"))
                both = f"{' or '.join(t.backend for t in offered)} on decode, {' or '.join(self._backends)} on prefill"
                return LinkResult([], Failure(409, f"they differ in --transfer-backend ({both})"))
        return LinkResult(used)

    async def watch(self, session: int) -> None:
        """Find a link that has died in silence before a request does."""
        probes: dict[Link, Future[None]] = {}
        while (partner := self.sessions.get(session)) is not None:
            for link in partner.links.values():
                if link in probes and not probes[link].done():
                    continue
                if link in probes and (error := probes[link].exception()) is not None:
                    self._broken(LinkBroken(session, f"the link failed ({error})"))
                    return
                probes[link] = link.write(Pieces.of()).landed
            await asyncio.sleep(PROBE_SECONDS)

    def drop(self, session: int) -> None:
        for link in self.sessions.pop(session).links.values():
            link.close()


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
