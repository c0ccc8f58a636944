"""What `pdserve doctor --peer` and a worker say to each other: an offer, tickets, and then a result for each ticket."""

import msgspec

SCRATCH_BYTES = 64 << 20
"""The size of the doctor's memory that the worker writes to."""


class LinkProbeOffer(msgspec.Struct, frozen=True, tag=True):
    """The worker's first message: what it can measure."""

    role: str
    backends: list[str]
    protocol: str | None  # its --transfer-protocol
    token_bytes: int  # the KV cache of one token of its model


class LinkProbeTickets(msgspec.Struct, frozen=True, tag=True):
    """The doctor's answer: a ticket to its memory for each backend that is to be measured."""

    tickets: dict[str, bytes]


class LinkProbeResult(msgspec.Struct, frozen=True, tag=True):
    """What the worker has measured with one ticket. It wrote pieces with a gap of their own size between them."""

    problem: str | None = None
    bytes_per_second: float = 0.0
    round_trip: float = 0.0  # seconds until one byte is known to have landed
    piece_bytes: int = 0
    pieces: int = 0  # how many of them the doctor's memory holds
    checksum: int = 0  # of those pieces in order
