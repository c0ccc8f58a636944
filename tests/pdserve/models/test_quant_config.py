"""Which quantized format a model's configs declare. A variant that would be misread is refused by name."""

import json

import pytest

from pdserve.errors import StartupError
from pdserve.models.loading.folder import read_quant_config
from pdserve.models.quantization.schemes import DeclaredScheme, StorageFormat

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
FP8_KV = {"type": "float", "num_bits": 8, "dynamic": False}


def compressed(stored_format="pack-quantized", **weights):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128} | weights
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": stored_format, "config_groups": {"group_0": group}}


def mixed(*algorithms):
    layers = {f"layers.{index}": {"quant_algo": name} for index, name in enumerate(algorithms)}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def read(folder, declaration, **side_files):
    (folder / "config.json").write_text(json.dumps({"quantization_config": declaration}))
    for name, settings in side_files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    return read_quant_config(folder)


@pytest.mark.parametrize(
    ("declaration", "name", "flag"),
    [
        (FP8 | {"fmt": "float8_e4m3fn"}, "FP8", "fp8"),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "FBGEMM FP8", "w8a8_fp8"),
        ({"quant_algo": "FP8", "kv_cache_scheme": "FP8"}, "ModelOpt FP8", "modelopt_fp8"),
        (NVFP4 | {"kv_cache_scheme": FP8_KV}, "ModelOpt NVFP4", "modelopt_fp4"),
        (mixed("FP8", "W4A16_NVFP4"), "ModelOpt MIXED_PRECISION", "modelopt_mixed"),
        (compressed(actorder="weight") | {"transform_config": {}}, "compressed-tensors", "compressed-tensors"),
        (compressed("int-quantized", num_bits=8, strategy="channel"), "compressed-tensors", "w8a8_int8"),
        (AWQ | {"version": "GEMM"}, "AWQ", "awq_marlin"),
        (GPTQ | {"desc_act": True, "group_size": -1}, "GPTQ", "gptq"),
        (GPTQ | {"desc_act": True, "static_groups": True}, "GPTQ", "gptq_marlin"),
    ],
)
def test_a_format_has_a_name_and_sglangs_names(tmp_path, declaration, name, flag):
    found = read(tmp_path, declaration)
    assert found.name == name
    assert flag in found.flag_names
    assert "mxfp4" not in found.flag_names


@pytest.mark.parametrize(
    "declaration",
    [
        {"quant_method": "compressed-tensors", "kv_cache_scheme": FP8_KV, "sparsity_config": {"format": "dense"}},
        {"quant_algo": None, "kv_cache_quant_algo": "FP8"},
    ],
)
def test_kv_scales_alone_leave_the_weights_unquantized(tmp_path, declaration):
    assert read(tmp_path, declaration) is None


def test_an_old_awq_checkpoint_has_only_its_own_file(tmp_path):
    found = read(tmp_path, None, quant_config={"w_bit": 4, "q_group_size": 64, "version": "GEMM"})
    assert found.schemes == (DeclaredScheme(StorageFormat.AWQ, 4, (1, 64), symmetric=False),)


def test_gptqs_own_file_completes_the_config_but_must_not_contradict_it(tmp_path):
    side_file = {"bits": 4, "checkpoint_format": "gptq_v2"}
    assert read(tmp_path, GPTQ, quantize_config=side_file).schemes[0].storage is StorageFormat.GPTQ_V2
    with pytest.raises(StartupError, match=r"checkpoint_format is 'gptq' in config\.json, but 'gptq_v2'"):
        read(tmp_path, GPTQ | {"checkpoint_format": "gptq"})


def test_modelopts_own_file_may_name_the_algorithm_that_the_config_leaves_out(tmp_path):
    found = read(tmp_path, {"quant_method": "modelopt"}, hf_quant_config={"quantization": {"quant_algo": "FP8"}})
    assert found.name == "ModelOpt FP8"


def test_a_model_that_was_quantized_twice_has_both_formats(tmp_path):
    found = read(tmp_path, FP8, hf_quant_config={"quantization": {"quant_algo": "NVFP4"}})
    assert found.name == "ModelOpt NVFP4"
    assert {(1, 16), (128, 128)} <= {scheme.block for scheme in found.schemes}


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        ("fp8", "must be a JSON object"),
        ({"bits": 4, "group_size": 64}, "quant_method None"),
        ({"load_in_4bit": True}, "'bitsandbytes'"),
        ({"quant_method": "quark"}, "'quark'"),
        (FP8 | {"expert_dtype": "int4"}, "expert_dtype 'int4'"),
        (FP8 | {"moe_quant_algo": "W4A8"}, "moe_quant_algo 'W4A8'"),
        (FP8 | {"weight_block_size": [0, 1]}, "weight_block_size must be"),
        (NVFP4 | {"quant_algo": "NVFP4_AWQ"}, "'NVFP4_AWQ'"),
        (NVFP4 | {"group_size": 32}, "group_size 32"),
        (NVFP4 | {"pre_quant_scale": True}, "pre_quant_scale"),
        (mixed("FP8", "W4A16_AWQ"), "'W4A16_AWQ'"),
        (mixed(), "needs quantized_layers"),
        (compressed("marlin-24"), "'marlin-24'"),
        (compressed("dense"), "'dense'"),
        (compressed("int-quantized"), "int4 values in the format 'int-quantized'"),
        (compressed("nvfp4-pack-quantized", type="float"), "group_size 128"),
        (compressed("float-quantized", type="float", num_bits=8, symmetric=False), "symmetric false"),
        (compressed(num_bits=3), "num_bits 3"),
        (compressed(actorder="group"), "actorder 'group'"),
        (compressed(strategy="block"), "block_structure must be"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (compressed() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (AWQ | {"version": "gemv"}, "version 'gemv'"),
        (AWQ | {"version": "marlin"}, "version 'marlin'"),
        (AWQ | {"backend": "llm-awq"}, "'llm-awq'"),
        (AWQ | {"bits": 8}, "bits 8"),
        (GPTQ | {"bits": 3}, "bits 3"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "bits 2"),
        (GPTQ | {"desc_act": True}, "desc_act true"),
        (GPTQ | {"group_size": 0}, "group_size must be"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "disagree"),
        (GPTQ | {"pack_dtype": "int16"}, "'int16'"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (GPTQ | {"meta": {"rotation": "hadamard"}}, "rotation 'hadamard'"),
    ],
)
def test_a_variant_that_is_not_supported_is_refused_by_name(tmp_path, declaration, cause):
    with pytest.raises(StartupError, match=cause):
        read(tmp_path, declaration)
