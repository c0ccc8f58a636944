"""Double buffering between GPU memory and a socket: one pinned buffer is on the wire while the other is copied."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

from transfer_backends import cuda
from transfer_backends.copying import portions
from transfer_backends.interface import Addresses, DeviceCopy, Options, Wait
from transfer_backends.region import Region

SLOT_BYTES = 4 << 20

SocketIO = Callable[[int, int], None]
"""Sends or receives so many bytes at this address of the host."""


class Slots:
    """Two pinned staging buffers for a region on a GPU. No copy is in flight once a method has returned or raised."""

    def __init__(self, region: Region, copy: DeviceCopy, on_host: int, on_device: int) -> None:
        """`on_host` and `on_device` are the addresses at which the host and the GPU see the two buffers."""
        self._region = region
        self._copy = copy
        self._on_host = on_host
        self._on_device = on_device

    def gather(self, offsets: Addresses, lengths: Addresses, send: SocketIO) -> None:
        """Copy these pieces of the region to the buffers, and `send` each buffer while the other is filled."""
        full: tuple[int, int] | None = None  # the address and size of a buffer that is ready to be sent
        for buffer, addresses, places, sizes in self._portions_by_buffer(offsets, lengths):
            wait = self._copy(self._on_device + buffer + places, addresses, sizes)
            try:
                if full is not None:
                    send(*full)
            finally:
                wait()
            full = self._on_host + buffer, int(sizes.sum())
        if full is not None:
            send(*full)

    def scatter(self, offsets: Addresses, lengths: Addresses, receive: SocketIO) -> None:
        """`receive` into the buffers, and copy each to these pieces of the region while the other is filled."""
        wait: Wait | None = None
        for buffer, addresses, places, sizes in self._portions_by_buffer(offsets, lengths):
            try:
                receive(self._on_host + buffer, int(sizes.sum()))
            finally:
                if wait is not None:
                    wait()
            wait = self._copy(addresses, self._on_device + buffer + places, sizes)
        if wait is not None:
            wait()

    def _portions_by_buffer(
        self, offsets: Addresses, lengths: Addresses
    ) -> Iterator[tuple[int, Addresses, Addresses, Addresses]]:
        """The portions of these pieces, each after the offset of the buffer that it goes through."""
        cut = portions(self._region.address + offsets, lengths, SLOT_BYTES)
        return ((buffer, *portion) for buffer, portion in zip(itertools.cycle((0, SLOT_BYTES)), cut))


@contextlib.contextmanager
def slots_for(region: Region, options: Options) -> Iterator[Slots | None]:
    """Lend staging buffers for a region, or None for host memory, which a socket reads and writes by itself."""
    if region.kind == "cpu":
        yield None
        return
    copy = options.device_copy or functools.partial(cuda.copy, region.device)
    with options.staging(2 * SLOT_BYTES) as host, cuda.pinned(host, region.device) as on_device:
        yield Slots(region, copy, host.address, on_device)
