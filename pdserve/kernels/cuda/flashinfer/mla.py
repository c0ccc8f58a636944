"""Multi-head latent attention by FlashInfer."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from flashinfer.mla import BatchMLAPagedAttentionWrapper
from torch import Tensor

from pdserve.kernels.cuda.flashinfer.planning import WrapperPlanner, Wrappers, graph_key
from pdserve.kernels.cuda.flashinfer.tables import paged_kv_indices
from pdserve.kernels.cuda.mla.ops import TritonMLA
from pdserve.kernels.cuda.target import GpuTarget
from pdserve.kernels.forward_batch import ForwardBatch

KV_LORA_RANK = 512
ROPE_DIM = 64
MAX_TILES = 16384  # that a plan can hold


@dataclass(frozen=True)
class MLAShape:
    """All that FlashInfer's plan for an MLA layer depends on, but for the batch."""

    heads: int
    page_size: int
    scale: float
    dtype: torch.dtype  # of the pool and the queries


class MLAWrappers(Wrappers):
    """FlashInfer's MLA wrappers for the layers of one `MLAShape`."""

    shape: MLAShape
    _current: Any

    def add_graph(self, rows: int, sequences: int, pages: int) -> None:
        self.graphs[rows, sequences] = self._wrapper(
            use_cuda_graph=True,
            qo_indptr=self.workspace.ints(sequences + 1),
            kv_indptr=self.workspace.ints(sequences + 1),
            kv_indices=self.workspace.take((self.shape, "pages"), pages, torch.int32),
            kv_len_arr=self.workspace.ints(sequences),
        )

    def attend(self, queries: Tensor, kv_cache: Tensor) -> Tensor:
        out = queries.new_empty(*queries.shape[:2], KV_LORA_RANK)
        latents, rope_parts = kv_cache[:, 0, 0].split([KV_LORA_RANK, ROPE_DIM], 2)
        self._current.run(
            q_nope=queries[:, :, :KV_LORA_RANK],
            q_pe=queries[:, :, KV_LORA_RANK:],
            ckv_cache=latents,
            kpe_cache=rope_parts,
            out=out,
        )
        return out

    def _plan(self, batch: ForwardBatch, graph: bool) -> None:
        """A plan's grid follows from the mean rows of a sequence, which are the same in every batch of one graph."""
        table = paged_kv_indices(batch, range(len(batch.seq_lens)), self.shape.page_size, None, self.target.device)
        self._current = self.graphs[graph_key(batch)] if graph else self._eager
        self._current.plan(
            qo_indptr=table.qo_indptr,
            kv_indptr=table.kv_indptr,
            kv_indices=table.kv_indices,
            kv_len_arr=table.kv_lens,
            num_heads=self.shape.heads,
            head_dim_ckv=KV_LORA_RANK,
            head_dim_kpe=ROPE_DIM,
            page_size=self.shape.page_size,
            causal=len(batch.input_ids) > len(batch.seq_lens),
            sm_scale=self.shape.scale,
            q_data_type=self.shape.dtype,
            kv_data_type=self.shape.dtype,
        )

    @cached_property
    def _eager(self) -> Any:
        return self._wrapper()

    def _wrapper(self, **buffers: Any) -> Any:
        partials = self.workspace.take("partials", 2 * self.target.num_sms * 64 * (2 * KV_LORA_RANK + 4) + 256)
        backend = "fa3" if self.target.capability // 10 == 9 else "fa2"
        return BatchMLAPagedAttentionWrapper(partials, backend=backend, **buffers)


class FlashInferMLA(TritonMLA):
    def __init__(self, target: GpuTarget, dtype: torch.dtype, planner: WrapperPlanner) -> None:
        super().__init__(target, dtype)
        self._planner = planner

    def _attend_latents(
        self,
        queries: Tensor,
        kv_cache: Tensor,
        batch: ForwardBatch,
        rank: int,
        scale: float,
        topk_indices: Tensor | None,
    ) -> Tensor:
        if unsupported := self._unsupported(queries, kv_cache, len(batch.seq_lens), rank, topk_indices):
            self._planner.log_fallback(unsupported)
            return super()._attend_latents(queries, kv_cache, batch, rank, scale, topk_indices)
        shape = MLAShape(queries.shape[1], kv_cache.shape[3], scale, kv_cache.dtype)
        return self._planner.wrappers_for(MLAWrappers, shape, batch).attend(queries, kv_cache)

    def _unsupported(
        self, queries: Tensor, kv_cache: Tensor, sequences: int, rank: int, topk_indices: Tensor | None
    ) -> str | None:
        """What FlashInfer has no kernel for in this call, if anything."""
        rows, heads, width = queries.shape
        if topk_indices is not None:
            return "sparse attention"
        if kv_cache.itemsize != 2:
            return f"latents in {kv_cache.dtype}"
        if (rank, width - rank) != (KV_LORA_RANK, ROPE_DIM):
            return f"latents of {rank} + {width - rank} numbers"
        if 128 % heads and rows > sequences:  # a token whose heads fall in two tiles can miss its last key
            return f"prefill over latents with {heads} heads"
        tile = 128 if rows * heads >= 65 * sequences else 64
        if rows * heads // tile + sequences + self._target.num_sms > MAX_TILES:
            return "so long a step over latents"
        return None
