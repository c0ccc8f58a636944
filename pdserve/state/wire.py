"""State in a type other than its pool's, for the way between two pools.

Packed state is ordered as (layer, token, plane), one row each. An int8 row is its values and then a
bfloat16 scale. A packed row is never longer than the receiver's own, so it lands at the front of
the page that it is meant for, and is widened there.
"""

import torch
from torch import Tensor

from pdserve.state.pool import Pool

UNPACK_BYTES = 1 << 20  # at a time, so that the intermediate tensors stay in the cache


def pack(pool: Pool, component: int, layers: range, pages: list[int], tokens: range, wire: str, out: Tensor) -> None:
    """`tokens` count from the start of the first page. `out` is bytes, as many as they take."""
    paged = pool.component(component)[layers.start : layers.stop].index_select(1, torch.tensor(pages))
    rows = paged.permute(0, 1, 4, 2, 3, 5).flatten(1, 2)[:, tokens.start : tokens.stop]
    out = out.view(*rows.shape[:-1], -1)
    if wire != "int8":
        out.view(getattr(torch, wire)).copy_(rows)
        return
    rows = rows.float()
    # Rounded up, so that no value passes 127. A row that is not finite gets such a scale, and stays so.
    scales = (rows.abs().amax(-1, keepdim=True) * ((1 + 2**-7) / 127)).clamp_(min=1e-30).bfloat16()
    out[..., :-2].view(torch.int8).copy_((rows / scales.float()).round_())
    out[..., -2:] = scales.view(torch.uint8)


def unpack(pool: Pool, component: int, pages: list[int], wire: str) -> None:
    layout, tensor, index = pool.layout, pool.component(component), torch.tensor(pages)
    _, _, heads, sides, size, dim = tensor.shape
    row = layout.wire_row_bytes(component, wire)
    for group in tensor.split(max(1, UNPACK_BYTES // (len(pages) * layout.page_bytes(component)))):
        front = group.flatten(2).view(torch.uint8)[..., : size * heads * sides * row]
        packed = front.index_select(1, index).view(len(group), len(pages), size, heads, sides, row)
        if wire == "int8":
            largest = torch.finfo(tensor.dtype).max
            scales = packed[..., dim:].clone(memory_format=torch.contiguous_format).view(torch.bfloat16).float()
            rows = (packed[..., :dim].view(torch.int8).float() * scales).clamp_(-largest, largest)
        else:
            rows = packed.view(getattr(torch, wire))
        group.index_copy_(1, index, rows.permute(0, 1, 3, 4, 2, 5).to(tensor.dtype))
