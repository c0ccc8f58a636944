"""Lists the hand-overs that are under way, for whoever asks why a request is waiting."""

from collections.abc import Iterable, Iterator

from pdserve.handover.protocol.receiver import Receiver
from pdserve.handover.protocol.sender import Sender
from pdserve.ipc.messages import HandoverInfo
from pdserve.state.layout import Extent


def list_handovers(sender: Sender, receiver: Receiver, replica: int, now: float) -> Iterator[HandoverInfo]:
    """Every attempt of one replica that has not ended, quarantined ones included."""
    for outgoing in sender.attempts.values():
        local = sender.requests.get(outgoing.room)
        yield HandoverInfo(
            local.request.id if local else None,
            "sending",
            outgoing.phase.name.lower(),
            now - outgoing.arrived_at,
            outgoing.session.peer,
            outgoing.room,
            outgoing.number,
            _page_counts(outgoing.granted),
            replica,
        )
    for incoming in (*receiver.rooms.values(), *receiver.quarantine):
        yield HandoverInfo(
            incoming.sequence.request.id,
            "receiving",
            incoming.phase.name.lower(),
            now - incoming.sequence.arrived_at,
            str(incoming.room.server),
            incoming.room.number,
            incoming.number,
            _page_counts(incoming.granted),
            replica,
        )


def _page_counts(extents: Iterable[Extent]) -> dict[str, int]:
    return {extent.cache_group.label: len(extent.pages) for extent in extents}
