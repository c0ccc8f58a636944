"""One layer's attention on scattered pages: ours against FlashInfer's, in turns."""

import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bench.gpu.model import DIM, HEADS, KV_HEADS
from bench.gpu.timing import graph_timer
from bench.harness.figures import Figure
from pdserve.kernels.choice import choose_kernels
from pdserve.kernels.forward_batch import COLUMNS, ForwardBatch
from pdserve.kernels.interface import Kernels

PAGE, LAYERS = 64, 8  # so many layers that their keys do not stay in the cache
WORKLOADS = {  # sequences, their length, and their new tokens
    "prefill of 2,048": (1, 2048, 2048),
    "prefill of 8,192": (1, 8192, 8192),
    "decode of 1 at 8,192": (1, 8192, 1),
    "decode of 16 at 4,096": (16, 4096, 1),
    "decode of 128 at 1,024": (128, 1024, 1),
}


def inputs(sequences: int, length: int, new: int, page: int = PAGE) -> tuple[Tensor, Tensor, ForwardBatch]:
    """Queries, a pool for each layer, and the batch, on the host, of sequences whose pages are shuffled."""
    each = length // page
    pools = torch.randn(LAYERS, sequences * each, KV_HEADS, 2, page, DIM, dtype=torch.bfloat16, device="cuda")
    positions = torch.arange(length - new, length).repeat(sequences)
    columns = dict.fromkeys(COLUMNS, torch.zeros(0)) | {
        "input_ids": positions,
        "positions": positions,
        "slot_mapping": positions,
        "query_start_loc": torch.arange(sequences + 1) * new,
        "seq_lens": torch.full((sequences,), length),
        "page_table_starts": torch.arange(sequences) * each,
        "page_table": torch.randperm(sequences * each),
    }
    q = torch.randn(sequences * new, HEADS * DIM, dtype=torch.bfloat16, device="cuda")
    return q, pools, ForwardBatch(**{name: column.int() for name, column in columns.items()})


def captured(kernels: Kernels, q: Tensor, pools: Tensor, batch: ForwardBatch) -> Callable[[], float]:
    """Times a graph of the layers, so that no launch counts."""
    on_gpu = ForwardBatch(*(column.cuda() for column in batch))

    def layers() -> None:
        for pool in pools:
            kernels.attention(q, pool, on_gpu, DIM**-0.5, None)

    kernels.plan(batch, int(batch.seq_lens.max()), graph=len(q) == len(batch.seq_lens))
    timer = graph_timer(layers, q.device)
    return lambda: timer() / LAYERS


def figures() -> Iterator[Figure]:
    half, device = torch.bfloat16, torch.device("cuda", 0)
    sets = [choose_kernels(name, 1, half, half, device) for name in ("triton", "flashinfer")]
    for name, shape in WORKLOADS.items():
        given = inputs(*shape)
        timers = [captured(kernels, *given) for kernels in sets]
        ours, theirs = map(statistics.median, zip(*([timer() for timer in timers] for _ in range(9)), strict=True))
        detail = f"{ours * 1e6:,.1f} against {theirs * 1e6:,.1f} µs"
        yield Figure(f"our attention against FlashInfer's, {name}", theirs / ours, 0.9, None, detail)
