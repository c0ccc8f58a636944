"""What the hand-over's state machines ask of the outside world."""

from dataclasses import dataclass

from pdserve.handover.protocol.messages import LandedRange, ToReceiver, ToSender
from pdserve.ipc.request import EngineOutput, Room
from pdserve.state.layout import Extent, StateLayout


@dataclass(eq=False)
class Session:
    """One pairing of a replica of each of two incarnations. It is never resumed: a new connection is a new session."""

    peer: str  # for people to read
    incarnation: str
    layout: StateLayout
    backend: str
    number: int = 0  # by which this worker's ranks know it
    is_open: bool = True
    replica: int = 0  # of the sender's `replicas`
    num_replicas: int = 1

    def serves(self, room: int) -> bool:
        return room % self.num_replicas == self.replica


@dataclass(frozen=True)
class PairAction:
    """Open a session that serves this room."""

    room: Room


@dataclass(frozen=True)
class SendAction:
    session: Session
    message: ToSender | ToReceiver


@dataclass(frozen=True)
class CloseAction:
    session: Session
    reason: str


@dataclass(eq=False)
class WriteAction:
    """Move a range of one arena's tokens, from every rank. It is answered once, when all of it has drained."""

    session: Session
    attempt: int
    source: Extent
    destination: Extent
    ready: bool  # otherwise the coming step computes it, layer by layer


@dataclass(frozen=True)
class AbandonAction:
    """Start no more of a write."""

    write: WriteAction


@dataclass(eq=False)
class VerifyAction:
    """Hash these parts where they landed."""

    session: Session
    attempt: int
    granted: list[Extent]
    ranges: list[LandedRange]
    last: bool  # after the commit. It holds the granted pages, and may write to them; the others only read.


Action = PairAction | SendAction | CloseAction | WriteAction | AbandonAction | VerifyAction | EngineOutput
