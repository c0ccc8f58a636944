import pytest
import torch

from pdserve.kernels.quantized import QuantizedWeight, QuantScheme, ValueType, cat_rows
from pdserve.kernels.reference.kernels import ReferenceKernels
from tests.support.quantized_weights import KINDS, random_quantized


def test_the_first_value_of_a_byte_is_in_its_low_bits():
    values = torch.tensor([[0xF1, 0x08]], dtype=torch.uint8)
    assert QuantizedWeight(QuantScheme(ValueType.INT4), 4, values).dequantize().tolist() == [[-7, 7, 0, -8]]
    assert QuantizedWeight(QuantScheme(ValueType.FP4_E2M1), 3, values).dequantize().tolist() == [[0.5, -6, 0]]


@pytest.mark.parametrize("kind", KINDS)
def test_cutting_and_joining_change_no_number(kind):
    weight = random_quantized(kind, 9, 330)
    whole = weight.dequantize()
    assert torch.equal(cat_rows([weight[4:], weight[torch.tensor([3, 0])]]).dequantize(), whole[[4, 5, 6, 7, 8, 3, 0]])
    inside_a_byte = (range(7, 14), range(7, 99))
    for shard in (range(330), range(128, 330), range(64, 200), range(16, 30), range(34, 99), *inside_a_byte):
        assert torch.equal(weight.columns(shard).dequantize(), whole[:, shard.start : shard.stop])


def test_weights_that_are_quantized_differently_are_not_joined():
    with pytest.raises(ValueError, match="quantized differently"):
        cat_rows([random_quantized("int4", 2, 64), random_quantized("mxfp4", 2, 64)])


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_kernels_keep_a_weight_at_its_size(kind):
    kernels = ReferenceKernels()
    weight = random_quantized(kind, 9, 330)
    packed = kernels.pack(weight, torch.bfloat16)
    x = torch.randn(3, 330, generator=torch.Generator().manual_seed(0))
    assert packed.nbytes == weight.nbytes
    torch.testing.assert_close(kernels.linear(x, packed), x @ weight.dequantize().T)
    assert torch.equal(kernels.embed(torch.tensor([7, 2]), packed), weight.dequantize()[[7, 2]])
