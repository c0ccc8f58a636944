"""The stand-in kernel set, with the checks of linear layers, norms, RoPE and paged attention."""

from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import Kernels, QueryScale
from pdserve.kernels.quantized import Weight
from pdserve.kernels.weights import Activation, Norm, PackedWeight
from pdserve.runner.kernel_check.batches import CheckStep
from pdserve.runner.kernel_check.checker import (
    CheckGroup,
    KernelChecker,
    checks,
    first_rows,
    for_reference,
    typical_size,
    upcast,
)
from pdserve.runner.kernel_check.compressed import CompressedChecks
from pdserve.runner.kernel_check.hyper import HyperChecks
from pdserve.runner.kernel_check.mla import MLAChecks
from pdserve.runner.kernel_check.moe import MoEChecks
from pdserve.runner.kernel_check.ssm import SSMChecks

MAX_RESULTS = 1 << 23  # of a product for logits, which limits the rows that meet a large vocabulary
LAST_POSITION = 131071


class KernelChecks(CheckGroup, Kernels):
    def __init__(self, checker: KernelChecker) -> None:
        super().__init__(checker)
        self.name = checker.kernels.name
        self.device = checker.device
        self.moe = MoEChecks(checker)
        self.mla = MLAChecks(checker)
        self.ssm = SSMChecks(checker)
        self.compressed = CompressedChecks(checker)
        self.hyper = HyperChecks(checker)

    def host_call(self, function: Callable[[Tensor], Tensor], x: Tensor, rows: int, width: int) -> Tensor:
        """No collective runs. Gathering the replicas' rows keeps their type, and the others give float32."""
        dtype = x.dtype if rows > len(x) else torch.float32
        return torch.zeros(1, width, dtype=dtype, device=self.checker.result_device)

    def pack(
        self, weight: Weight, dtype: torch.dtype, bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> NoReturn:
        raise TypeError("a forward pass packs no weights")

    def sample(self, logits: Tensor, params: Tensor, bitmasks: Tensor | None = None) -> NoReturn:
        raise TypeError("a forward pass does not sample; SamplingCheck checks that")

    @checks("linear")
    def linear(self, x: Tensor, packed: PackedWeight, residual: Tensor | None = None) -> Tensor:
        checker = self.checker
        counts = list(checker.sizes.rows if packed.scheme is None else checker.sizes.quantized_rows)
        if packed.float32_output:
            counts = sorted({min(count, max(2, MAX_RESULTS // packed.out_features)) for count in counts})
        x = checker.inputs_like(x, counts[-1], packed)
        expected = checker.reference.linear(x.float(), packed)
        if residual is not None:
            residual = checker.like(residual, counts[-1]) * typical_size(expected)
            expected = expected + residual
        return checker.compare_by_rows(
            lambda count: checker.kernels.linear(x[:count], packed, first_rows(residual, count)), expected, counts
        )

    @checks("embed")
    def embed(
        self, ids: Tensor, packed: PackedWeight, residual: Tensor | None = None, first_id: int = 0, scale: float = 1.0
    ) -> Tensor:
        checker = self.checker
        end = first_id + packed.out_features
        edges = ids.new_tensor([first_id, end - 1, end, max(0, first_id - 1)])  # with ids that another rank holds
        ids = torch.cat([edges, checker.integers(first_id, end, checker.sizes.rows[-1])])
        expected = checker.reference.embed(ids, packed, None, first_id, scale)
        if residual is not None:
            residual = checker.like(residual, len(ids)) * typical_size(expected)
            expected = expected + residual
        actual = checker.kernels.embed(ids, packed, residual, first_id, scale)
        checker.compare(actual, expected, f"a table of {packed.out_features} rows")
        return actual

    @checks("norm")
    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        checker = self.checker
        rows = self.checker.sizes.rows[-1]
        x = checker.like(x, rows, scale=3.0) + 1  # with a mean, which tells a layer norm from an RMS norm
        norm = checker.norm_like(norm)
        residual = checker.like_or_none(residual, rows)
        expected = checker.reference.norm(x.float(), norm, upcast(residual), scale)
        actual = checker.kernels.norm(x, norm, residual, scale)
        checker.compare(actual, expected, f"rows of width {x.shape[1]}")
        return actual

    @checks("multiply")
    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        checker = self.checker
        x = checker.like(x, checker.sizes.rows[-1])
        y = checker.like(y, len(x))
        actual = checker.kernels.multiply(x, y)
        checker.compare(actual, checker.reference.multiply(x.float(), y.float()), f"rows of width {x.shape[1]}")
        return actual

    @checks("select")
    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        checker = self.checker
        x = checker.like(x, 5)
        rows = rows.new_tensor([4, 1])
        actual = checker.kernels.select_rows(x, rows)
        checker.compare_exactly(actual, checker.reference.select_rows(x.float(), rows), f"rows of width {x.shape[1]}")
        return actual

    @checks("rotation")
    def rope_cos_sin(self, positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
        checker = self.checker
        positions = positions.new_tensor([0, 7, LAST_POSITION])
        actual = checker.kernels.rope_cos_sin(positions, inv_freq, scale)
        expected = checker.reference.rope_cos_sin(positions, inv_freq, scale)
        checker.compare(actual, expected, f"{len(inv_freq)} frequencies")
        return actual

    @checks("qk_mean_squares")
    def qk_mean_squares(self, qkv: Tensor, q_width: int, k_width: int, scale: float) -> Tensor:
        checker = self.checker
        qkv = checker.like(qkv, checker.sizes.rows[-1])
        qkv[:, :q_width] *= 3  # or the two means would be alike
        actual = checker.kernels.qk_mean_squares(qkv, q_width, k_width, scale)
        expected = checker.reference.qk_mean_squares(qkv.float(), q_width, k_width, scale)
        checker.compare(actual, expected, f"{q_width} columns of queries and {k_width} of keys")
        return actual

    @checks("write_kv")
    def write_kv(
        self,
        qkv: Tensor,
        kv_cache: Tensor,
        batch: ForwardBatch,
        cos_sin: Tensor | None,
        qk_norms: tuple[Norm, Norm] | None,
        value_norm: Norm | None = None,
        query_scale: QueryScale | None = None,
        mean_squares: Tensor | None = None,
    ) -> Tensor:
        checker = self.checker
        dim = kv_cache.shape[4]
        step, kv_cache = checker.writing_step(kv_cache)
        qkv = checker.like(qkv, step.rows, scale=2.0)
        cos_sin = None if cos_sin is None else checker.rotation_like(cos_sin, step.rows)
        qk_norms = None if qk_norms is None else (checker.norm_like(qk_norms[0]), checker.norm_like(qk_norms[1]))
        value_norm = None if value_norm is None else checker.norm_like(value_norm)
        if query_scale is not None:
            query_scale = query_scale._replace(beta=1.0)  # which shows in any type
            step = _at_ends_of_periods(step, query_scale.period)
        if mean_squares is not None:
            mean_squares = checker.like(mean_squares, step.rows).abs() + 2
        options = (qk_norms, value_norm, query_scale)

        expected_pool = kv_cache.to(torch.float32, copy=True)
        real_rotation = None if cos_sin is None else step.real(cos_sin)
        real_means = None if mean_squares is None else step.real(mean_squares)
        expected = checker.reference.write_kv(
            step.real(qkv), expected_pool, step.unpadded, real_rotation, *options, real_means
        )
        actual = checker.kernels.write_kv(qkv, kv_cache, step.batch, cos_sin, *options, mean_squares)
        checker.compare(step.real(actual).reshape(-1, dim), expected.reshape(-1, dim), f"the queries of {step}")
        if kv_cache.numel():
            checker.compare(kv_cache, expected_pool, f"the keys and values of {step}", stored_as=kv_cache.dtype)
        return actual

    @checks("attention")
    def attention(
        self,
        q: Tensor,
        kv_cache: Tensor,
        batch: ForwardBatch,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
        gate: Tensor | None = None,
        chunked: bool = False,
    ) -> Tensor:
        checker = self.checker
        dim = kv_cache.shape[4]
        heads = q.shape[1] // dim
        kv_cache = checker.like(kv_cache, checker.pool_pages)
        reference_pool = for_reference(kv_cache)
        if sinks is not None:
            sinks = checker.like(sinks) + 4  # enough to matter beside a hundred keys
        batches = checker.sizes.attention
        if window and chunked and window + 3 <= checker.pool_pages * checker.page_size:
            batches += ([(4, window + 3)],)  # a prefill whose tokens lie in two chunks
        for step in checker.steps(batches):
            # Flat scores show a key that is missing, and sharp ones a wrong scale or soft cap.
            sharp = max(3.0, (softcap or 0) / 8)
            is_sharp = (torch.arange(step.rows)[:, None] + torch.arange(heads)) % 2 == 1
            spreads = torch.where(is_sharp, sharp, 0.5).to(checker.device) / (scale * dim**0.5)
            queries = (checker.random(step.rows, heads, dim) * spreads[:, :, None]).flatten(1).to(q.dtype)
            gates = checker.like_or_none(gate, step.rows)
            real_gates = None if gates is None else step.real(gates)

            options = (scale, window, sinks, softcap)
            expected = checker.reference.attention(
                step.real(queries), reference_pool, step.unpadded, *options, real_gates, chunked
            )
            actual = checker.kernels.attention(queries, kv_cache, step.batch, *options, gates, chunked)
            checker.compare(step.real(actual).reshape(-1, dim), expected.reshape(-1, dim), step)
        return actual


def _at_ends_of_periods(step: CheckStep, period: int) -> CheckStep:
    """The step with each token at the end of one of a `QueryScale`'s first four periods, where its offset matters."""

    def moved(batch: ForwardBatch) -> ForwardBatch:
        return batch._replace(positions=(batch.positions % 4 + 1) * period - 1)

    return replace(step, batch=moved(step.batch), unpadded=moved(step.unpadded))
