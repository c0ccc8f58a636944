"""Reading quantized checkpoints, against what the formats' libraries dequantize them to."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from pdserve.errors import StartupError
from pdserve.kernels.quantized import QuantizedWeight
from pdserve.models.loading.checkpoint import Checkpoint
from pdserve.models.loading.digest import weights_digest
from pdserve.models.quantization.stored_tensor import StoredTensor
from tests.support.families import CASES
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases, need
from tests.support.quantize import FORMATS, FP8, QUANTIZABLE, fp8, mxfp4, pack_words, write_quantized
from tests.support.quantizer_libraries import LIBRARY_FORMATS
from tests.support.ranks import Ranks, assert_matches

ROOT = Path(__file__).parents[3]
QUANTIZERS = ROOT / ".venv/quantizers"
MODULE = "layers.0.mlp.down_proj"
NAME = f"{MODULE}.weight"
SHAPE = (64, 320)
BLOCKS = FP8 | {"weight_block_size": [16, 24]}
MATRIX_FORMATS = [name for name, each in FORMATS.items() if each.quantize]
QUICK = ("fp8-block", "modelopt-nvfp4", "ct-w4a16-asymmetric", "awq", "gptq")
EVERY_FORMAT = cases(*QUICK, rest=[name for name in MATRIX_FORMATS if name not in QUICK])


def checkpoint(folder, quantization, tensors):
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    return Checkpoint(folder)


def layer(name, shape=SHAPE):
    """A random layer's tensors in a format, and what they dequantize to."""
    torch.manual_seed(0)
    return FORMATS[name].quantize(torch.randn(shape) * torch.rand(shape[0], 1).add(0.1))


def layer_checkpoint(folder, name, parts, **changes):
    declaration = {"quant_method": "modelopt"} | FORMATS[name].settings | changes
    return checkpoint(folder, declaration, {f"{MODULE}.{leaf}": tensor for leaf, tensor in parts.items()})


def assert_equal(ours, expected, name=""):
    """Bit for bit, but for the order in which NVFP4's two scales are multiplied."""
    torch.testing.assert_close(ours, expected, rtol=3e-7 if "nvfp4" in name or "mixed" in name else 0, atol=0)


def assert_any_shard_matches(stored, expected, name="", transposed=False):
    edges = [st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True) for size in expected.shape]
    shape = tuple(expected.shape)

    @settings(max_examples=15, deadline=None)
    @given(st.tuples(*edges), st.integers(0, expected.ndim))
    def check(pairs, axes):
        cuts = [range(*sorted(pair)) for pair in pairs]
        slices = tuple(slice(cut.start, cut.stop) for cut in cuts)
        assert_equal(stored.read(NAME, shape, *cuts[:axes]), expected[slices[:axes]], name)

        cuts = [*(cut[:1] for cut in cuts[:-2]), *cuts[-2:]]
        matrix = expected[tuple(slice(cut.start, cut.stop) for cut in cuts)].flatten(0, -2)
        weight = stored.read_weight(NAME, shape, *cuts, transposed=transposed)
        assert_equal(weight.dequantize(), matrix.T if transposed else matrix, name)

    check()


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_any_shard_of_a_format_is_read_exactly_and_stays_narrow(tmp_path, name):
    parts, expected = layer(name)
    stored = layer_checkpoint(tmp_path, name, parts)
    assert_any_shard_matches(stored, expected, name)
    whole = stored.read_weight(NAME, SHAPE)
    assert stored.nbytes(NAME, torch.bfloat16) == whole.nbytes < 1.1 * sum(each.nbytes for each in parts.values())
    assert stored.group_size(NAME) == whole.scheme.group_size
    assert (stored.sizes, stored.dtype) == ({NAME: expected.numel()}, "bfloat16")


@pytest.fixture(scope="module")
def written_by_libraries(tmp_path_factory):
    need(QUANTIZERS.exists(), "the quantizers' libraries, which `make test-all` installs")
    folder = tmp_path_factory.mktemp("libraries") / "model"
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "llama"}')
    torch.manual_seed(0)
    save_file({NAME: torch.randn(256, 384) * torch.rand(256, 1).add(0.1)}, folder / "model.safetensors")
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{QUANTIZERS}", "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-m", "tests.support.quantizer_libraries", folder], env=environment, check=True)
    return folder


