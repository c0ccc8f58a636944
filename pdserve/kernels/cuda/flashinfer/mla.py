"""Attention over latents by FlashInfer's MLA kernels."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from flashinfer.mla import BatchMLAPagedAttentionWrapper
from torch import Tensor

from pdserve.kernels.cuda.flashinfer.planning import WrapperPlanner, Wrappers
from pdserve.kernels.cuda.flashinfer.tables import paged_kv_indices
from pdserve.kernels.cuda.mla.ops import TritonMLA
from pdserve.kernels.cuda.target import GpuTarget
from pdserve.kernels.interface import ForwardBatch

KV_LORA_RANK, ROPE_DIM = 512, 64
MAX_TILES = 16384  # that a plan can hold


@dataclass(frozen=True)
class MLAShape:
    heads: int
    page_size: int
    scale: float
    dtype: torch.dtype  # of the pool and the queries


class MLAWrappers(Wrappers):
    shape: MLAShape
    _current: Any

    def add_graph(self, sequences: int, pages: int) -> None:
        self.graphs[sequences] = self._wrapper(
            use_cuda_graph=True,
            qo_indptr=self.workspace.ints(sequences + 1),
            kv_indptr=self.workspace.ints(sequences + 1),
            kv_indices=self.workspace.take((self.shape, "pages"), pages, torch.int32),
            kv_len_arr=self.workspace.ints(sequences),
        )

    def attend(self, queries: Tensor, pool: Tensor) -> Tensor:
        out, (latents, turned) = (
            queries.new_empty(*queries.shape[:2], KV_LORA_RANK),
            pool[:, 0, 0].split([KV_LORA_RANK, ROPE_DIM], 2),
        )
        self._current.run(
            q_nope=queries[:, :, :KV_LORA_RANK],
            q_pe=queries[:, :, KV_LORA_RANK:],
            ckv_cache=latents,
            kpe_cache=turned,
            out=out,
        )
        return out

    def _plan(self, batch: ForwardBatch, graph: bool) -> None:
        table = paged_kv_indices(batch, range(len(batch.seq_lens)), self.shape.page_size, None, self.target.device)
        self._current = self.graphs[len(batch.seq_lens)] if graph else self._eager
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

    def _means(
        self, queries: Tensor, pool: Tensor, batch: ForwardBatch, rank: int, scale: float, selection: Tensor | None
    ) -> Tensor:
        if lacking := self._lacking(queries, pool, len(batch.seq_lens), rank, selection):
            self._planner.log_fallback(lacking)
            return super()._means(queries, pool, batch, rank, scale, selection)
        shape = MLAShape(queries.shape[1], pool.shape[3], scale, pool.dtype)
        return self._planner.wrappers_for(MLAWrappers, shape, batch).attend(queries, pool)

    def _lacking(
        self, queries: Tensor, pool: Tensor, sequences: int, rank: int, selection: Tensor | None
    ) -> str | None:
        rows, heads, width = queries.shape
        if selection is not None:
            return "sparse attention"
        if pool.itemsize != 2:
            return f"latents in {pool.dtype}"
        if (rank, width - rank) != (KV_LORA_RANK, ROPE_DIM):
            return f"latents of {rank} + {width - rank} numbers"
        if 128 % heads and rows > sequences:  # a token whose heads fall in two tiles can miss its last key
            return f"prefill over latents with {heads} heads"
        tile = 128 if rows * heads >= 65 * sequences else 64
        if rows * heads // tile + sequences + self._target.num_sms > MAX_TILES:
            return "so long a step over latents"
        return None
