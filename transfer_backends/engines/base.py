"""What the backends on Mooncake and NIXL share: admission, staging and fences.

A pair keeps a connection of ours beside the engine's. It admits the peer before any address is
revealed, answers liveness probes, and tells the receiver what is in its staging buffers.

An engine is slow with many small pieces. So between two regions in host memory those are gathered into a staging
buffer, which crosses as one piece, and which the receiver scatters.

Engines cannot cancel a write, so every link and inlet has an endpoint of its own. Destroying the
sender's is what drains a failed batch, destroying the receiver's is the fence, and a frozen peer
stalls no other.
"""

import contextlib
import ipaddress
import logging
import socket
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from transfer_backends import copying, cuda
from transfer_backends.interface import (
    Addresses,
    Backend,
    Batch,
    Inlet,
    Link,
    Options,
    Pieces,
    TransferError,
    check_bounds,
)
from transfer_backends.region import Region
from transfer_backends.sockets.gate import Gate, GateTicket, dial, listen
from transfer_backends.sockets.links import AckedLink
from transfer_backends.sockets.stream import ACK, SealedStream, parse_table, table

log = logging.getLogger(__name__)

SLOTS = 4  # staging buffers of each link and inlet
SLOT_BYTES = 2 << 20
GROUP_PIECES = 1024  # in one call; Mooncake fails a longer queue, and goes on writing it
GROUP_BYTES = 64 << 20
SLOWEST = 250e3  # bytes a second. Engines report no progress within a call, so a slower link counts as stalled.
BUSY_POLL = 100e-6  # a poll that took this many seconds has itself moved bytes, and the next may too
REGISTER_SECONDS = 120.0  # pinning a large pool is slow

Poll = Callable[[], bool]
"""Whether the writes have landed. Raises TransferError if they have failed."""


class EngineEndpoint(ABC):
    """An engine, as one link or inlet sees it. One thread at a time calls it, and failures are TransferErrors."""

    @abstractmethod
    def register(self, region: Region) -> int:
        """The address by which the engine knows the region. A sender's is the region's own."""

    @abstractmethod
    def name(self) -> bytes:
        """What a peer needs in order to write to the regions registered so far."""

    @abstractmethod
    def meet(self, name: bytes) -> None:
        """Connect to the peer with this `name`."""

    @abstractmethod
    def start(self, devices: tuple[str, str], sources: Addresses, targets: Addresses, lengths: Addresses) -> Poll:
        """Begin writes to the peer that it met, from memory on the first device to memory on the second."""

    @abstractmethod
    def close(self) -> None:
        """When this returns, the engine reads no source."""


class EndpointDescriptor(msgspec.Struct, frozen=True):
    """The receiver's first message: how the sender's engine reaches its memory."""

    protocol: str
    name: bytes
    device: Annotated[str, msgspec.Meta(pattern=r"^[a-z]+(:[0-9]{1,4})?$")]
    address: Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
    slots: Annotated[int, msgspec.Meta(ge=0, lt=2**62)]  # the address of its staging buffers, or 0


