"""What the hand-over's state machines ask of the outside world."""

from dataclasses import dataclass

from pdserve.handover.messages import Part, ToReceiver, ToSender
from pdserve.request import News, Room
from pdserve.state.layout import Extent, Layout


@dataclass(eq=False)
class Session:
    """One pairing of a replica of each of two incarnations. It is never resumed: a new connection is a new session."""

    peer: str  # for people to read
    incarnation: str
    layout: Layout
    backend: str
    number: int = 0  # by which this worker's ranks know it
    open: bool = True
    replica: int = 0  # of the sender's `replicas`
    replicas: int = 1

    def serves(self, room: int) -> bool:
        return room % self.replicas == self.replica


@dataclass(frozen=True)
class Pair:
    """Open a session that serves this room."""

    room: Room


@dataclass(frozen=True)
class Send:
    session: Session
    message: ToSender | ToReceiver


@dataclass(frozen=True)
class Close:
    session: Session
    reason: str


@dataclass(eq=False)
class Write:
    """Move a range of one arena's tokens, from every rank. It is answered once, when all of it has drained."""

    session: Session
    attempt: int
    source: Extent
    destination: Extent
    ready: bool  # otherwise the coming step computes it, layer by layer


@dataclass(frozen=True)
class Abandon:
    """Start no more of a write."""

    write: Write


@dataclass(eq=False)
class Verify:
    """Hash these parts where they landed."""

    session: Session
    attempt: int
    granted: list[Extent]
    parts: list[Part]
    last: bool  # after the commit. It holds the granted pages, and may write to them; the others only read.


Action = Pair | Send | Close | Write | Abandon | Verify | News
