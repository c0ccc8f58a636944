"""The way between GPU memory and a socket: two slots of pinned memory, one on the wire while the other is copied."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

from transfer_backends import cuda
from transfer_backends.copying import portions
from transfer_backends.interface import Addresses, DeviceCopy, Options, Wait
from transfer_backends.region import Region

SLOT_BYTES = 4 << 20

Move = Callable[[int, int], None]
"""Sends or receives so many bytes at this address of the host."""


class Slots:
    """No copy is in flight once a method has returned or raised."""

    def __init__(self, region: Region, copy: DeviceCopy, on_host: int, on_device: int) -> None:
        self._region, self._copy, self._on_host, self._on_device = region, copy, on_host, on_device

    def gather(self, offsets: Addresses, lengths: Addresses, send: Move) -> None:
        full: tuple[int, int] | None = None
        for slot, addresses, places, sizes in self._turns(offsets, lengths):
            wait = self._copy(self._on_device + slot + places, addresses, sizes)
            try:
                if full is not None:
                    send(*full)
            finally:
                wait()
            full = self._on_host + slot, int(sizes.sum())
        if full is not None:
            send(*full)

    def scatter(self, offsets: Addresses, lengths: Addresses, receive: Move) -> None:
        wait: Wait | None = None
        for slot, addresses, places, sizes in self._turns(offsets, lengths):
            try:
                receive(self._on_host + slot, int(sizes.sum()))
            finally:
                if wait is not None:
                    wait()
            wait = self._copy(addresses, self._on_device + slot + places, sizes)
        if wait is not None:
            wait()

    def _turns(self, offsets: Addresses, lengths: Addresses) -> Iterator[tuple[int, Addresses, Addresses, Addresses]]:
        cut = portions(self._region.address + offsets, lengths, SLOT_BYTES)
        return ((slot, *portion) for slot, portion in zip(itertools.cycle((0, SLOT_BYTES)), cut))


@contextlib.contextmanager
def slots_for(region: Region, options: Options) -> Iterator[Slots | None]:
    """None for host memory, which a socket reads and writes by itself."""
    if region.kind == "cpu":
        yield None
        return
    copy = options.device_copy or functools.partial(cuda.copy, region.device)
    with options.staging(2 * SLOT_BYTES) as host, cuda.pinned(host, region.device) as on_device:
        yield Slots(region, copy, host.address, on_device)