class EngineBackend(Backend):
    """A backend on a transfer engine. A subclass supplies the endpoints."""

    def __init__(self, region: Region, options: Options, protocol: str, stage_below: int) -> None:
        """Pieces shorter than `stage_below` are gathered, where both regions are host memory."""
        super().__init__(region, options)
        self.protocol = protocol
        self._stage_below = stage_below
        copying.warn_if_slow()

    @abstractmethod
    def _endpoint(self, host: str, local: str, receives: bool) -> EngineEndpoint:
        """A new endpoint, for a peer that knows this process as `host` and whose connection ends at `local`."""

    def _start(self) -> None:
        """Start the gate, at the end of a subclass's `__init__`. A trial endpoint shows what would fail at pairing."""
        _enter_device(self.region)
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(listen(self.options))
            address = listener.getsockname()[0]
            local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
            with contextlib.closing(self._endpoint(local, local, True)) as endpoint:
                endpoint.register(self.region)
            stack.pop_all()
        if self.options.keys and not ipaddress.ip_address(address).is_loopback:
            log.warning("the engine's own ports do not ask for the cluster key. Keep them on a trusted network.")
        self._gate = Gate(listener, self.options.keys, self._serve, socket.SHUT_RDWR)

    def open_inlet(self, host: str) -> Inlet:
        return self._gate.open(host, self.region.nbytes)

    def connect(self, ticket: bytes) -> Link:
        peer = GateTicket.parse(ticket)
        stream = dial(peer, self.options.keys)
        try:
            with contextlib.ExitStack() as on_error:
                on_error.enter_context(stream.connection).settimeout(REGISTER_SECONDS)
                descriptor = msgspec.msgpack.decode(stream.receive(), type=EndpointDescriptor | str)
                if isinstance(descriptor, str):
                    raise TransferError(f"the receiver's engine does not start: {descriptor}")
                if descriptor.protocol != self.protocol:
                    raise TransferError(
                        f"the protocols differ: {descriptor.protocol} to receive, {self.protocol} to send"
                    )
                owned = on_error.enter_context(contextlib.ExitStack())
                endpoint, slots, _ = self._open(owned, _local_address(stream), _local_address(stream), False)
                endpoint.meet(descriptor.name)
                if (
                    slots and descriptor.slots
                ):  # first contact, so that a closed port fails the pairing and not a request
                    first = np.array([[slots.address], [descriptor.slots], [1]])
                    _wait(endpoint.start(("cpu", "cpu"), *first), self.options.timeout, lambda: None)
                on_error.pop_all()
        except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
            raise TransferError(f"cannot connect to {peer.host!r} port {peer.port}: {error}") from error
        ends = _LinkEnds(self.region, slots, descriptor, self._stage_below if slots and descriptor.slots else 0)
        return _EngineLink(ends, peer.nbytes, endpoint, owned, stream, self.options.timeout)

    def close(self) -> None:
        self._gate.close()

    def _open(
        self, stack: contextlib.ExitStack, host: str, local: str, receives: bool
    ) -> tuple[EngineEndpoint, Region | None, EndpointDescriptor]:
        """A new endpoint with its memory registered. The stack closes it before it gives the staging buffers back."""
        _enter_device(self.region)
        slots = stack.enter_context(self.options.staging(SLOTS * SLOT_BYTES)) if self.region.kind == "cpu" else None
        endpoint = stack.enter_context(contextlib.closing(self._endpoint(host, local, receives)))
        addresses = (endpoint.register(self.region), endpoint.register(slots) if slots else 0)
        return endpoint, slots, EndpointDescriptor(self.protocol, endpoint.name(), self.region.device, *addresses)

    def _serve(self, stream: SealedStream, host: str) -> None:
        """Keep an endpoint for one sender, and answer its tables, until the connection ends."""
        with contextlib.ExitStack() as stack:
            try:
                _, slots, descriptor = self._open(stack, host, _local_address(stream), True)
            except (OSError, TransferError) as error:
                stream.send(msgspec.msgpack.encode(str(error)))
                raise
            stream.send(msgspec.msgpack.encode(descriptor))
            while True:
                self._scatter(slots, *parse_table(stream.receive()))
                stream.send(ACK)

    def _scatter(self, slots: Region | None, slot: int, offsets: Addresses, lengths: Addresses) -> None:
        """Copy the pieces that a table names from a staging buffer to the region."""
        if len(lengths):
            check_bounds(offsets, lengths, self.region.nbytes)
            if slots is None or not 0 <= slot < SLOTS or max(lengths.max(), lengths.sum()) > SLOT_BYTES:
                raise TransferError("the pieces do not fit a staging slot")
            copying.copy(
                self.region.address + offsets, _packed_addresses(slots, slot, lengths), lengths, read_soon=False
            )


class _LinkEnds(NamedTuple):
    """The memory at both ends of a link."""

    region: Region
    slots: Region | None
    peer: EndpointDescriptor
    stage_below: int


class _BatchInFlight(NamedTuple):
    """A group of pieces that the engine is moving."""

    poll: Poll
    nbytes: int
    table: bytes  # to send once the engine is done
    acknowledged: Future[None]