@pytest.mark.matrix
@pytest.mark.parametrize("name", LIBRARY_FORMATS)
def test_what_modelopt_autoawq_and_auto_round_write_is_read_as_they_read_it(written_by_libraries, name):
    expected = load_file(written_by_libraries.with_name(f"model-{name}-dequantized") / "model.safetensors")[NAME]
    original = load_file(written_by_libraries / "model.safetensors")[NAME]
    assert (expected - original).norm() < 0.15 * original.norm()
    assert_any_shard_matches(Checkpoint(written_by_libraries.with_name(f"model-{name}")), expected, name)


@pytest.mark.parametrize(
    ("quantization", "shape", "block", "suffix", "form"),
    [
        (BLOCKS, (1100, 50), (16, 24), "_scale_inv", torch.clone),
        (BLOCKS, (3, 40, 50), (16, 24), "_scale_inv", torch.clone),
        (BLOCKS | {"scale_fmt": "ue8m0"}, (40, 50), (16, 24), "_scale_inv", torch.clone),
        (BLOCKS | {"scale_fmt": "ue8m0"}, (40, 50), (16, 24), "_scale_inv", lambda s: s.view(torch.float8_e8m0fnu)),
        (BLOCKS | {"weight_block_size": None}, (3, 40, 50), (40, 50), "_scale_inv", torch.clone),
        (FP8, (40, 50), (40, 50), "_scale", torch.squeeze),
        ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, (40, 50), (1, 50), "_scale", torch.flatten),
        ({"quant_algo": "FP8_PB_WO"}, (300, 256), (128, 128), "_scale", lambda s: s[:, None, :, None]),
        ({"quant_algo": "FP8"}, (40, 50), (1, 50), "_scale", torch.flatten),
        (BLOCKS, (4, 96), (1, 96), "_scale", torch.clone),
    ],
    ids=[
        "ragged",
        "stacked",
        "bytes",
        "e8m0",
        "by expert",
        "by tensor",
        "by row",
        "modelopt",
        "modelopt's plain name",
        "rows like blocks",
    ],
)
def test_fp8_scales_are_understood_in_any_exporters_shape(tmp_path, quantization, shape, block, suffix, form):
    torch.manual_seed(0)
    values, scales, expected = fp8(torch.randn(shape), block, "scale_fmt" in quantization)
    assert_any_shard_matches(checkpoint(tmp_path, quantization, {NAME: values, NAME + suffix: form(scales)}), expected)


@pytest.mark.parametrize("block", [(16, 24), (40, 50), (1, 50)])
def test_fp8_that_is_stored_as_inputs_by_outputs_is_transposed(tmp_path, block):
    torch.manual_seed(0)
    values, scales, expected = fp8(torch.randn(2, 40, 50), block)
    stored = checkpoint(tmp_path, BLOCKS, {NAME: values, f"{NAME}_scale_inv": scales})
    assert_any_shard_matches(stored, expected, transposed=True)


def test_any_shard_of_gpt_oss_experts_is_read_exactly(tmp_path):
    torch.manual_seed(0)
    blocks, scales, expected = mxfp4(3, 96, 10)
    stored = checkpoint(tmp_path, {"quant_method": "mxfp4"}, {f"{NAME}_blocks": blocks, f"{NAME}_scales": scales})
    assert_any_shard_matches(stored, expected, transposed=True)
    assert stored.nbytes(NAME, torch.bfloat16) == blocks.nbytes + scales.nbytes


def test_gptq_has_outputs_as_rows_where_the_unquantized_layer_does_not(tmp_path):
    parts, expected = layer("gptq")
    weight = layer_checkpoint(tmp_path, "gptq", parts).read_weight(NAME, SHAPE[::-1], range(32, 96), transposed=True)
    assert weight.zeros is None
    assert_equal(weight.dequantize(), expected[:, 32:96])


def test_an_unquantized_matrix_is_cut_out_of_its_stack(tmp_path):
    experts = torch.randn(3, 8, 6)
    stored = checkpoint(tmp_path, None, {"w": experts, "norm": torch.ones(8).half()})
    assert torch.equal(stored.read_weight("w", (3, 8, 6), range(1, 2), range(4), transposed=True), experts[1, :4].T)
    assert (stored.nbytes("w", torch.float16), stored.nbytes("norm", torch.float16)) == (288, 32)


