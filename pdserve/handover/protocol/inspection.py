"""The attempts that are alive, for whoever asks why a request is waiting."""

from collections.abc import Iterable, Iterator

from pdserve.handover.protocol.receiver import Receiver
from pdserve.handover.protocol.sender import Sender
from pdserve.ipc.messages import HandoverInfo
from pdserve.state.layout import Extent


def list_handovers(sender: Sender, receiver: Receiver, replica: int, now: float) -> Iterator[HandoverInfo]:
    for out in sender.attempts.values():
        guest, phase = sender.requests.get(out.ask.room), out.phase.name.lower()
        where = out.session.peer, out.ask.room, out.ask.attempt, _pages(out.wanted)
        yield HandoverInfo(guest.request.id if guest else None, "sending", phase, now - out.arrived, *where, replica)
    for into in (*receiver.rooms.values(), *receiver.quarantine):
        where = str(into.room.server), into.room.number, into.number, _pages(into.granted)
        request, age = into.sequence.request.id, now - into.sequence.arrived_at
        yield HandoverInfo(request, "receiving", into.phase.name.lower(), age, *where, replica)


def _pages(extents: Iterable[Extent]) -> dict[str, int]:
    return {extent.cache_group.label: len(extent.pages) for extent in extents}
