"""What a backend implements.

The receiver opens an `Inlet` for one peer and sends it the inlet's ticket. With the ticket, the sender connects a
`Link` and writes batches of `Pieces`. A batch has *landed* once the receiver can read it, and has *drained* once the
sender may reuse its source. Closing an inlet is a *fence*: once that is done, no write can land through it. Futures
complete on the backend's threads.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from transfer_backends.region import Region

Addresses = NDArray[np.int64]
Wait = Callable[[], None]
"""Blocks until work that was started on a device is done."""

DeviceCopy = Callable[[Addresses, Addresses, Addresses], Wait]
"""Starts copies to targets from sources, of these lengths, on the region's GPU. Any thread may call it."""


class TransferError(Exception):
    """A backend cannot start, reach a peer or finish a write."""


class Pieces(NamedTuple):
    """Contiguous copies: byte offsets into each side's region, and lengths. They may land in any order."""

    source: NDArray[np.int64]
    destination: NDArray[np.int64]
    length: NDArray[np.int64]

    @classmethod
    def of(cls, *triples: tuple[int, int, int]) -> Self:
        """Pieces from triples of a source, a destination and a length."""
        return cls(*np.array(triples, dtype=np.int64).reshape(-1, 3).T)

    @property
    def nbytes(self) -> int:
        return int(self.length.sum())


def check_bounds(offsets: NDArray[np.int64], lengths: NDArray[np.int64], nbytes: int) -> None:
    """Raise TransferError unless every piece has a length and lies within a region of `nbytes`."""
    if ((offsets < 0) | (lengths <= 0) | (lengths > nbytes) | (offsets > nbytes - lengths)).any():
        raise TransferError(f"a piece is empty or lies outside the region of {nbytes} bytes")


@dataclass(frozen=True)
class Batch:
    """Writes in flight. A failed batch may still be moving bytes, so draining is reported apart."""

    landed: Future[None] = field(default_factory=Future)
    """Done once the receiver can read every byte, or failed with a TransferError."""

    drained: Future[None] = field(default_factory=Future)
    """Done once the source will not be read again. After a failure, only a fence frees the destination."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a backend is to run, and the services that its host process offers it."""

    host: str = "127.0.0.1"  # where to listen, for backends that do
    port: int = 0
    timeout: float = 30.0  # seconds without progress after which a batch fails
    keys: tuple[bytes, ...] = field(default=(), repr=False)  # the cluster's; a peer must hold one of them
    protocol: str | None = None  # one of the backend's `protocols`; None leaves the choice to it
    ib_device: str | None = None  # names with commas between, or a JSON object from rank to such names
    ib_traffic_class: int | None = None
    rank: int = 0  # among the `ranks` processes of this worker on this machine
    ranks: int = 1
    role: Literal["sender", "receiver"] | None = None  # for engines that cannot be both

    staging: Callable[[int], AbstractContextManager[Region]] = lambda nbytes: nullcontext(Region(nbytes))
    """Lends host memory to one link or inlet, which keeps it until nothing can read or write it any more."""

    device_copy: DeviceCopy | None = None
    """Copies many pieces in one launch. Without it, the driver is called for each."""

    start_collectives: Callable[[], None] = lambda: None
    """Starts the collective library on every rank, for engines that must come after it."""


class Link(ABC):
    """The sender's end of a connection to one inlet."""

    @abstractmethod
    def write(self, pieces: Pieces) -> Batch:
        """Start a batch, without waiting for the peer. One with no pieces checks that the link is alive."""

    @abstractmethod
    def close(self) -> None:
        """Fail the batches that have not landed, without waiting. They still report when they have drained."""


class Inlet(ABC):
    """The receiver's end: a permission for one link to write to its region."""

    ticket: bytes
    """A secret that lets one link write."""

    damaged = False
    """Whether it ended because something other than state arrived with a wrong checksum."""

    @abstractmethod
    def close(self) -> Future[None]:
        """Start a fence. The future is done once it is certain that nothing more can land through this inlet."""


class Backend(ABC):
    """One way of moving bytes, started on one region. It can have any number of links and inlets."""

    moves_bytes: ClassVar[bool] = True
    both_ways: ClassVar[bool] = True  # it can send and receive in one process, whatever `Options.role` says
    protocols: ClassVar[tuple[str, ...]] = ()  # what `Options.protocol` may be
    devices: ClassVar[tuple[str, ...]] = ("cpu",)  # the kinds of memory that it can register

    def __init__(self, region: Region, options: Options) -> None:
        if region.kind not in self.devices:
            raise TransferError(f"it moves {' and '.join(self.devices)} memory, and the region is on {region.device}")
        self.check(options)
        self.region = region
        self.options = options

    @classmethod
    def check(cls, options: Options) -> str:
        """Describe how it would run here. If it cannot, raise TransferError with the cause and what to install."""
        if options.protocol not in (None, *cls.protocols):
            alternatives = f", only {' and '.join(cls.protocols)}" if cls.protocols else ""
            raise TransferError(f"it has no protocol {options.protocol!r}{alternatives}")
        if "rdma" not in cls.protocols and (options.ib_device or options.ib_traffic_class is not None):
            raise TransferError("it does not use RDMA devices or traffic classes")
        return "ready"

    @abstractmethod
    def open_inlet(self, host: str) -> Inlet:
        """Let one peer write to the region. `host` is the address at which that peer reaches this process."""

    @abstractmethod
    def connect(self, ticket: bytes) -> Link:
        """Reach the inlet that issued the ticket, or raise TransferError. May block for a few seconds."""

    @abstractmethod
    def close(self) -> None:
        """Stop accepting links."""
