"""What `pdserve doctor --peer` and a worker say to each other, to measure the link between their machines."""

import msgspec

SCRATCH_BYTES = 64 << 20  # of the doctor's, for the worker to write to


class LinkProbeOffer(msgspec.Struct, frozen=True, tag=True):
    """The worker's first message."""

    role: str
    backends: list[str]
    protocol: str | None
    token_bytes: int  # of its model's state


class LinkProbeTickets(msgspec.Struct, frozen=True, tag=True):
    tickets: dict[str, bytes]


class LinkProbeResult(msgspec.Struct, frozen=True, tag=True):
    """One for each ticket, in order. The pieces were written with a gap of their own size between them."""

    problem: str | None = None
    bytes_per_second: float = 0.0
    round_trip: float = 0.0  # seconds until one byte is known to have landed
    piece_bytes: int = 0
    pieces: int = 0
    checksum: int = 0  # of the pieces in order
