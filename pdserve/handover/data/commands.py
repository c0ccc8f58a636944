"""The commands by which a leader has its ranks carry out a hand-over, and their replies.

All the ranks of a replica get the same commands in the same order. `session` is the number that the leader has given to
a session. On the receiver, a session's life is OpenInlets, KeepInlets, any VerifyChecksums, and FenceSession. On the
sender it is ConnectLinks, any StartWrite and AbandonWrite, and DropLinks.
"""

import msgspec

from pdserve.errors import Failure
from pdserve.handover.protocol.messages import LandedRange, LinkTicket, TransferTerms
from pdserve.state.layout import Extent, StateLayout

# To a receiver's ranks.


class OpenInlets(msgspec.Struct, frozen=True, tag=True):
    """Open an inlet in every backend for each of the sender's ranks that will write here. Replies with a LinkResult."""

    session: int
    peer: StateLayout
    terms: TransferTerms
    host: str  # the address at which the sender reaches node 0


class KeepInlets(msgspec.Struct, frozen=True, tag=True):
    """Close all of a session's inlets but those of these tickets, which the sender has used."""

    session: int
    tickets: list[LinkTicket]


class VerifyChecksums(msgspec.Struct, frozen=True, tag=True):
    """Compare the checksums of landed ranges with the granted pages. Replies with a TransferResult."""

    session: int
    granted: list[Extent]
    ranges: list[LandedRange]
    last: bool = True  # it follows the commit, so state that crossed in another type is then unpacked in place


class FenceSession(msgspec.Struct, frozen=True, tag=True):
    """Close a session's inlets. Replies with a TransferResult once nothing more can land through them."""

    session: int


# To a sender's ranks.


class ConnectLinks(msgspec.Struct, frozen=True, tag=True):
    """Connect to each receiving rank, with the first of its tickets that works. Replies with a LinkResult."""

    session: int
    peer: StateLayout
    terms: TransferTerms
    tickets: list[LinkTicket]


class StartWrite(msgspec.Struct, frozen=True, tag=True):
    """Write a range of tokens to the receiver's pages. Replies with a TransferResult once it has drained."""

    write_id: int
    session: int
    source: Extent
    destination: Extent
    already_computed: bool  # otherwise the next step computes the source, and it is sent layer by layer


class AbandonWrite(msgspec.Struct, frozen=True, tag=True):
    """Start no more of a write. Its StartWrite still gets a reply."""

    write_id: int


class DropLinks(msgspec.Struct, frozen=True, tag=True):
    """Close a session's links."""

    session: int


# From ranks.


class LinkResult(msgspec.Struct, frozen=True, tag=True):
    """The tickets that a rank has issued or used, or why it could not."""

    tickets: list[LinkTicket]
    failure: Failure | None = None


class TransferResult(msgspec.Struct, frozen=True, tag=True):
    """How a write, a verification or a fence has ended on one rank."""

    intact: bool = True  # all of the write has landed; the checksums match; nothing damaged came before the fence
    nbytes: int = 0  # on the wire
    ranges: list[LandedRange] = []  # that a write has sent
    seconds: float = 0.0  # for which some batch of a write was in flight


class LinkBroken(msgspec.Struct, frozen=True, tag=True):
    """A link has failed. A rank sends this unasked, before the reply of any write that failed with the link."""

    session: int
    reason: str
