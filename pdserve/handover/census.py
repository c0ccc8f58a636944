"""The attempts that are alive, for whoever asks why a request is waiting."""

from collections.abc import Iterable, Iterator

from pdserve.handover.receiver import Receiver
from pdserve.handover.sender import Sender
from pdserve.protocol import Handover
from pdserve.state.layout import Extent


def census(sender: Sender, receiver: Receiver, replica: int, now: float) -> Iterator[Handover]:
    for out in sender.attempts.values():
        guest, phase = sender.guests.get(out.ask.room), out.phase.name.lower()
        where = out.session.peer, out.ask.room, out.ask.attempt, _pages(out.wanted)
        yield Handover(guest.request.id if guest else None, "sending", phase, now - out.arrived, *where, replica)
    for into in (*receiver.rooms.values(), *receiver.quarantine):
        where = str(into.room.server), into.room.number, into.number, _pages(into.granted)
        request, age = into.sequence.request.id, now - into.sequence.arrived
        yield Handover(request, "receiving", into.phase.name.lower(), age, *where, replica)


def _pages(extents: Iterable[Extent]) -> dict[str, int]:
    return {extent.arena.name.lower(): len(extent.pages) for extent in extents}
