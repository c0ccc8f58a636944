"""The checks of the kernels that copy, checksum, pack and unpack a GPU pool's pages for a hand-over."""

import numpy as np
import torch
from torch import Tensor

from pdserve.handover.protocol.messages import WIRE_PREFERENCE
from pdserve.kernels.reference.transfer import TorchTransfers
from pdserve.kernels.transfer import ChecksumSpans, Int64Array
from pdserve.runner.kernel_check.checker import CheckGroup, KernelChecker, checks
from pdserve.state.layout import ComponentShard
from pdserve.state.pool import StatePool

MAX_PIECE_BYTES = 200_000  # several of the kernels' tiles


class TransferChecks(CheckGroup):
    def __init__(self, checker: KernelChecker) -> None:
        from pdserve.kernels.cuda import transfer  # only a worker with GPU kernels needs Triton

        super().__init__(checker)
        self._copy = transfer.copy
        self._kernels = transfer.TritonTransfers()
        self._reference = TorchTransfers()

    def check_all(self, pool: StatePool) -> None:
        for block, component in zip(pool.shards, pool.layout.components, strict=True):
            self.copy(block.page_bytes, block.row_bytes)
            self.checksum(block.page_bytes, block.row_bytes)
            if component.state.recurrent:  # it always crosses as it is
                continue
            for wire in _wires(block):
                self.pack(block, wire)
                if wire != block.dtype:
                    self.unpack(block, wire)

    @checks("transfer.copy")
    def copy(self, page_bytes: int, row_bytes: int) -> None:
        """It gathers pieces into a staging buffer and scatters them from one, so both ends are scattered here."""
        checker = self.checker
        sources, lengths, size = _pieces(page_bytes, row_bytes)
        targets = np.cumsum(lengths + 16) - lengths
        source, actual = (checker.integers(0, 256, size, dtype=torch.uint8) for _ in range(2))
        expected = actual.clone()
        for to, start, length in zip(targets.tolist(), sources.tolist(), lengths.tolist(), strict=True):
            expected[to : to + length] = source[start : start + length]
        self._copy(checker.device, actual.data_ptr() + targets, source.data_ptr() + sources, lengths)
        checker.compare_exactly(actual, expected, f"pages of {page_bytes} bytes")

    @checks("transfer.checksum")
    def checksum(self, page_bytes: int, row_bytes: int) -> None:
        checker = self.checker
        offsets, lengths, size = _pieces(page_bytes, row_bytes)
        memory = checker.integers(0, 256, 2 * size, dtype=torch.uint8)
        spans = ChecksumSpans(np.array([0, 5]), np.array([0, size]), offsets, lengths, 3 * row_bytes)
        actual, expected = (memory.new_ones(1, dtype=torch.int64) for _ in range(2))
        self._reference.checksum(memory, spans, expected)
        self._kernels.checksum(memory, spans, actual)
        checker.compare_exactly(actual, expected, f"pages of {page_bytes} bytes")

    @checks("transfer.pack")
    def pack(self, block: ComponentShard, wire: str) -> None:
        rows = self.checker.random(2 * block.rows_per_page, block.dim, dtype=getattr(torch, block.dtype))
        numbers = torch.arange(2 * block.rows_per_page - 1, 0, -2)
        decoded = []
        for kernels in (self._kernels, self._reference):
            page = rows.new_zeros(1, 1, block.rows_per_page, block.dim, dtype=torch.float32)
            kernels.pack(rows, numbers, wire, _packed_part(page, block, wire))
            self._reference.unpack(page, torch.tensor([0]), wire)
            decoded.append(page)
        rounding = torch.bfloat16 if wire == "int8" else getattr(torch, wire)  # a tie may round either way
        self.checker.compare(decoded[0], decoded[1], f"{block.dtype} as {wire}", stored_as=rounding)

    @checks("transfer.unpack")
    def unpack(self, block: ComponentShard, wire: str) -> None:
        actual = self.checker.random(2, 2, block.rows_per_page, block.dim, dtype=getattr(torch, block.dtype))
        for page in actual[:, 1]:
            self._reference.pack(page.clone(), torch.arange(block.rows_per_page), wire, _packed_part(page, block, wire))
        expected = actual.clone()
        self._reference.unpack(expected, torch.tensor([1]), wire)
        self._kernels.unpack(actual, torch.tensor([1]), wire)
        self.checker.compare(actual, expected.float(), f"{wire} into {block.dtype}")


def _wires(block: ComponentShard) -> list[str]:
    """The types in which this pool's state may be packed, whatever the peer. float32 is never packed."""
    wires = ["int8", *WIRE_PREFERENCE[: WIRE_PREFERENCE.index(block.dtype) + 1]]
    return [wire for wire in wires if wire != "float32" and block.wire_row_bytes(wire) <= block.row_bytes]


def _pieces(page_bytes: int, row_bytes: int) -> tuple[Int64Array, Int64Array, int]:
    """The offsets and lengths of a page, a row and an unaligned piece, and the size of memory that holds them."""
    page = min(page_bytes, MAX_PIECE_BYTES)
    row = min(row_bytes, MAX_PIECE_BYTES)
    return np.array([row + 64, 0, row + 3]), np.array([page, row, 37]), page + row + 128


def _packed_part(page: Tensor, block: ComponentShard, wire: str) -> Tensor:
    """The bytes at the front of a page, where its packed rows land."""
    return page.view(torch.uint8).flatten()[: block.rows_per_page * block.wire_row_bytes(wire)]
