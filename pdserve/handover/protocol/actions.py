"""The actions that the sender's and the receiver's state machines emit, for the engine to carry out."""

from dataclasses import dataclass

from pdserve.handover.protocol.messages import LandedRange, ToReceiver, ToSender
from pdserve.ipc.request import EngineOutput, Room
from pdserve.state.layout import Extent, StateLayout


@dataclass(eq=False)
class Session:
    """One pairing of a replica of this worker with a replica of another. The fields describe that peer.

    A session is never resumed: a new connection is a new session.
    """

    peer: str  # its name in messages for people
    incarnation: str
    layout: StateLayout
    backend: str  # the transfer backends in use, joined by "+"
    number: int = 0  # by which this worker's ranks know the session
    is_open: bool = True
    replica: int = 0  # on a receiver: which of the sender's replicas it is with
    num_replicas: int = 1

    def serves(self, room: int) -> bool:
        """Whether this room belongs to the sender's replica at the other end."""
        return room % self.num_replicas == self.replica


# For the control plane.


@dataclass(frozen=True)
class PairAction:
    """Open a session that serves this room. Answered by `Receiver.on_paired` or `on_pairing_failed`."""

    room: Room


@dataclass(frozen=True)
class SendAction:
    """Send a message to the peer."""

    session: Session
    message: ToSender | ToReceiver


@dataclass(frozen=True)
class CloseAction:
    """End a session. Answered by `on_session_lost`."""

    session: Session
    reason: str


# For the data plane.


@dataclass(eq=False)
class WriteAction:
    """Write a range of one cache group's tokens to the receiver, from every rank.

    It is answered once, by `Sender.on_write_drained`, when no rank reads the source any more.
    """

    session: Session
    attempt: int
    source: Extent
    destination: Extent
    already_computed: bool  # otherwise the coming step computes the source, and it is sent layer by layer


@dataclass(frozen=True)
class AbandonAction:
    """Start no more of a write. The write is still answered."""

    write: WriteAction


@dataclass(eq=False)
class VerifyAction:
    """Compare the checksums of these ranges with the pages that they landed in. Answered by `Receiver.on_verified`."""

    session: Session
    attempt: int
    granted: list[Extent]
    ranges: list[LandedRange]
    last: bool  # it follows the commit: it holds the granted pages, and may unpack them in place; the others only read


Action = PairAction | SendAction | CloseAction | WriteAction | AbandonAction | VerifyAction | EngineOutput
