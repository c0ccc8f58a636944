"""What a backend implements.

The receiver opens an `Inlet` for one peer and sends it the inlet's ticket. With the ticket, the
sender connects a `Link` and writes batches. Futures complete on the backend's threads.
"""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from transfer_backends.region import Region


class TransferError(Exception):
    """A backend cannot start, reach a peer or finish a write."""


class Pieces(NamedTuple):
    """Byte offsets into the sender's region and the receiver's, and lengths."""

    source: NDArray[np.int64]
    destination: NDArray[np.int64]
    length: NDArray[np.int64]

    @property
    def nbytes(self) -> int:
        return int(self.length.sum())


def check_bounds(offsets: NDArray[np.int64], lengths: NDArray[np.int64], nbytes: int) -> None:
    if ((offsets < 0) | (lengths <= 0) | (lengths > nbytes) | (offsets > nbytes - lengths)).any():
        raise TransferError(f"a piece is empty or lies outside the region of {nbytes} bytes")


@dataclass(frozen=True)
class Batch:
    """Writes in flight. A failed batch may still be moving bytes, so draining is reported apart."""

    landed: Future[None] = field(default_factory=Future)
    """Done once the receiver can read every byte, or failed with a TransferError."""

    drained: Future[None] = field(default_factory=Future)
    """Done once the source will not be read again. After a failure, only a fence frees the destination."""


@dataclass(frozen=True)
class Options:
    host: str = "127.0.0.1"  # where to listen, for backends that do
    port: int = 0
    timeout: float = 30.0  # seconds without progress after which a batch fails


class Link(ABC):
    @abstractmethod
    def write(self, pieces: Pieces) -> Batch:
        """Start a batch, without waiting for the peer. One with no pieces checks that the link is alive."""

    @abstractmethod
    def close(self) -> None:
        """Fail the batches that have not landed, without waiting. They still report when they have drained."""


class Inlet(ABC):
    ticket: bytes
    """A secret that lets one link write."""

    @abstractmethod
    def close(self) -> Future[None]:
        """Start a fence. The future is done once it is certain that nothing more can land through this inlet."""


class Backend(ABC):
    moves_bytes: ClassVar[bool] = True

    def __init__(self, region: Region, options: Options) -> None:
        self.region = region
        self.options = options

    @abstractmethod
    def open_inlet(self, host: str) -> Inlet:
        """Let one peer write to the region. `host` is the address at which that peer reaches this process."""

    @abstractmethod
    def connect(self, ticket: bytes) -> Link:
        """Reach the inlet that issued the ticket, or raise TransferError. May block for a few seconds."""

    @abstractmethod
    def close(self) -> None:
        """Stop accepting links."""
