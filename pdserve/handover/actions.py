"""What the hand-over's state machines ask of the outside world."""

from dataclasses import dataclass
from typing import NamedTuple

from pdserve.handover.messages import Part, ToReceiver, ToSender
from pdserve.request import Address, Failed, Output
from pdserve.state.layout import Layout


@dataclass(eq=False)
class Session:
    """One pairing of two incarnations. It is never resumed: a new connection is a new session."""

    peer: str  # for people to read
    incarnation: str
    layout: Layout
    backend: str
    open: bool = True
    wire: str | None = None  # the type that state is packed in; None where it crosses as both pools hold it
    verify: str = "full"


class Placement(NamedTuple):
    """Where a request's tokens lie in a pool, from token `first` on. `first` is at a page's edge."""

    layout: Layout
    pages: list[int]
    first: int = 0


@dataclass(frozen=True)
class Pair:
    address: Address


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
    """Move a range of one component's tokens. It is answered once, when it has drained."""

    session: Session
    attempt: int
    component: int
    source: Placement
    destination: Placement
    start: int
    stop: int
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
    destination: Placement
    parts: list[Part]


Action = Pair | Send | Close | Write | Abandon | Verify | Output | Failed
