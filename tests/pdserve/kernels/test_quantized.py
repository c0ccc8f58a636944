"""The C++ matmuls on quantized weights."""

from dataclasses import replace

import pytest
import torch

from pdserve.kernels.cpu.kernels import CpuKernels
from pdserve.kernels.quantized import QuantizedWeight, QuantScheme, ValueType
from pdserve.kernels.reference.kernels import ReferenceKernels
from pdserve.kernels.weights import Activation
from tests.support.isa_variants import variants
from tests.support.quantized_weights import KINDS, random_quantized

REFERENCE = ReferenceKernels()
DTYPES = (torch.bfloat16, torch.float32)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def pack_both(kernels, weight, dtype, bias=None, activation=Activation.NONE):
    """The weight for these kernels, and for reference kernels that round as they do."""
    packed = kernels.pack(weight, dtype, bias, activation)
    return packed, replace(REFERENCE.pack(weight, dtype, bias, activation), input_rounding=packed.input_rounding)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_products_match_the_reference_and_no_row_depends_on_another(kernels, kind, dtype):
    for columns, activation in ((7, Activation.NONE), (144, Activation.SWIGLU), (301, Activation.GELU_TANH)):
        packed, expected = pack_both(kernels, random_quantized(kind, 330, columns), dtype, random(330), activation)
        x = random(131, columns)
        residual = random(131, packed.out_features)
        whole = kernels.linear(x, packed, residual)
        torch.testing.assert_close(whole, REFERENCE.linear(x, expected, residual), rtol=1e-4, atol=1e-4)
        for rows in (1, 2, 3, 4, 5, 6, 17, 40):
            assert torch.equal(kernels.linear(x[9 : 9 + rows], packed, residual[9 : 9 + rows]), whole[9 : 9 + rows])


@pytest.mark.parametrize("kind", KINDS)
def test_a_weight_smaller_than_a_panel_takes_an_empty_batch_and_a_single_row(kernels, kind):
    packed, expected = pack_both(kernels, random_quantized(kind, 1, 1), torch.bfloat16)
    assert kernels.linear(random(0, 1), packed).shape == (0, 1)
    torch.testing.assert_close(kernels.linear(random(1, 1), packed), REFERENCE.linear(random(1, 1), expected))


@pytest.mark.parametrize("kind", KINDS)
def test_rounded_inputs_change_a_product_by_less_than_one_percent(kernels, kind):
    weight = random_quantized(kind, 64, 512)
    x = random(8, 512)
    exact = x @ weight.dequantize().T
    for dtype, bound in ((torch.bfloat16, 1e-2), (torch.float16, 1e-2), (torch.float32, 1e-6)):
        error = kernels.linear(x, kernels.pack(weight, dtype)) - exact
        assert (error.norm(dim=1) / exact.norm(dim=1)).max() < bound


@pytest.mark.parametrize("variant", variants("avx2", "avx512"), indirect=True)  # the others have only one way
@pytest.mark.parametrize("kind", KINDS)
def test_a_processor_without_a_dot_product_instruction_gets_the_same_bits(variant, kind):
    with_it, without_it = CpuKernels(variant, threads=1), CpuKernels(variant, threads=1)
    without_it._library.has_int8_dot = False
    packed = with_it.pack(random_quantized(kind, 330, 144), torch.bfloat16)
    for rows in (1, 2, 11):
        assert torch.equal(with_it.linear(random(rows, 144), packed), without_it.linear(random(rows, 144), packed))


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    ("value_type", "byte"),
    [(ValueType.INT8, 0x80), (ValueType.INT8, 0x7F), (ValueType.INT4, 0xFF), (ValueType.FP4_E2M1, 0x77)],
)
def test_the_largest_products_do_not_overflow(variant, value_type, byte, native):
    kernels = CpuKernels(variant, threads=1)
    kernels._library.has_int8_dot &= native
    weight = QuantizedWeight(QuantScheme(value_type), 64, torch.full((5, 64 // value_type.per_byte), byte).byte())
    x = torch.tensor([[127.0], [-127.0], [127.0]]).repeat(1, 64)
    assert torch.equal(kernels.linear(x, kernels.pack(weight, torch.bfloat16)), x @ weight.dequantize().T)


@pytest.mark.parametrize("kind", ["int8", "int4 with zeros", "nvfp4", "fp8 by block"])
def test_an_input_that_is_not_finite_reaches_every_output_of_its_row(kernels, kind):
    x = random(5, 100)
    x[0, 3], x[1, 99], x[2], x[3] = torch.nan, -torch.inf, 0, 1e-40
    out = kernels.linear(x, kernels.pack(random_quantized(kind, 40, 100), torch.bfloat16))
    assert not out[:2].isfinite().any()
    assert out[2:].isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
def test_an_embedding_is_read_exactly_from_the_packed_weight(kernels, kind):
    weight = random_quantized(kind, 70, 141)
    ids = torch.arange(3, 77, dtype=torch.int32)
    found = kernels.embed(ids, kernels.pack(weight, torch.bfloat16), first_id=5)
    assert torch.equal(found, torch.cat([torch.zeros(2, 141), weight.dequantize(), torch.zeros(2, 141)]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_experts_give_the_bits_of_their_plain_products(kernels, kind, dtype):
    ups = [kernels.pack(random_quantized(kind, 100, 72, n), dtype, random(100), Activation.SWIGLU) for n in range(3)]
    downs = [kernels.pack(random_quantized(kind, 72, 50, n), dtype) for n in range(3)]
    stacks = (kernels.moe.stack_weights(ups, 3), kernels.moe.stack_weights(downs, 3))
    x = random(20, 72)
    routes = torch.stack([random(20, 3).argmax(1), torch.ones(20)], dim=1)  # one expert each, with a weight of 1
    mixed = kernels.moe.fused_moe(x, routes, *stacks, 0)
    for row, expert in enumerate(routes[:, 0].int().tolist()):
        assert torch.equal(mixed[row], kernels.linear(kernels.linear(x[row : row + 1], ups[expert]), downs[expert])[0])


@pytest.mark.parametrize("kind", KINDS)
def test_packing_adds_no_byte(kernels, kind):
    weight = random_quantized(kind, 64, 384)
    assert kernels.pack(weight, torch.bfloat16).nbytes == weight.nbytes


@pytest.mark.parametrize("kind", ["int8", "int4 with zeros", "mxfp4"])
def test_the_lm_head_rounds_its_inputs_in_smaller_groups(kernels, kind):
    weight = random_quantized(kind, 64, 160)
    layer = kernels.pack(weight, torch.bfloat16)
    head = kernels.as_lm_head(layer)
    x = random(9, 160)
    expected = replace(REFERENCE.pack(weight, torch.bfloat16), input_rounding=head.input_rounding)
    assert head.input_rounding.group_size < layer.input_rounding.group_size
    torch.testing.assert_close(kernels.linear(x, head), REFERENCE.linear(x, expected), rtol=1e-4, atol=1e-4)
