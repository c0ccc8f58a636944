"""A model's state as a list of components, and where each byte of it lies in a worker's pool."""

import msgspec

ITEM_BYTES = {"float32": 4, "float16": 2}
SCALE_BYTES = 2  # after each int8 row

BUFFERS, BUFFER_BYTES = 32, 1 << 20
"""Staging buffers, in which state is packed before it crosses. They follow the pages in a worker's region."""


class PagedKV(msgspec.Struct, frozen=True, tag="kv"):
    """Attention keys and values. One layer of one page is (head, key or value, token, dimension)."""

    layers: tuple[int, ...]
    heads: int
    dim: int

    @property
    def planes(self) -> int:
        """How many (token, dimension) blocks one layer of one page holds."""
        return self.heads * 2


Component = PagedKV


class Layout(msgspec.Struct, frozen=True):
    """A pool is one region: component by component, layer by layer, page by page."""

    components: tuple[Component, ...]
    dtype: str
    page_size: int
    pages: int

    def row_bytes(self, component: int) -> int:
        """One token in one plane."""
        return self.components[component].dim * ITEM_BYTES[self.dtype]

    def wire_row_bytes(self, component: int, wire: str) -> int:
        dim = self.components[component].dim
        return dim + SCALE_BYTES if wire == "int8" else dim * ITEM_BYTES[wire]

    def wire_token_bytes(self, component: int, wire: str) -> int:
        """One packed token in one layer."""
        return self.components[component].planes * self.wire_row_bytes(component, wire)

    def page_bytes(self, component: int) -> int:
        """One page in one layer."""
        return self.components[component].planes * self.page_size * self.row_bytes(component)

    def layer_bytes(self, component: int) -> int:
        return self.pages * self.page_bytes(component)

    def offset(self, component: int) -> int:
        return sum(len(self.components[index].layers) * self.layer_bytes(index) for index in range(component))

    @property
    def nbytes(self) -> int:
        return self.offset(len(self.components))

    def buffer_offset(self, buffer: int) -> int:
        return (pages_for(self.nbytes, BUFFER_BYTES) + buffer) * BUFFER_BYTES


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)
