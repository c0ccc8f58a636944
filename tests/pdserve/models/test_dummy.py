"""Random weights have the formats that a model's configs declare."""

import pytest
import torch

from pdserve.errors import StartupError
from pdserve.models.loading.checkpoint import Checkpoint
from pdserve.models.loading.declared_schemes import declared_scheme
from pdserve.models.loading.dummy import DummyCheckpoint
from pdserve.models.quantization.config import find_declarations
from tests.support.engine import generate, load
from tests.support.families import CASES
from tests.support.models import save_tiny
from tests.support.needs import cases
from tests.support.quantize import FORMATS, QUANTIZABLE, edit_config, write_quantized

CPU, META = torch.device("cpu"), torch.device("meta")
Q, GATE, EXPERT = "layers.1.self_attn.q_proj", "layers.1.mlp.gate_proj", "layers.10.mlp.experts.3.up_proj"
MODULES = ("embed_tokens", Q, GATE, EXPERT, "lm_head")
FP8 = {"quant_method": "fp8"}
NVFP4 = {"quant_algo": "NVFP4"}
GPTQ = {"quant_method": "gptq", "bits": 4}
MIXED_LAYERS = {
    f"model.{Q}": {"quant_algo": "FP8"},
    "model.layers.10.mlp.experts": NVFP4,
    "lm_head": {"quant_algo": "W4A16_NVFP4"},
}


def compressed_tensors(*groups, **others):
    config_groups = {str(bits): {"targets": targets, "weights": {"num_bits": bits}} for targets, bits in groups}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": config_groups} | others


def bits_of(module, settings, modelopt=None):
    side_files = {"hf_quant_config.json": {"quantization": modelopt}} if modelopt else {}
    scheme = declared_scheme(find_declarations({"quantization_config": settings}, side_files), module)
    return scheme.bits if scheme else 16


@pytest.mark.parametrize(
    ("settings", "modelopt", "expected"),
    [
        (FP8, None, (16, 8, 8, 8, 16)),
        (FP8 | {"modules_to_not_convert": ["model.layers.1.mlp.gate", "self_attn"]}, None, (16, 16, 8, 8, 16)),
        (FP8 | {"ignored_layers": ["model.layers.1"]}, None, (16, 16, 16, 8, 16)),
        ({"quant_method": "mxfp4"}, None, (16, 16, 16, 4, 16)),
        (None, NVFP4 | {"exclude_modules": ["model.layers.*.self_attn*"]}, (16, 16, 4, 4, 16)),
        (None, NVFP4 | {"exclude_modules": ["model.layers.1.*"]}, (16, 16, 16, 4, 16)),
        (None, {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED_LAYERS}, (16, 8, 16, 4, 4)),
        (FP8, NVFP4 | {"exclude_modules": ["*self_attn*"]}, (16, 8, 4, 4, 16)),
        (FP8, {"kv_cache_quant_algo": "FP8"}, (16, 8, 8, 8, 16)),
        (compressed_tensors((["Linear"], 4), ignore=["re:.*gate_proj$"]), None, (16, 4, 16, 4, 4)),
        (compressed_tensors((["Linear"], 4), (["re:.*attn"], 8), ignore=["lm_head"]), None, (16, 8, 4, 4, 16)),
        (compressed_tensors((["Embedding"], 8)), None, (8, 16, 16, 16, 16)),
        (GPTQ | {"lm_head": True}, None, (16, 4, 4, 4, 4)),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}, r"+:model\.layers\.1\.": {"bits": 8}}}, None, (16, 16, 8, 4, 16)),
    ],
)
def test_the_configs_say_which_modules_have_which_scheme(settings, modelopt, expected):
    assert tuple(bits_of(module, settings, modelopt) for module in MODULES) == expected


def test_mixtral_s_experts_are_excluded_by_their_published_names():
    settings = FP8 | {"ignored_layers": ["model.layers.0.block_sparse_moe.experts.0.w2"]}
    expert = "layers.0.block_sparse_moe.experts.0"
    assert [bits_of(f"{expert}.{name}", settings) for name in ("up_proj", "down_proj")] == [8, 16]


@pytest.mark.parametrize(("ignore", "cause"), [("lm_head", "must be a list"), (["re:("], "no regular expression")])
def test_a_damaged_list_of_modules_is_refused_by_name(ignore, cause):
    with pytest.raises(StartupError, match=cause):
        bits_of(Q, FP8 | {"ignore": ignore})


def form(weight):
    shapes = {name: (tensor.shape, tensor.itemsize) for name, tensor in weight.tensors.items()}
    return weight.scheme, weight.shape, shapes


UNTOLD = ("mxfp4", "modelopt-mixed", "fp8-ue8m0")  # Llama has no experts; the others' tensors differ from their config
OTHER_FORMATS = [name for name in FORMATS if name not in ("modelopt-nvfp4", *UNTOLD)]


@pytest.mark.parametrize("name", cases("modelopt-nvfp4", rest=OTHER_FORMATS))
def test_a_random_shard_has_the_form_of_a_real_one_and_the_spread_of_a_dense_one(tmp_path, name):
    folder, _ = write_quantized(save_tiny(tmp_path / "llama", "llama", **QUANTIZABLE, num_hidden_layers=1), name)
    for columns in (range(192), range(48, 96)):
        shard = ("layers.0.mlp.down_proj.weight", (128, 192), range(128), columns)
        real, random, meta = (
            each.read_weight(*shard)
            for each in (Checkpoint(folder), DummyCheckpoint(CPU, folder), DummyCheckpoint(META, folder))
        )
        assert form(random) == form(meta) == form(real)
        assert 0.65 < random.dequantize().std() * 192**0.5 < 1.5  # a scale may be a power of two


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("gpt_oss", "mxfp4"),
        pytest.param("gpt2", "gptq", marks=pytest.mark.matrix),
        pytest.param("deepseek_v32", "fp8-block", marks=pytest.mark.matrix),
        pytest.param("nemotron_h", "ct-nvfp4", marks=pytest.mark.matrix),
    ],
)
def test_workers_agree_on_random_quantized_weights(tmp_path, case, name):
    family, changes = CASES[case]
    (save_tiny(tmp_path, family, **changes) / "model.safetensors").unlink()
    dense = generate(load(tmp_path, load_format="dummy"), [[1, 2, 3]], 4)
    edit_config(tmp_path, quantization_config=FORMATS[name].settings)
    first, second = (generate(load(tmp_path, load_format="dummy"), [[1, 2, 3]], 4) for _ in range(2))
    assert first == second != dense
    assert all(-20 < token.logprob < 0 for token in first[0])
