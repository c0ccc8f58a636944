"""A model's state as a list of components, and where each byte of it lies in a worker's pool."""

import msgspec

ITEM_BYTES = {"float32": 4, "float16": 2}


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


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)
