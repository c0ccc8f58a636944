"""Paged attention by FlashInfer.

Its kernels follow the strides of keys and values, take any page size, and load zeros past a sequence's end. They do
read what precedes a window in the window's first page, which is always the sequence's own state. Chunked
attention is full attention, to which each chunk is a sequence.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from flashinfer.decode import BatchDecodeWithPagedKVCacheWrapper
from flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper
from torch import Tensor

from pdserve.kernels.cuda.attention.sinks import apply_sinks_and_gate
from pdserve.kernels.cuda.flashinfer.planning import Wrappers, graph_key
from pdserve.kernels.cuda.flashinfer.tables import paged_kv_indices, split_into_chunks
from pdserve.kernels.forward_batch import ForwardBatch

DECODE_PLAN_BYTES = 1 << 20  # a plan takes under 50 for each sequence


@dataclass(frozen=True)
class PagedShape:
    """All that FlashInfer's plan for an attention layer depends on, but for the batch."""

    heads: int
    kv_heads: int
    page_size: int
    dim: int
    dtype: torch.dtype  # of the pool
    scale: float
    window: int | None
    softcap: float | None
    chunked: bool = False

    @property
    def query_dtype(self) -> torch.dtype:
        return torch.float16 if self.dtype is torch.float8_e4m3fn else self.dtype

    @property
    def sliding_window(self) -> int | None:
        return None if self.chunked else self.window

    @property
    def unsupported(self) -> str | None:
        """What FlashInfer has no kernel for, if anything."""
        if self.dtype not in (torch.bfloat16, torch.float16, torch.float8_e4m3fn):
            return f"attention over {self.dtype} state"
        if self.window and self.chunked and self.window % self.page_size:
            return f"attention chunks of {self.window} tokens in pages of {self.page_size}"
        return None if self.dim in (64, 128, 256) else f"attention heads of size {self.dim}"


class PagedWrappers(Wrappers):
    """FlashInfer's prefill and decode wrappers for the layers of one `PagedShape`."""

    shape: PagedShape
    _parts: list[tuple[Any, slice]]  # of this step: a wrapper and its rows

    def add_graph(self, rows: int, sequences: int, pages: int) -> None:
        self.graphs[rows, sequences] = (
            self._decoder(
                sequences,
                use_cuda_graph=True,
                paged_kv_indptr_buffer=self.workspace.ints(sequences + 1),
                paged_kv_indices_buffer=(indices := self.workspace.take((self.shape, "pages"), pages, torch.int32)),
                paged_kv_last_page_len_buffer=self.workspace.ints(sequences),
            ),
            indices,
        )

    def attend(self, q: Tensor, kv_cache: Tensor, sinks: Tensor | None, gate: Tensor | None) -> Tensor:
        q = q.to(self.shape.query_dtype).view(len(q), self.shape.heads, self.shape.dim)
        out = torch.empty_like(q)
        state = (kv_cache[:, :, 0], kv_cache[:, :, 1])
        totals = None if sinks is None else q.new_empty(q.shape[:2], dtype=torch.float32)
        for wrapper, rows in self._parts:
            lse = None if totals is None else totals[rows]
            wrapper.run(q[rows], state, out=out[rows], lse=lse, return_lse=lse is not None)
        if sinks is not None or gate is not None:
            apply_sinks_and_gate(self.target, out, totals, sinks, gate)
        return out.flatten(1)

    def _plan(self, batch: ForwardBatch, graph: bool) -> None:
        """Decoding sequences come first in a step. Their own kernel reads each key once for all its heads."""
        shape = self.shape
        if shape.window:
            batch = batch.windowed
        if shape.window and shape.chunked:
            batch = split_into_chunks(batch, shape.window, shape.page_size)
        sequences = len(batch.seq_lens)
        longer = np.flatnonzero(np.diff(batch.query_start_loc.numpy()) != 1)
        decoding = int(longer[0]) if len(longer) else sequences
        self._parts = []
        if decoding:
            self._parts.append((self._plan_decode(batch, range(decoding), graph), slice(decoding)))
        if decoding < sequences:
            self._parts.append((self._plan_prefill(batch, range(decoding, sequences)), slice(decoding, None)))

    def _plan_decode(self, batch: ForwardBatch, sequences: range, graph: bool) -> Any:
        shape = self.shape
        table = paged_kv_indices(batch, sequences, shape.page_size, shape.sliding_window, self.target.device)
        wrapper, indices = self.graphs[graph_key(batch)] if graph else (self._decode, None)
        pages = table.kv_indices
        if indices is not None:  # a graph's wrapper would wait for the GPU while it copied these from the host
            pages = indices[: len(pages)].copy_(pages, non_blocking=True)
        wrapper.plan(table.kv_indptr, pages, table.last_page_lens, head_dim=shape.dim, **self._options)
        return wrapper

    def _plan_prefill(self, batch: ForwardBatch, sequences: range) -> Any:
        shape = self.shape
        wrapper = self._prefill
        starts, page_starts, pages, _, tails = paged_kv_indices(
            batch, sequences, shape.page_size, shape.sliding_window, self.target.device
        )
        wrapper.plan(starts, page_starts, pages, tails, head_dim_qk=shape.dim, causal=True, **self._options)
        return wrapper

    @cached_property
    def _options(self) -> dict[str, Any]:
        return {
            "num_qo_heads": self.shape.heads,
            "num_kv_heads": self.shape.kv_heads,
            "page_size": self.shape.page_size,
            "sm_scale": self.shape.scale,
            "window_left": self.shape.sliding_window - 1 if self.shape.sliding_window else -1,
            "logits_soft_cap": self.shape.softcap,
            "q_data_type": self.shape.query_dtype,
            "kv_data_type": self.shape.dtype,
        }

    @cached_property
    def _prefill(self) -> Any:
        hopper = self.target.capability // 10 == 9 and self.shape.dtype.itemsize == 2
        return BatchPrefillWithPagedKVCacheWrapper(self._partials(0), "HND", backend="fa3" if hopper else "fa2")

    @cached_property
    def _decode(self) -> Any:
        return self._decoder(0)

    def _decoder(self, graph_sequences: int, **buffers: Any) -> Any:
        partials = self._partials(graph_sequences)
        wrapper = BatchDecodeWithPagedKVCacheWrapper(partials, "HND", use_tensor_cores=True, backend="fa2", **buffers)
        wrapper.reset_workspace_buffer(partials, self.workspace.take((self.shape, "plan"), DECODE_PLAN_BYTES))
        return wrapper

    def _partials(self, graph_sequences: int) -> Tensor:
        """Room for the partial results of split sequences, as much as FlashInfer 0.6 asks for at most.

        It splits until there are two tiles of up to 128 queries for each processor. A graph reserves them all.
        """
        shape = self.shape
        group = self.shape.heads // self.shape.kv_heads
        tile = 16 if group <= 16 else 64 if group <= 64 else 128
        split = 2 * self.target.num_sms // shape.kv_heads * 128
        queries = max(split, graph_sequences * (tile + group) + tile)
        return self.workspace.take("partials", shape.heads * queries * (shape.dim + 1) * 4 + 256)