def test_padding_in_the_last_packed_word_is_dropped(tmp_path):
    parts, expected = layer("ct-w4a16-channel", (16, 100))
    stored = layer_checkpoint(tmp_path, "ct-w4a16-channel", parts)
    assert_any_shard_matches(stored, expected)
    with pytest.raises(StartupError, match=r"config\.json implies"):
        stored.read_weight(NAME, (16, 104))


def test_a_gptq_zero_of_0_wraps_around_and_is_reported(tmp_path, caplog):
    parts, _ = layer("gptq-asymmetric")
    parts["qzeros"][0, 0] = pack_words(torch.tensor([15, 3, 4, 5, 6, 7, 8, 9]), 4)
    weight = layer_checkpoint(tmp_path, "gptq-asymmetric", parts).read_weight(NAME, SHAPE)
    assert weight.zeros[:3, 0].tolist() == [0, 4, 5]
    assert "zeros of 0" in caplog.text


def test_gptq_modules_may_have_settings_of_their_own(tmp_path):
    parts, expected = layer("gptq-8bit")
    dynamic = {"+:.*down_proj": {"bits": 8}, "-:.*gate": {}}
    assert_equal(layer_checkpoint(tmp_path, "gptq", parts, dynamic=dynamic).read(NAME, SHAPE), expected)


@pytest.mark.parametrize("name", cases("awq", rest=["gptq", "ct-w4a16-asymmetric", "fp8-block", "modelopt-nvfp4"]))
@pytest.mark.parametrize("shard", [(range(16, 32), range(256)), (range(64), range(64, 128))], ids=["rows", "columns"])
def test_a_quarter_of_a_weight_takes_a_quarter_from_the_file(tmp_path, monkeypatch, name, shard):
    parts, _ = layer(name, (64, 256))
    parts.pop("g_idx", None)
    stored = layer_checkpoint(tmp_path, name, parts)
    taken, read = [], StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", lambda *arguments: taken.append(read(*arguments)) or taken[-1])
    assert isinstance(stored.read_weight(NAME, (64, 256), *shard), QuantizedWeight)
    assert sum(each.nbytes for each in taken) / sum(each.nbytes for each in parts.values()) == pytest.approx(0.25, 0.02)


def digest(folder, row_cuts=(), column_cuts=(), method=Checkpoint.read_weight):
    """That of ranks which each read one piece."""
    rows, columns = ([0, *cuts, size] for cuts, size in zip((row_cuts, column_cuts), SHAPE, strict=True))
    ranks = []
    for row_edges, column_edges in itertools.product(itertools.pairwise(rows), itertools.pairwise(columns)):
        rank = Checkpoint(folder)
        method(rank, NAME, SHAPE, range(*row_edges), range(*column_edges))
        ranks.append(rank.digests)
    return weights_digest(ranks)


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_the_digest_follows_every_tensor_but_not_the_shards(tmp_path, name):
    parts, _ = layer(name)
    layer_checkpoint(tmp_path, name, parts)
    whole = digest(tmp_path)
    assert digest(tmp_path, [21], [18, 48, 52, 160]) == whole
    assert digest(tmp_path, [], [33], Checkpoint.read) == whole

    is_symmetric = Checkpoint(tmp_path).read_weight(NAME, SHAPE).zeros is None
    for leaf in parts.keys() - {"input_scale", "weight_shape", "g_idx", "qzeros" if is_symmetric else None}:
        changed = parts[leaf].contiguous().clone()
        changed.view(-1).view(torch.uint8)[-changed.itemsize] ^= 8
        layer_checkpoint(tmp_path, name, parts | {leaf: changed})
        assert digest(tmp_path) != whole, leaf


@pytest.mark.parametrize(("power", "dtype"), [(0, "float16"), (17, "bfloat16"), (-26, "bfloat16")])
def test_fp8_weights_beside_float16_tensors_get_float16_only_if_it_has_the_range(tmp_path, monkeypatch, power, dtype):
    torch.manual_seed(0)
    values, scales, _ = fp8(torch.randn(40, 50) * 2.0**power, (16, 24))
    stored = checkpoint(tmp_path, BLOCKS, {"w": values, "w_scale_inv": scales, "norm": torch.ones(40).half()})
    keys, read = [], StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", lambda tensor: keys.append(tensor.key) or read(tensor))
    assert stored.dtype == dtype
    assert keys == ["w_scale_inv"]


