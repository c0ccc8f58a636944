"""A worker's paged state: one region that transfer backends write to, seen as tensors."""

import torch
from torch import Tensor

from pdserve.state.layout import BUFFERS, Layout
from transfer_backends import Region


class Pool:
    def __init__(self, layout: Layout, *, buffers: bool = False) -> None:
        self.layout = layout
        self.region = Region(layout.buffer_offset(BUFFERS) if buffers else layout.nbytes)
        self.bytes = torch.frombuffer(self.region.memory, dtype=torch.uint8)
        self._tensors = [
            self.bytes[layout.offset(index) : layout.offset(index + 1)]
            .view(getattr(torch, layout.dtype))
            .view(len(component.layers), layout.pages, component.heads, 2, layout.page_size, component.dim)
            for index, component in enumerate(layout.components)
        ]

    def component(self, component: int) -> Tensor:
        """(layer, page, head, key or value, token, dimension)"""
        return self._tensors[component]

    def layer(self, component: int, layer: int) -> Tensor:
        return self._tensors[component][self.layout.components[component].layers.index(layer)]

    def zero(self, pages: list[int]) -> None:
        for tensor in self._tensors:
            tensor[:, pages] = 0