class _EngineLink(AckedLink):
    def __init__(
        self,
        ends: _LinkEnds,
        peer_bytes: int,
        endpoint: EngineEndpoint,
        owned: contextlib.ExitStack,
        stream: SealedStream,
        timeout: float,
    ) -> None:
        self._ends = ends
        self._endpoint = endpoint
        self._owned = owned  # closing it destroys the endpoint, and gives the staging buffers back
        # The buffers in their order of use, each with the future of the ACK which says that the peer has emptied it.
        self._buffer_queue: deque[tuple[int, Future[None] | None]] = deque((slot, None) for slot in range(SLOTS))
        super().__init__(ends.region.nbytes, peer_bytes, stream, timeout)

    def _send(self, pieces: Pieces, batch: Batch) -> None:
        _enter_device(self._ends.region)
        short = pieces.length < self._ends.stage_below
        direct = _groups(Pieces(*(column[~short] for column in pieces)), GROUP_BYTES, GROUP_PIECES)
        staged = _groups(Pieces(*(column[short] for column in pieces)), SLOT_BYTES - self._ends.stage_below, SLOT_BYTES)
        work = [*((self._write, group) for group in direct), *((self._stage, group) for group in staged)]
        in_flight = None if work else _BatchInFlight(lambda: True, 0, NO_PIECES, batch.landed)
        for index, (begin, group) in enumerate(work, 1):
            # The next group is gathered while the engine moves this one. Answers come in order, so the last is enough.
            following = begin(group, batch.landed if index == len(work) else Future())
            self._finish(in_flight)
            in_flight = following
        self._finish(in_flight)

    def _write(self, pieces: Pieces, acknowledged: Future[None]) -> _BatchInFlight:
        """Start a group of pieces straight from region to region."""
        region, _, peer, _ = self._ends
        sources = region.address + pieces.source
        targets = peer.address + pieces.destination
        poll = self._endpoint.start((region.device, peer.device), sources, targets, pieces.length)
        return _BatchInFlight(poll, pieces.nbytes, NO_PIECES, acknowledged)

    def _stage(self, pieces: Pieces, acknowledged: Future[None]) -> _BatchInFlight:
        """Gather a group of pieces in the next staging buffer, once that is free, and start it as one piece."""
        region, slots, peer, _ = self._ends
        assert slots is not None
        slot, emptied = self._buffer_queue.popleft()
        if emptied is not None:
            emptied.result()
        self._buffer_queue.append((slot, acknowledged))
        copying.copy(
            _packed_addresses(slots, slot, pieces.length), region.address + pieces.source, pieces.length, read_soon=True
        )
        block = np.array([[slots.address + slot * SLOT_BYTES], [peer.slots + slot * SLOT_BYTES], [pieces.nbytes]])
        poll = self._endpoint.start(("cpu", "cpu"), *block)
        return _BatchInFlight(poll, pieces.nbytes, table(slot, pieces.destination, pieces.length), acknowledged)

    def _finish(self, group: _BatchInFlight | None) -> None:
        """Wait for the engine, and then send the group's table, which the receiver answers."""
        if group is not None:
            _wait(group.poll, self._timeout + group.nbytes / SLOWEST, self._raise_if_ended)
            self._expected.put(group.acknowledged)
            self._stream.send(group.table)

    def _release(self) -> None:
        self._owned.close()
        super()._release()


NO_PIECES = table(0, *Pieces.of()[1:])


def _enter_device(region: Region) -> None:
    """Give this thread the context of the region's GPU, in which engines register and copy. A new thread has none."""
    if region.kind == "cuda":
        cuda.use(region.device)


def _groups(pieces: Pieces, nbytes: int, count: int) -> Iterator[Pieces]:
    """Cut pieces into groups of at most `count`, which all begin within `nbytes` of their group's first."""
    starts = np.cumsum(pieces.length) - pieces.length
    index = 0
    while index < len(starts):
        stop = min(index + count, int(starts.searchsorted(starts[index] + nbytes)))
        yield Pieces(*(column[index:stop] for column in pieces))
        index = stop


def _packed_addresses(slots: Region, slot: int, lengths: Addresses) -> Addresses:
    """Where pieces lie when they are laid end to end in a staging buffer."""
    return slots.address + slot * SLOT_BYTES + np.cumsum(lengths) - lengths


def _wait(poll: Poll, seconds: float, raise_if_ended: Callable[[], None]) -> None:
    """Poll until the writes have landed, for at most `seconds`.

    An engine would wait by spinning, on a core that the model needs. This sleeps, for an eighth of the time since the
    last progress.
    """
    began = polled = progressed = time.monotonic()
    while not poll():
        raise_if_ended()
        if (now := time.monotonic()) - began > seconds:
            raise TransferError(f"no progress on the link for {seconds:.3g} s")
        if now - polled > BUSY_POLL:
            progressed = now
        else:
            time.sleep(min(0.002, 0.00005 + (now - progressed) / 8))
        polled = time.monotonic()


def _local_address(stream: SealedStream) -> str:
    return str(stream.connection.getsockname()[0]).removeprefix("::ffff:")
