"""A rank's state: one region that transfer backends write to, seen as tensors."""

import torch
from torch import Tensor

from pdserve.errors import StartupError, one_line
from pdserve.state.layout import NUM_STAGING_BUFFERS, CacheGroup, StateLayout, StateSpec
from pdserve.system import machine
from transfer_backends import Region, TransferError, cuda

HOST = torch.device("cpu")
NPU_BLOCK = 2 << 20  # memfabric registers whole blocks


class StatePool:
    def __init__(
        self, layout: StateLayout, rank: int = 0, *, buffers: bool = False, device: torch.device = HOST
    ) -> None:
        self.layout, self.rank, self.shards = layout, rank, layout.shards[rank]
        nbytes = layout.staging_buffer_offset(rank, NUM_STAGING_BUFFERS) if buffers else max(1, layout.nbytes(rank))
        self.region, self.bytes = _allocate(nbytes, device)
        self.device = self.bytes.device
        self._tensors = [
            self.bytes[block.offset : block.offset + block.nbytes]
            .view(getattr(torch, block.dtype))
            .view(len(block.layers), block.num_pages, len(block.heads), block.sides, block.page_size, block.dim)
            for block in self.shards
        ]
        self._states = [component.state for component in layout.components]

    def component(self, component: int) -> Tensor:
        """(layer, page, head, side, token, dimension)"""
        return self._tensors[component]

    def layer(self, state: StateSpec, layer: int) -> Tensor:
        """(page, head, side, token, dimension)"""
        index = self._states.index(state)
        return self._tensors[index][self.layout.components[index].layers.index(layer) - self.shards[index].layers.start]

    def zero_page(self, arena: CacheGroup, page: int) -> None:
        for tensor in self._in(arena):
            tensor[:, page] = 0

    def copy_page(self, arena: CacheGroup, source: int, target: int) -> None:
        for tensor in self._in(arena):
            tensor[:, target] = tensor[:, source]

    def _in(self, arena: CacheGroup) -> list[Tensor]:
        return [tensor for tensor, state in zip(self._tensors, self._states, strict=True) if state.cache_group is arena]


def _allocate(nbytes: int, device: torch.device) -> tuple[Region, Tensor]:
    if device.type == "cpu":
        region = Region(nbytes)
        return region, torch.frombuffer(region.memory, dtype=torch.uint8)
    try:
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            region = cuda.allocate(nbytes, f"cuda:{index}")
            return region, _tensor_over(region)
        size = -(-nbytes // NPU_BLOCK) * NPU_BLOCK
        spare = torch.zeros(size + NPU_BLOCK, dtype=torch.uint8, device=device)
    except (TransferError, torch.OutOfMemoryError) as error:
        raise StartupError(
            f"cannot allocate a pool of {machine.format_bytes(nbytes)} on {device} ({one_line(error)}). "
            "Lower --mem-fraction-static or --max-total-tokens, or stop what else uses that device."
        ) from error
    if not spare.is_meta:
        torch.get_device_module(device).current_stream(device).synchronize()  # other streams will write to it
    aligned = spare[-spare.data_ptr() % NPU_BLOCK :][:size]
    return Region.wrap(aligned, aligned.data_ptr(), size, str(spare.device)), aligned[:nbytes]


class _CudaArray:
    """How torch takes GPU memory that is not its own. The tensor keeps this alive."""

    def __init__(self, region: Region) -> None:
        self._region, data = region, (region.address, False)
        self.__cuda_array_interface__ = {"shape": (region.nbytes,), "typestr": "|u1", "data": data, "version": 2}


def _tensor_over(region: Region) -> Tensor:
    tensor = torch.as_tensor(_CudaArray(region), device=region.device)
    assert tensor.data_ptr() == region.address, "torch has copied the pool"
    return tensor
