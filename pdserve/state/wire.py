"""State in a type other than its pool's, for the way between two pools.

An int8 row is its values and then a bfloat16 scale. A packed row is never longer than the receiver's own, so a
page's rows land at the front of that page, and are widened there.
"""

import torch
from torch import Tensor

from pdserve.state.pool import Pool

UNPACK_BYTES = 1 << 20  # at a time, so that the intermediate tensors stay in the cache


def pack(pool: Pool, component: int, numbers: Tensor, wire: str, out: Tensor) -> None:
    """The component's rows with these numbers. `out` is bytes, as many as they take."""
    rows, out = pool.component(component).flatten(0, -2).index_select(0, numbers), out.view(len(numbers), -1)
    if wire != "int8":
        out.view(getattr(torch, wire)).copy_(rows)
        return
    rows = rows.float()
    # Rounded up, so that no value passes 127. A row that is not finite gets such a scale, and stays so.
    scales = (rows.abs().amax(-1, keepdim=True) * ((1 + 2**-7) / 127)).clamp_(min=1e-30).bfloat16()
    out[..., :-2].view(torch.int8).copy_((rows / scales.float()).round_())
    out[..., -2:] = scales.view(torch.uint8)


def unpack(pool: Pool, component: int, pages: list[int], wire: str) -> None:
    block, tensor, index = pool.blocks[component], pool.component(component), torch.tensor(pages)
    dim, row = block.dim, block.wire_row_bytes(wire)
    for group in tensor.split(max(1, UNPACK_BYTES // (len(pages) * block.page_bytes))) if block.layers else ():
        front = group.flatten(2).view(torch.uint8)[..., : block.page_rows * row]
        packed = front.index_select(1, index).view(len(group), len(pages), *tensor.shape[2:-1], row)
        if wire == "int8":
            largest = torch.finfo(tensor.dtype).max
            scales = packed[..., dim:].clone(memory_format=torch.contiguous_format).view(torch.bfloat16).float()
            rows = (packed[..., :dim].view(torch.int8).float() * scales).clamp_(-largest, largest)
        else:
            rows = packed.view(getattr(torch, wire))
        group.index_copy_(1, index, rows.to(tensor.dtype))
