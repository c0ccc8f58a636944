"""The reference kernels of a hand-over, which also serve pools on the host and on NPUs."""

import numpy as np
import torch
from torch import Tensor

from pdserve.kernels.overflow import NARROW_KV_DTYPES, downcast
from pdserve.kernels.transfer import (
    INT8_MARGIN,
    MIN_INT8_SCALE,
    ROW_BYTES,
    ROW_WORDS,
    ChecksumSpans,
    Int64Array,
    TransferKernels,
    first_row,
    key,
)
from transfer_backends import copying

COLUMN_KEYS = key(np.arange(ROW_WORDS) + 1)
# The bytes that are handled at a time, so that the temporaries stay in the processor's cache, or stay small.
HOST_BYTES = 1 << 20
DEVICE_BYTES = 32 << 20


class TorchTransfers(TransferKernels):
    """The transfer kernels in plain torch, for any device."""

    portion_bytes = DEVICE_BYTES

    def checksum(self, memory: Tensor, spans: ChecksumSpans, total: Tensor) -> None:
        first, lead = divmod(spans.position, ROW_BYTES)
        for index, (offsets, places, lengths) in enumerate(
            copying.portions(spans.offsets, spans.lengths, self.portion_bytes)
        ):
            end = lead + int(lengths.sum())
            rows = first + index * (self.portion_bytes // ROW_BYTES) + np.arange(-(-end // ROW_BYTES))
            gathered = memory.new_empty(len(rows) * ROW_BYTES)
            gathered[:lead] = gathered[end:] = 0
            for base, keys in zip(spans.bases.tolist(), key(first_row(spans.layers)[:, None] + rows), strict=True):
                self._gather(memory, base + offsets, lengths, gathered[lead:end], places)
                self._add(gathered, keys, total)

    def pack(self, rows: Tensor, numbers: Tensor, wire: str, out: Tensor) -> None:
        rows = rows.view(torch.uint8).index_select(0, numbers.to(rows.device)).view(rows.dtype)
        out = out.view(len(numbers), -1)
        if wire != "int8":
            kind = getattr(torch, wire)
            out.view(kind).copy_(_converted(rows, kind))
            return
        rows = rows.float()
        # Rounded up, so that no value passes 127. A row that is not finite gets such a scale, and stays so.
        scales = (rows.abs().amax(-1, keepdim=True) * (INT8_MARGIN / 127)).clamp_(min=MIN_INT8_SCALE).bfloat16()
        out[..., :-2].view(torch.int8).copy_((rows / scales.float()).round_())
        out[..., -2:] = scales.view(torch.uint8)

    def unpack(self, state: Tensor, pages: Tensor, wire: str) -> None:
        index = pages.to(state.device)
        _, _, count, dim = state.shape
        width = dim + 2 if wire == "int8" else dim * getattr(torch, wire).itemsize
        for group in state.split(max(1, self.portion_bytes // (len(pages) * count * dim * state.itemsize))):
            front = group.flatten(2).view(torch.uint8)[..., : count * width]
            packed = front.index_select(1, index).view(len(group), len(pages), count, width)
            if wire == "int8":
                largest = torch.finfo(state.dtype).max
                scales = packed[..., dim:].clone(memory_format=torch.contiguous_format).view(torch.bfloat16).float()
                rows = packed[..., :dim].view(torch.int8).float() * scales
                # Rounding to int8 may carry a number that did fit a little past the largest.
                rows = rows.clamp(-largest, largest).where(rows.abs() / INT8_MARGIN <= largest, torch.nan)
            else:
                rows = packed.view(getattr(torch, wire))
            group.index_copy_(1, index, _converted(rows, state.dtype))

    def _gather(
        self, memory: Tensor, offsets: Int64Array, lengths: Int64Array, out: Tensor, places: Int64Array
    ) -> None:
        """Copies these pieces of `memory` into `out`, end to end."""
        edges = zip(offsets.tolist(), (offsets + lengths).tolist(), strict=True)
        torch.cat([memory[start:stop] for start, stop in edges], out=out)

    def _add(self, rows: Tensor, keys: Int64Array, total: Tensor) -> None:
        """Adds whole rows of the checksum, which have these keys, to `total`."""
        words = rows.view(torch.int32).view(-1, ROW_WORDS).long() & 0xFFFFFFFF
        columns, row_keys = (torch.from_numpy(numbers).to(rows.device) for numbers in (COLUMN_KEYS, keys))
        total += ((words * columns).sum(1) * row_keys).sum()


class HostTransfers(TorchTransfers):
    """The same for host memory, with a checksum that makes no call for each piece and takes one pass."""

    portion_bytes = HOST_BYTES

    def _gather(
        self, memory: Tensor, offsets: Int64Array, lengths: Int64Array, out: Tensor, places: Int64Array
    ) -> None:
        copying.copy(out.data_ptr() + places, memory.data_ptr() + offsets, lengths, read_soon=True)

    def _add(self, rows: Tensor, keys: Int64Array, total: Tensor) -> None:
        words = rows.numpy().view(np.uint32).reshape(-1, ROW_WORDS)
        total.numpy()[:] += np.einsum("rc,c->r", words, COLUMN_KEYS) @ keys


def _converted(rows: Tensor, dtype: torch.dtype) -> Tensor:
    return downcast(rows, dtype) if dtype in NARROW_KV_DTYPES else rows.to(dtype)
