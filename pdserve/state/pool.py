"""The KV cache's memory on one rank: one region that transfer backends write to, and that the model sees as tensors."""

import copy

import torch
from torch import Tensor

from pdserve.errors import StartupError, one_line
from pdserve.state.layout import NUM_STAGING_BUFFERS, CacheGroup, ComponentShard, StateLayout, StateSpec, round_up
from pdserve.system import machine
from transfer_backends import Region, TransferError, cuda
from transfer_backends.region import address_of

HOST = torch.device("cpu")
NPU_BLOCK = 2 << 20  # bytes; memfabric registers whole blocks


class StatePool:
    """All the pages of one rank. `region` is the memory for transfer backends, and `bytes` the same as a tensor."""

    def __init__(
        self,
        layout: StateLayout,
        rank: int = 0,
        *,
        buffers: bool = False,
        private: bool = False,
        device: torch.device = HOST,
        fp8_scales: dict[tuple[StateSpec, int], tuple[float, ...]] | None = None,
    ) -> None:
        """`rank` counts within the replica. With `buffers`, staging buffers follow the pages.

        A `private` pool is never handed to a transfer backend, and so can take huge pages on a CPU.
        `fp8_scales` has what an FP8 pool divides each side of a layer by, where this pool does not.
        """
        self.layout = layout
        self.rank = rank
        self.shards = layout.shards[rank]
        nbytes = layout.staging_buffer_offset(rank, NUM_STAGING_BUFFERS) if buffers else max(1, layout.nbytes(rank))
        self.region, self.bytes = _allocate(nbytes, device, private)
        self.device = self.bytes.device
        self._tensors = [self._view(shard) for shard in self.shards]
        self._specs = [component.state for component in layout.components]
        self._fp8_scales = fp8_scales or {}
        self._first_draft_layer: int | None = None

    def for_drafter(self, first_layer: int) -> "StatePool":
        """The same memory, in which `layer` takes a drafter's own specs, and layers that count from `first_layer`."""
        pool = copy.copy(self)
        pool._first_draft_layer = first_layer
        return pool

    def component(self, component: int) -> Tensor:
        """This rank's shard of a component, of shape (layer, page, head, side, token, dimension)."""
        return self._tensors[component]

    def layer(self, spec: StateSpec, layer: int) -> Tensor:
        """The cache of one layer of the model, of shape (page, head, side, token, dimension)."""
        if self._first_draft_layer is not None:
            spec = spec.as_draft()
            layer += self._first_draft_layer
        component = self._specs.index(spec)
        index_in_component = self.layout.components[component].layers.index(layer)
        return self._tensors[component][index_in_component - self.shards[component].layers.start]

    def fp8_scales(self, component: int) -> Tensor | None:
        """The `fp8_scales` of a component's shard, of shape (layer, side) and on the host, or None if all are 1."""
        spec = self._specs[component]
        layers = [self.layout.components[component].layers[index] for index in self.shards[component].layers]
        scales = torch.tensor([self._fp8_scales.get((spec, layer), (1.0,) * spec.sides) for layer in layers])
        return None if (scales == 1).all() else scales

    def zero_page(self, cache_group: CacheGroup, page: int) -> None:
        """Clear a page in every layer of its cache group."""
        for tensor in self._tensors_of(cache_group):
            tensor[:, page] = 0

    def copy_page(self, cache_group: CacheGroup, source: int, target: int) -> None:
        """Copy one page to another in every layer of their cache group."""
        for tensor in self._tensors_of(cache_group):
            tensor[:, target] = tensor[:, source]

    def _view(self, shard: ComponentShard) -> Tensor:
        items = self.bytes[shard.offset : shard.offset + shard.nbytes].view(getattr(torch, shard.dtype))
        return items.view(len(shard.layers), shard.num_pages, len(shard.heads), shard.sides, shard.page_size, shard.dim)

    def _tensors_of(self, cache_group: CacheGroup) -> list[Tensor]:
        pairs = zip(self._tensors, self._specs, strict=True)
        return [tensor for tensor, spec in pairs if spec.cache_group is cache_group]


def _allocate(nbytes: int, device: torch.device, private: bool) -> tuple[Region, Tensor]:
    """Zeroed memory that transfer backends can register, and a tensor of bytes over it."""
    try:
        if device.type == "cpu":
            region = _private_region(nbytes) if private else Region(nbytes)
            return region, torch.frombuffer(region.memory, dtype=torch.uint8)
        if device.type == "cuda":
            return _allocate_on_gpu(nbytes, device)
        return _allocate_through_torch(nbytes, device)
    except (OSError, TransferError, torch.OutOfMemoryError) as error:
        raise StartupError(
            f"cannot allocate a pool of {machine.format_bytes(nbytes)} on {device} ({one_line(error)}). "
            "Lower --mem-fraction-static or --max-total-tokens, or stop what else uses that device."
        ) from error


def _private_region(nbytes: int) -> Region:
    """Linux gives huge pages to memory that is not shared. They save page faults in prefill, and TLB misses later."""
    memory = machine.map_huge_pages(nbytes)
    return Region.wrap(memory, address_of(memory), nbytes)


def _allocate_on_gpu(nbytes: int, device: torch.device) -> tuple[Region, Tensor]:
    index = torch.cuda.current_device() if device.index is None else device.index
    region = cuda.allocate(nbytes, f"cuda:{index}")
    return region, _tensor_over(region)


def _allocate_through_torch(nbytes: int, device: torch.device) -> tuple[Region, Tensor]:
    """For an NPU: whole, aligned blocks, cut from a tensor that is one block longer."""
    region_bytes = round_up(nbytes, NPU_BLOCK)
    padded = torch.zeros(region_bytes + NPU_BLOCK, dtype=torch.uint8, device=device)
    if not padded.is_meta:
        torch.get_device_module(device).current_stream(device).synchronize()  # other streams will write to it
    start = -padded.data_ptr() % NPU_BLOCK
    aligned = padded[start : start + region_bytes]
    return Region.wrap(aligned, aligned.data_ptr(), region_bytes, str(padded.device)), aligned[:nbytes]


class _CudaArray:
    """Describes a region by the CUDA array interface, so that torch can use it. The tensor keeps this alive."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self.__cuda_array_interface__ = {
            "shape": (region.nbytes,),
            "typestr": "|u1",
            "data": (region.address, False),  # not read-only
            "version": 2,
        }


def _tensor_over(region: Region) -> Tensor:
    """A tensor of bytes over GPU memory that torch has not allocated."""
    tensor = torch.as_tensor(_CudaArray(region), device=region.device)
    assert tensor.data_ptr() == region.address, "torch has copied the pool"
    return tensor
