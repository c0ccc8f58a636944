"""The start-up check: every C++ kernel against its reference, on shapes with ragged edges."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pdserve.kernels.compressed import Compressor, Entries, WindowAttention
from pdserve.kernels.cpu.packing import FP8_TYPES
from pdserve.kernels.forward_batch import COLUMNS, ForwardBatch
from pdserve.kernels.hyper import HyperConnection
from pdserve.kernels.interface import Kernels, QueryScale
from pdserve.kernels.mla import RopeSlice
from pdserve.kernels.moe import Scoring, TopKConfig
from pdserve.kernels.quantized import QuantizedWeight, QuantScheme, ValueType
from pdserve.kernels.reference.kernels import ReferenceKernels
from pdserve.kernels.ssm import ConvWeight, DecayParams, GatedNorm
from pdserve.kernels.weights import Activation, Norm, PackedWeight

Results = Iterator[tuple[str, Tensor]]
"""Each kernel's name, with a result of it or with the state that it wrote."""

QUANTIZED_CASES = (
    (QuantScheme(ValueType.INT8, 32), torch.float16, False),
    (QuantScheme(ValueType.INT4, 64), torch.bfloat16, True),
    (QuantScheme(ValueType.FP4_E2M1, 16), torch.float8_e4m3fn, False),
    (QuantScheme(ValueType.FP8_E4M3, 32), torch.float32, False),
    (QuantScheme(ValueType.FP8_E5M2, 32), torch.float8_e8m0fnu, False),
)
"""Each type of value and each type of scale once, and whether the weight has zeros."""


def first_disagreement(kernels: Kernels, dtype: torch.dtype, pool_dtype: torch.dtype) -> str | None:
    """The name of the first kernel whose result is not that of its reference, or None if all agree."""
    reference = ReferenceKernels(kernels.rounds_inputs, rounds_attention=kernels.rounds_attention)
    # These multiply what they computed themselves, which the reference may round to a neighbouring bfloat16.
    loose = set()
    if kernels.rounds_inputs and dtype is torch.bfloat16:
        loose |= {"mix", "latent_attention"}
    if kernels.rounds_attention:
        loose.add("attention")

    actual_results = _Cases(kernels, dtype, pool_dtype, kernels).run()
    expected_results = _Cases(reference, dtype, pool_dtype, kernels).run()
    for (name, actual), (_, expected) in zip(actual_results, expected_results, strict=True):
        tolerance = 1e-2 if name in loose or actual.dtype is torch.bfloat16 else 2e-3
        if actual.dtype is torch.float8_e4m3fn:
            tolerance = torch.finfo(actual.dtype).eps  # a last bit may round it to a neighbouring number
        if not torch.allclose(actual.float(), expected.float(), rtol=tolerance, atol=tolerance):
            return name
    return None


