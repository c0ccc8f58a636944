"""What the start-up checks share: their inputs, a KV cache for one short sequence, and the measure of an error."""

import torch
from torch import Tensor

from pdserve.kernels.forward_batch import COLUMNS, ForwardBatch
from pdserve.kernels.reference.kernels import ReferenceKernels
from pdserve.kernels.weights import PackedWeight
from pdserve.layers.model import find_parts
from pdserve.models.generic.attention import PagedAttention
from pdserve.models.generic.forward_pass import Attend, AttentionCall, JoinedHeads, Pass
from pdserve.models.generic.model import TransformersModel

EXACT_TOLERANCE = 1e-3
ROUNDED_TOLERANCE = 0.02  # where matmuls round their inputs to 16 bits, which magnifies a difference in the last bit
QUANTIZED_TOLERANCE = 0.1  # where they round them to 8 bits


def sample_ids(model: TransformersModel, count: int, seed: int) -> Tensor:
    """Token ids that are the same on every rank."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(model.skeleton.module.get_input_embeddings().num_embeddings, (count,), generator=generator)
    return ids.to(model.kernels.device)


def solitary_pass(model: TransformersModel, attend: Attend) -> Pass:
    """A pass that needs no other pipeline stage: it receives random hidden states, and sends nothing."""

    def receive(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like.device)

    return Pass(model.kernels, attend, None, receive, lambda _: None)


def one_sequence(length: int, device: torch.device) -> ForwardBatch:
    """The batch of a new sequence, for a KV cache that is one page of its length."""
    tokens = list(range(length))
    columns = {"positions": tokens, "query_start_loc": [0, length], "seq_lens": [length]}
    for prefix in ("", "window_"):
        columns |= {f"{prefix}slot_mapping": tokens, f"{prefix}page_table_starts": [0], f"{prefix}page_table": [0]}
    return ForwardBatch(*(torch.tensor(columns.get(name, []), dtype=torch.int32, device=device) for name in COLUMNS))


def attend_in_order(attention: PagedAttention, call: AttentionCall | JoinedHeads) -> Tensor:
    """Paged attention over the call's tokens as one sequence, with the reference kernels and a float32 cache."""
    rows = call.qkv if isinstance(call, JoinedHeads) else call.query
    device = rows.device
    kv_cache = torch.zeros(1, len(attention.kv_heads), 2, len(rows), attention.state_spec.dim, device=device)
    return attention(ReferenceKernels(device=device), kv_cache, one_sequence(len(rows), device), call)


def tolerance_for(model: TransformersModel) -> float:
    """The relative error up to which two passes through the same layer count as equal."""
    packed = list(find_parts(model.weights, PackedWeight))
    if any(weight.input_rounding.dtype.itemsize == 1 for weight in packed):
        return QUANTIZED_TOLERANCE
    is_exact = all(weight.weight.dtype is torch.float32 for weight in packed)
    return EXACT_TOLERANCE if is_exact else ROUNDED_TOLERANCE


def row_errors(result: Tensor, expected: Tensor) -> Tensor:
    """Each row's error, relative to its length."""
    lengths: Tensor = expected.flatten(1).norm(dim=1)
    errors: Tensor = (result - expected).flatten(1).norm(dim=1)
    return errors / lengths.clamp(min=torch.finfo(torch.float32).tiny)
