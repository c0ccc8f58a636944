"""Where transfers do their work on a device: on streams of their own, which go ahead of the model's."""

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
    """On the host there is none, and work is done when its call returns."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module: Any = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
        self._stream: Any = self._module and self._module.Stream(device, priority=-1)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """For the calling thread, which stays on this device."""
        if self._device.type == "cuda":
            cuda.use(str(self._device))
        elif self._module:
            self._module.set_device(self._device)
        with self._module.stream(self._stream) if self._module else contextlib.nullcontext():
            yield

    def record_event(self) -> Wait:
        """Waits for the work so far."""
        wait: Wait = self._stream.record_event().synchronize if self._module else lambda: None
        return wait


def device_copy(pool: StatePool) -> DeviceCopy | None:
    """For the backends, compiled and ready."""
    if pool.region.kind != "cuda":
        return None
    from pdserve.kernels.cuda.transfer import copy

    stream = TransferStream(pool.device)

    def start(targets: Int64Array, sources: Int64Array, lengths: Int64Array) -> Wait:
        with stream.current():
            copy(pool.device, targets, sources, lengths)
            return stream.record_event()

    start(*np.array([[pool.region.address], [pool.region.address], [1]]))()
    return start


def warm_up(pool: StatePool) -> None:
    """Compiles and loads, on the current stream, each kernel that a hand-over with any peer can need."""
    if pool.region.kind != "cuda":
        return
    kernels, index, total = wire.kernels_for(pool), torch.tensor([0]), pool.bytes.new_zeros(1, dtype=torch.int64)
    zero = index.numpy()
    kernels.checksum(pool.bytes, ChecksumSpans(zero, zero, zero, zero + 1, 0), total)
    for number, (block, component) in enumerate(zip(pool.shards, pool.layout.components, strict=True)):
        if not component.state.recurrent:
            page = pool.bytes.new_zeros((1, 1, 1, block.row_bytes)).view(pool.component(number).dtype)
            kernels.pack(page[0, 0], index, "float8_e4m3fn", pool.bytes.new_empty(block.dim))
            if page.itemsize > 1:
                kernels.unpack(page, index, "float8_e4m3fn")
    total.item()