class _Cases:
    """Runs every kernel of a set on seeded random inputs, which are the same for any set."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype, pool_dtype: torch.dtype, checked: Kernels) -> None:
        """`kernels` round the inputs of quantized weights as the `checked` set does."""
        self._kernels = kernels
        self._checked = checked
        self._dtype = dtype
        self._pool_dtype = pool_dtype
        self._generator = torch.Generator().manual_seed(0)

    def run(self) -> Results:
        yield from self._dense()
        yield from self._quantized()
        yield from self._moe()
        yield from self._attention(_paged_batch())
        yield from self._mla(_paged_batch())
        yield from self._compressed(_paged_batch())
        yield from self._hyper()
        yield from self._ssm(_recurrent_batch())
        yield from self._sampling()

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _dense(self) -> Results:
        kernels = self._kernels
        random = self._random
        for rows in (1, 2, 23):
            for activation in Activation:
                packed = kernels.pack(random(330, 41), self._dtype, random(330), activation)
                packed = replace(packed, scale=random(330) if rows > 1 else None, limit=7.0, alpha=1.7)
                yield "linear", kernels.linear(random(rows, 41), packed, random(rows, packed.out_features))
        table = kernels.pack(random(70, 41), self._dtype)
        yield "embed", kernels.embed(_ints(4, 5, 22, 74, 75), table, random(5, 41), 5, 1.5)
        for center in (False, True):
            x = random(3, 41)
            norm = Norm(random(41), 1e-5, random(41), center)
            yield "norm", kernels.norm(x, norm, random(3, 41) if center else None)
        yield "select", kernels.select_rows(random(5, 41), _ints(4, 0))

    def _quantized(self) -> Results:
        kernels = self._kernels
        for scheme, scale_dtype, has_zeros in QUANTIZED_CASES:
            weight = self._random_quantized(scheme, scale_dtype, has_zeros)
            rounding = self._checked.pack(weight, self._dtype).input_rounding
            packed = replace(kernels.pack(weight, self._dtype), input_rounding=rounding)
            for rows in (1, 2, 11):
                yield "quantized linear", kernels.linear(self._random(rows, weight.in_features), packed)
            yield "quantized embed", kernels.embed(_ints(0, 37, 169), packed)

    def _random_quantized(self, scheme: QuantScheme, scale_dtype: torch.dtype, has_zeros: bool) -> QuantizedWeight:
        """A weight of 170 rows and 72 columns."""
        assert scheme.group_size is not None
        shape = (170, 72 // scheme.value_type.per_byte)
        values = torch.randint(256, shape, dtype=torch.uint8, generator=self._generator)
        if scheme.value_type in FP8_TYPES:
            values &= 0xBF  # a low exponent, and so no NaN
        scales = self._random(170, math.ceil(72 / scheme.group_size)).abs() + 0.1
        zeros = (scales * 4).to(torch.int8) if has_zeros else None
        return QuantizedWeight(scheme, 72, values, scales.to(scale_dtype), zeros, self._random(170) / 16)

    def _moe(self) -> Results:
        moe = self._kernels.moe
        random = self._random

        def stack(rows: int, columns: int, activation: Activation) -> PackedWeight:
            pack = self._kernels.pack
            experts = (pack(random(rows, columns) / 4, self._dtype, random(rows), activation) for _ in range(7))
            return moe.stack_weights(experts, 7)

        logits = random(9, 12)
        grouped = TopKConfig(3, scale=2.5, scoring=Scoring.SIGMOID, bias=random(12) / 4, num_groups=4, topk_groups=2)
        routes = moe.select_experts(logits, grouped)
        yield "route", routes
        yield "route", moe.select_experts(random(9, 12), TopKConfig(3, renormalize=False))
        up = stack(38, 41, Activation.SWIGLU)
        down = stack(41, 19, Activation.NONE)
        yield "mix", moe.fused_moe(random(9, 41), routes, up, down, 2, random(9, 41))
        yield "add_rows", moe.gated_add(random(3, 41), random(3, 41), random(3, 1))

    def _attention(self, batch: ForwardBatch) -> Results:
        kernels = self._kernels
        random = self._random
        yield "rotation", kernels.rope_cos_sin(batch.positions, random(20).abs(), 1.5)
        for dim in (40, 64):
            kv_cache = random(14, 2, 2, 16, dim).to(self._pool_dtype)
            yield "attention", kernels.attention(random(21, 6 * dim), kv_cache, batch, 0.2, None)
            q = random(21, 6 * dim)
            yield "attention", kernels.attention(q, kv_cache, batch, 0.2, 9, random(6), 2.0, random(21, 6 * dim))
            yield "attention", kernels.attention(q, kv_cache, batch, 0.2, 9, chunked=True)
            qk_norms = (Norm(random(dim), 1e-5), Norm(random(dim), 1e-5))
            yield "write_kv", kernels.write_kv(random(21, 10 * dim), kv_cache, batch, random(21, dim), qk_norms)
            yield "write_kv", kv_cache
        qkv = random(21, 10 * dim)
        mean_squares = kernels.qk_mean_squares(qkv, 6 * dim, 2 * dim, 0.5)
        yield "qk_mean_squares", mean_squares
        qk_norms = (Norm(random(6 * dim), 1e-5), Norm(random(2 * dim), 1e-5))
        options = (Norm(random(dim), 1e-5), QueryScale(0.5, 3, 1), mean_squares)
        yield "write_kv", kernels.write_kv(qkv, kv_cache, batch, None, qk_norms, *options)
        yield "write_kv", kv_cache
        yield "multiply", kernels.multiply(random(3, 41), random(3, 41))

    def _mla(self, batch: ForwardBatch) -> Results:
        mla = self._kernels.mla
        random = self._random

        def stack(rows: int, columns: int) -> PackedWeight:
            heads = (self._kernels.pack(random(rows, columns) / 3, self._dtype) for _ in range(3))
            return self._kernels.moe.stack_weights(heads, 3)

        kv_cache = random(14, 1, 1, 16, 27).to(self._pool_dtype)
        cos_sin = random(21, 6)
        index_rope = RopeSlice(cos_sin, 0, interleaved=False)
        topk_indices = mla.select_tokens(random(21, 20 * 27), random(21, 20), kv_cache, batch, index_rope, 50)
        yield "select_tokens", topk_indices
        w_uk = stack(21, 10)
        w_uv = stack(13, 21)
        rope = RopeSlice(cos_sin, 10, interleaved=True)
        for chosen in (None, topk_indices):
            yield "latent_attention", mla.attention(random(21, 3 * 16), kv_cache, batch, rope, w_uk, w_uv, 0.2, chosen)
        mla.write(random(21, 27), kv_cache, batch, Norm(random(21), 1e-5), RopeSlice(cos_sin, 21, interleaved=True))
        yield "write_latent", kv_cache

    def _compressed(self, batch: ForwardBatch) -> Results:
        compressed = self._kernels.compressed
        random = self._random

        def cache(width: int, dtype: torch.dtype = self._pool_dtype) -> Tensor:
            return random(14, 1, 1, 16, width).to(dtype)

        cos_sin = random(21, 6)
        settings = WindowAttention(9, 0.2, random(3), 1e-5)
        for ratio, num_gates in ((3, 2 * 22), (20, 22)):
            compressor = Compressor(random(ratio, num_gates), Norm(random(22), 1e-5), random(3).abs(), 1.5)
            # Float32 inputs leave the slices one rounding, so the two sets are at most one step apart.
            entries = Entries(compressor, cache(2 * num_gates, torch.float32), cache(math.ceil(22 / ratio)))
            topk_indices = compressed.select_entries(random(21, 20 * 22), random(21, 20), entries, batch, cos_sin, 5)
            yield "select_entries", topk_indices
            for seen in ((None, None), (entries, None), (entries, topk_indices)):
                q = random(21, 3 * 22)
                yield "compressed_attention", compressed.attention(q, cache(22), batch, cos_sin, settings, *seen)
            compressed.compress(random(21, 2 * num_gates), entries, batch)
            yield "compress", entries.inputs
            yield "compress", entries.slices
        stack = self._kernels.moe.stack_weights((self._kernels.pack(random(37, 22), self._dtype) for _ in range(3)), 3)
        yield "grouped_linear", compressed.grouped_linear(random(5, 3 * 22), stack)

    def _hyper(self) -> Results:
        hyper = self._kernels.hyper
        random = self._random
        streams = random(5, 4 * 21)
        gates = hyper.gates(streams, HyperConnection(4, random(24, 84) / 9, random(24), random(24), 1e-5, 1e-6, 20))
        yield "hyper_gates", gates
        yield "hyper_expand", hyper.expand(random(5, 21), 4)
        yield "hyper_collapse", hyper.collapse(streams, gates, 4)
        yield "hyper_combine", hyper.combine(random(5, 21), streams, gates)

    def _ssm(self, batch: ForwardBatch) -> Results:
        ssm = self._kernels.ssm
        random = self._random
        conv_state = random(7, 2, 2, 1, 3 * 21)
        values = random(44, 4 * 21)
        yield "convolve", ssm.causal_conv1d(values, ConvWeight(random(4, 84), random(84)), conv_state, batch)
        yield "convolve", conv_state
        state = random(7, 4, 1, 1, 11 * 21)
        keys = random(44, 44)
        decay = DecayParams(random(4).abs() / 9, random(4), (0.1, 2.0))
        yield "mamba", ssm.mamba(values, keys, random(44, 4), decay, random(4), state, batch)
        yield "mamba", state
        yield "delta", ssm.gated_delta(values, keys, random(44, 8), decay, state, batch)
        yield "delta", state
        yield "squares", ssm.sum_squares(values, random(44, 84), GatedNorm(random(84), 1e-5, 168, False), 1, 2)
        yield "gate", ssm.gated_norm(values, random(44, 84), GatedNorm(random(84), 1e-5, 21, True))

    def _sampling(self) -> Results:
        params = torch.tensor([(0, 0, 1, 0, 0), (1, 0, 1, 0, 0.6), (0.7, 9, 0.8, 0.05, 0.4)], dtype=torch.float64)
        for bitmasks in (None, self._random(3, 10).view(torch.int32)):
            yield "sample", self._kernels.sample(self._random(3, 301), params, bitmasks)


def _ints(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _batch(**columns: Tensor) -> ForwardBatch:
    """A batch whose other columns are empty."""
    return ForwardBatch(**dict.fromkeys(COLUMNS, _ints()) | columns)


def _paged_batch() -> ForwardBatch:
    """A chunk of 20 tokens that follows 130 others, and one decoding token that follows 40, in pages of 16."""
    positions = _ints(*range(130, 150), 40)
    page_table = _ints(*range(13, 0, -1))
    table_start_of_row = _ints(*[0] * 20, 10)
    slot_mapping = page_table[table_start_of_row + positions // 16] * 16 + positions % 16
    return _batch(
        input_ids=positions,
        positions=positions,
        slot_mapping=slot_mapping,
        query_start_loc=_ints(0, 20, 21),
        seq_lens=_ints(150, 41),
        page_table_starts=_ints(0, 10),
        page_table=page_table,
        window_slot_mapping=slot_mapping,
        window_page_table_starts=_ints(0, 10),
        window_page_table=page_table,
    )


def _recurrent_batch() -> ForwardBatch:
    """A little more than one chunk of a scan, with a snapshot; one decoding token; and one with two drafts."""
    return _batch(
        query_start_loc=_ints(0, 40, 41, 44),
        state_pages=_ints(2, 0, 4),
        snapshot_pages=_ints(1, -1, 5),
        snapshot_rows=_ints(35, 1, 2),
        draft_state_pages=_ints(*[-1] * 42, 6, 3),
    )
