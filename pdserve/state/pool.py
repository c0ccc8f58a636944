"""A rank's state: one region that transfer backends write to, seen as tensors."""

import torch
from torch import Tensor

from pdserve.state.layout import BUFFERS, Arena, Layout, State
from transfer_backends import Region

HOST = torch.device("cpu")


class Pool:
    def __init__(self, layout: Layout, rank: int = 0, *, buffers: bool = False, device: torch.device = HOST) -> None:
        self.layout, self.rank, self.blocks = layout, rank, layout.blocks[rank]
        nbytes = layout.buffer_offset(rank, BUFFERS) if buffers else max(1, layout.nbytes(rank))
        if device == HOST:
            self.region = Region(nbytes)
            self.bytes = torch.frombuffer(self.region.memory, dtype=torch.uint8)
        else:
            self.bytes = torch.zeros(nbytes, dtype=torch.uint8, device=device)
            self.region = Region.wrap(self.bytes, self.bytes.data_ptr(), nbytes, str(device))
        self._tensors = [
            self.bytes[block.offset : block.offset + block.nbytes]
            .view(getattr(torch, block.dtype))
            .view(len(block.layers), block.pages, len(block.heads), block.sides, block.page_size, block.dim)
            for block in self.blocks
        ]
        self._states = [component.state for component in layout.components]

    def component(self, component: int) -> Tensor:
        """(layer, page, head, side, token, dimension)"""
        return self._tensors[component]

    def layer(self, state: State, layer: int) -> Tensor:
        """(page, head, side, token, dimension)"""
        index = self._states.index(state)
        return self._tensors[index][self.layout.components[index].layers.index(layer) - self.blocks[index].layers.start]

    def zero(self, arena: Arena, page: int) -> None:
        for tensor in self._in(arena):
            tensor[:, page] = 0

    def copy(self, arena: Arena, source: int, target: int) -> None:
        for tensor in self._in(arena):
            tensor[:, target] = tensor[:, source]

    def _in(self, arena: Arena) -> list[Tensor]:
        return [tensor for tensor, state in zip(self._tensors, self._states, strict=True) if state.arena is arena]