@pytest.mark.parametrize(
    ("tensors", "scales"),
    [
        ({"k_scale": 0.5, "v_scale": [2.0]}, (0.5, 2.0)),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 2.0}, (0.5, 2.0)),
        ({"qkv_proj.k_scale": 0.5, "qkv_proj.v_scale": 2.0}, (0.5, 2.0)),
        ({"kv_scale": 0.25}, (0.25, 0.25)),
        ({"k_scale": [[[0.5]], [[4.0]]], "v_scale": [[[2.0]], [[1.0]]]}, (4.0, 2.0)),
        ({"q_scale": 3.0}, None),
    ],
)
@pytest.mark.parametrize("attention", ["model.layers.1.self_attn", "backbone.layers.1.mixer"])
def test_kv_scales_are_found_under_any_exporters_name_and_are_in_the_digest(tmp_path, attention, tensors, scales):
    def read(factor):
        named = {f"{attention}.{name}": torch.tensor(value) * factor for name, value in tensors.items()}
        stored = checkpoint(tmp_path, None, named)
        assert not stored.sizes
        return stored.kv_scales(attention.partition(".")[2]), stored.digests

    assert read(1)[0] == scales
    assert scales is None or read(1)[1] != read(2)[1]


KV_SCALES = {"k_scale": 0.5, "v_scale": 2.0}


@pytest.mark.parametrize(
    ("quantization", "tensors", "cause"),
    [
        (None, {"k_scale": 1.0}, "no v_scale"),
        (None, {"k_scale": 1.0, "v_scale": 0.0}, "v_scale must be a positive"),
        (None, {"kv_scale": torch.nan}, "kv_scale must be a positive"),
        ({"quant_method": "modelopt", "quantization": {"kv_cache_quant_algo": "INT8"}}, KV_SCALES, '"INT8"'),
        ({"quant_algo": "FP8", "kv_cache_scheme": {"type": "float", "num_bits": 4}}, KV_SCALES, '"num_bits": 4'),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "int"}}, KV_SCALES, '"type": "int"'),
    ],
)
def test_only_an_fp8_cache_refuses_kv_scales_that_it_cannot_use(tmp_path, quantization, tensors, cause):
    wide = checkpoint(tmp_path, quantization, {f"attn.{name}": torch.tensor(value) for name, value in tensors.items()})
    assert (wide.kv_scales("attn"), wide.digests) == (None, {})
    with pytest.raises(StartupError, match=f"{cause}.* --kv-cache-dtype bfloat16"):
        Checkpoint(tmp_path, fp8_cache=True).kv_scales("attn")


@pytest.mark.parametrize("leaf", ["k_bias", "act_scale", "input_quantizer._amax"])
def test_what_calibration_left_in_a_layer_is_ignored(tmp_path, leaf):
    parts, expected = layer("modelopt-fp8")
    stored = layer_checkpoint(tmp_path, "modelopt-fp8", parts | {leaf: torch.ones(1)})
    assert_equal(stored.read(NAME, SHAPE), expected)


def filled(value):
    """Damage that sets every byte."""

    def damage(tensor):
        return torch.full((tensor.nbytes,), value, dtype=torch.uint8).view(tensor.dtype).view(tensor.shape)

    return damage


