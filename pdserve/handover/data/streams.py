"""The device streams on which transfers do their work. They have a higher priority than the model's stream."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pdserve.handover.data import wire
from pdserve.kernels.transfer import ChecksumSpans, Int64Array
from pdserve.state.pool import StatePool
from transfer_backends import cuda
from transfer_backends.interface import DeviceCopy, Wait


class TransferStream:
    """A high-priority stream on a device. On the host it does nothing, since work is done when its call returns."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._device_module: Any = None  # such as torch.cuda
        self._stream: Any = None
        if device.type not in ("cpu", "meta"):
            self._device_module = torch.get_device_module(device)
            self._stream = self._device_module.Stream(device, priority=-1)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make it the calling thread's current stream. The thread stays on its device afterwards."""
        if self._device_module is None:
            yield
            return
        if self._device.type == "cuda":
            cuda.use(str(self._device))
        else:
            self._device_module.set_device(self._device)
        with self._device_module.stream(self._stream):
            yield

    def record_event(self) -> Wait:
        """A function that waits for the work that is on the stream by now."""
        if self._device_module is None:
            return lambda: None
        wait: Wait = self._stream.record_event().synchronize
        return wait

    def synchronize(self) -> None:
        """Wait for the work that is on the stream."""
        wait = self.record_event()
        wait()


def device_copy(pool: StatePool) -> DeviceCopy | None:
    """The function with which backends copy many pieces on a pool's GPU in one launch. It is already compiled."""
    if pool.region.kind != "cuda":
        return None
    from pdserve.kernels.cuda.transfer import copy

    stream = TransferStream(pool.device)

    def start_copy(targets: Int64Array, sources: Int64Array, lengths: Int64Array) -> Wait:
        with stream.current():
            copy(pool.device, targets, sources, lengths)
            return stream.record_event()

    # Copying one byte onto itself compiles the kernel.
    address = np.array([pool.region.address])
    wait = start_copy(address, address, np.array([1]))
    wait()
    return start_copy


def warm_up(pool: StatePool) -> None:
    """Compile and load, on the current stream, each kernel that a hand-over with any peer can need."""
    if pool.region.kind != "cuda":
        return
    kernels = wire.kernels_for(pool)
    first = torch.tensor([0])
    zero = first.numpy()
    total = pool.bytes.new_zeros(1, dtype=torch.int64)
    kernels.checksum(pool.bytes, ChecksumSpans(zero, zero, zero, zero + 1, 0), total)
    for index, component in enumerate(pool.layout.components):
        if component.state.recurrent:  # it is never packed
            continue
        shard = pool.shards[index]
        one_row = pool.bytes.new_zeros((1, 1, 1, shard.row_bytes)).view(pool.component(index).dtype)
        kernels.pack(one_row[0, 0], first, "float8_e4m3fn", pool.bytes.new_empty(shard.dim))
        if one_row.itemsize > 1:
            kernels.unpack(one_row, first, "float8_e4m3fn")
    total.item()  # waits for them all