ONE = torch.ones(1)
DAMAGE = [  # a format, a tensor, what becomes of it (None removes it), and the error
    ("fp8-block", "weight_scale_inv", None, "F8_E4M3 without scales"),
    ("fp8-block", "weight", torch.Tensor.bfloat16, "BF16 with scales"),
    ("fp8-block", "weight", lambda old: old.view(torch.int8), "I8 with scales"),
    ("fp8-block", "weight", lambda old: old[:60], r"config\.json implies"),
    ("fp8-block", "weight", filled(0x7F), "NaN or infinite values"),
    ("fp8-block", "weight", filled(0xFF), "NaN or infinite values"),
    ("fp8-block", "weight_scale_inv", torch.t, "does not suit"),
    ("fp8-block", "weight_scale_inv", filled(0xFF), "not finite"),
    ("fp8-block", "weight_scale_inv", torch.Tensor.int, "not FP8 scales"),
    ("fp8-block", "weight_scale", ONE, "has both"),
    ("fp8-block", "weight_scale_2", ONE, "does not suit its FP8 weight"),
    ("fp8-block", "pre_quant_scale", torch.ones(320), "pre_quant_scale rescales"),
    ("fp8-block", "weight_offset", ONE, "has the tensor .*weight_offset"),
    ("fp8-ue8m0", "weight_scale_inv", filled(0xFF), "not finite"),
    ("modelopt-nvfp4", "weight_scale_2", None, "needs one weight_scale_2"),
    ("modelopt-nvfp4", "weight_scale_2", torch.ones(2), "does not suit its NVFP4 weight"),
    ("modelopt-nvfp4", "weight_scale_2", filled(0xFF), "not finite"),
    ("modelopt-nvfp4", "weight_scale", lambda old: old.view(torch.uint8), "not NVFP4 scales"),
    ("modelopt-nvfp4", "svdquant_lora_a", ONE, "svdquant_lora_a"),
    ("ct-nvfp4", "weight_global_scale", torch.zeros(1), "not finite"),
    ("ct-mxfp4", "weight_scale", torch.Tensor.float, "not MXFP4 scales"),
    ("ct-w4a16", "weight_g_idx", torch.arange(320) % 10, "reorders the groups"),
    ("ct-w4a16", "weight_shape", torch.tensor([64, 300]), "holds a weight of"),
    ("ct-w4a16", "weight_zero_point", torch.ones(64, 10, dtype=torch.int8), "symmetric, but"),
    ("ct-w4a16-asymmetric", "weight_zero_point", None, "lacks its weight_zero_point"),
    ("ct-w4a16-asymmetric", "weight_zero_point", lambda old: old[1:], "does not suit"),
    ("awq", "qzeros", None, "lacks its qzeros"),
    ("awq", "scales", None, "I32 without scales"),
    ("awq", "qweight", torch.t, "do not suit AWQ"),
    ("awq", "act.scales", ONE, "rescales"),
    ("awq", "weight", torch.ones(SHAPE), "has both"),
    ("gptq", "g_idx", lambda old: old.flip(0), "desc_act"),
    ("gptq", "qzeros", filled(0x88), "Check its sym and checkpoint_format"),
    ("gptq", "scales", lambda old: old[:5], "do not suit GPTQ with 4 bits and group_size 32"),
    ("gptq", "scales", filled(0xFF), "not finite"),
    ("gptq", "lora_A.weight", ONE, "lora_A"),
]


@pytest.mark.parametrize(("name", "leaf", "damage", "cause"), DAMAGE, ids=[f"{each[0]} {each[1]}" for each in DAMAGE])
def test_a_damaged_or_unknown_tensor_is_refused_by_name(tmp_path, name, leaf, damage, cause):
    parts, _ = layer(name)
    old = parts.pop(leaf, None)
    if damage is not None:
        parts[leaf] = damage(old) if callable(damage) else damage
    with pytest.raises(StartupError, match=cause):
        layer_checkpoint(tmp_path, name, parts).read_weight(NAME, SHAPE)


VALUES = torch.ones(4, 96).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("quantization", "tensors", "cause"),
    [
        (None, {"w": VALUES, "w_scale_inv": ONE}, "declare no quantization"),
        (BLOCKS, {"w": VALUES, "w_scale": torch.ones(4)}, "is ambiguous"),
        ({"quant_method": "mxfp4"}, {"w_blocks": VALUES.view(torch.uint8), "w_scales": ONE}, "not MXFP4"),
    ],
)
def test_tensors_that_the_config_does_not_explain_are_refused(tmp_path, quantization, tensors, cause):
    with pytest.raises(StartupError, match=cause):
        checkpoint(tmp_path, quantization, tensors).read("w", (4, 96))


@pytest.mark.parametrize(
    "case",
    cases(
        "qwen3 fp8-block",
        rest=[
            *(f"{family} fp8-block" for family in ("deepseek_v3", "qwen3_moe", "qwen3_next")),
            *("llama modelopt-mixed", "llama ct-w4a16", "gpt_oss mxfp4"),
        ],
    ),
)
def test_a_model_equals_its_dequantized_form_and_has_one_digest(tmp_path, case):
    family, name = case.split()
    plain = save_tiny(tmp_path / "plain", family, **CASES[family][1] | QUANTIZABLE)
    quantized, dequantized = write_quantized(plain, name)
    split, whole = Ranks(quantized, "reference", tp=2, pp=2), Ranks(quantized, "reference")
    assert_matches(split, Oracle(dequantized), [prompt(9), prompt(30)])
    assert weights_digest(model.digests for model in split.models) == weights_digest([whole.models[0].digests])
