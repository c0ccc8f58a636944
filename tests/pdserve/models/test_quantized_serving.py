"""What a user sees of quantized weights: the flag, the fingerprint, memory, and answers at the default dtype."""

import ctypes
import re
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoTokenizer

from pdserve.cli import parse
from pdserve.config import FORMAT_NAMES, ONLINE_METHODS
from pdserve.errors import StartupError
from pdserve.handover.protocol.messages import PROTOCOL_VERSION, Hello, describe_mismatch
from pdserve.models.loading.folder import read_quant_config
from pdserve.models.loading.quantization_flag import online_method
from pdserve.models.quantization import online
from pdserve.models.quantization.config import find_declarations, parse_quant_config
from tests.support import ranges
from tests.support.engine import generate, load
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases
from tests.support.quantize import FORMATS, edit_tensors, write_quantized
from tests.support.quantized_models import quantized_on_load, save_quantizable
from tests.support.ranks import Ranks


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_quantizable(tmp_path_factory.mktemp("llama") / "model", "llama", dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def awq(llama):
    return write_quantized(llama, "awq")[0]


def quantize(folder, name):
    """A model's folder and --quantization, for a format or a method, and the folder of its dequantized weights."""
    if name in ONLINE_METHODS:
        return folder, name, quantized_on_load(folder, name)
    quantized, dequantized = write_quantized(folder, name)
    return quantized, None, dequantized


@pytest.mark.parametrize("command", ["serve", "prefill", "decode", "up", "bench one-batch"])
def test_every_command_that_loads_a_model_takes_the_flag(command):
    assert parse([*command.split(), "--model", "m", "--quantization", "int4"], {}).quantization == "int4"


def test_the_flag_takes_the_names_of_all_formats_and_no_others():
    def names(checkpoint_format):
        declared = {checkpoint_format.declared_in: checkpoint_format.settings}
        config = {"quantization_config": declared.pop("config.json", None)}
        return parse_quant_config(find_declarations(config, declared)).flag_names

    assert {name for each in FORMATS.values() for name in names(each)} == {*FORMAT_NAMES, "fp8"}


def test_a_checkpoints_own_format_may_be_named(awq):
    assert online_method(read_quant_config(awq), "awq_marlin") is None
    assert load(awq, quantization="awq").sizing.fingerprint == load(awq).sizing.fingerprint


@pytest.mark.parametrize("flag", ["gptq", "fp8", "int4"])
def test_a_flag_that_contradicts_the_checkpoint_is_an_error(awq, flag):
    with pytest.raises(StartupError, match=f"--quantization {flag} contradicts .* as AWQ. Leave the flag out"):
        load(awq, quantization=flag)


@pytest.mark.parametrize("layer", ["model.layers.99", "mtp.layers.0"])
def test_a_layer_for_multi_token_prediction_may_have_an_undeclared_format(awq, tmp_path, layer):
    parts, _ = FORMATS["fp8-block"].quantize(torch.randn(64, 64))
    folder = shutil.copytree(awq, tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors | {f"{layer}.mlp.up_proj.{leaf}": parts[leaf] for leaf in parts})
    assert load(folder).sizing.fingerprint == load(awq).sizing.fingerprint


def test_naming_a_format_for_an_unquantized_checkpoint_is_an_error(llama):
    with pytest.raises(StartupError, match=r"awq names .* is not quantized.* int8, int4, fp8"):
        load(llama, quantization="awq")


def test_workers_that_quantize_differently_do_not_pair(llama):
    def hello(method):
        engine = load(llama, quantization=method, attention_backend="reference")
        return Hello(PROTOCOL_VERSION, "worker", engine.sizing.fingerprint, engine.pool.layout)

    plain, int8, fp8 = map(hello, (None, "int8", "fp8"))
    assert describe_mismatch(int8, hello("int8")) is None
    assert re.search(r"as int8 on decode, \w+ on prefill.*--quantization", describe_mismatch(plain, int8))
    assert re.search(r"as fp8 on decode, .* as int8 on prefill", describe_mismatch(int8, fp8))


def test_the_fingerprint_follows_the_rounded_numbers(llama, monkeypatch):
    usual = load(llama, quantization="int8", attention_backend="reference").sizing.fingerprint
    monkeypatch.setattr(online, "INT8_STEPS", (127,))
    assert load(llama, quantization="int8", attention_backend="reference").sizing.fingerprint != usual


def test_random_weights_are_quantized_too(llama):
    plain = load(llama, load_format="dummy", dtype="float16")  # which no kernel set compresses
    int8 = load(llama, load_format="dummy", quantization="int8")
    assert 0.5 < int8.model.nbytes / plain.model.nbytes < 0.6
    assert all(token.logprob < 0 for token in generate(int8, [prompt(5)], 3)[0])


@pytest.mark.parametrize(
    ("powers", "settings", "cause"),
    [
        ({"down_proj": 12}, {"dtype": "float16"}, "layers.0.mlp.down_proj.weight has numbers as large as"),
        ({"k_proj": -16}, {"dtype": "float16"}, "layers.0.self_attn.k_proj.weight has no number larger than"),
        ({"o_proj": 12}, {"kv_cache_dtype": "float16"}, "the cached values are multiplied by up to"),
    ],
)
@pytest.mark.parametrize("name", cases("fp8-tensor", rest=["modelopt-nvfp4"]))
def test_range_checks_see_through_the_scales(tmp_path, name, powers, settings, cause):
    folder = save_quantizable(tmp_path / "model", "llama", dtype=torch.bfloat16, num_hidden_layers=1)
    load(write_quantized(folder, name)[0], **settings)
    rescaled = ranges.rescale(folder.rename(tmp_path / "rescaled"), powers)
    with pytest.raises(StartupError, match=cause):
        load(write_quantized(rescaled, name)[0], **settings)


def logprob_errors(engine, oracle, prompts, new_tokens):
    """Of sampled tokens. docs/guides/quantization.md states the bounds that the next two tests put on them."""
    errors = []
    for ids, tokens in zip(prompts, generate(engine, prompts, new_tokens, temperature=1.0), strict=True):
        output = [token.id for token in tokens]
        expected = oracle.logprobs(ids, output)[range(len(output)), output]
        errors.append(torch.tensor([token.logprob for token in tokens]) - expected)
    return torch.cat(errors).abs()


@pytest.mark.parametrize("name", cases("int4", rest=["int8", "fp8", "fp8-block", "modelopt-nvfp4", "ct-w8a8", "awq"]))
def test_with_rounded_inputs_logprobs_stay_within_the_stated_bound(tmp_path, name):
    folder, method, dequantized = quantize(save_quantizable(tmp_path / "model", "llama", dtype=torch.bfloat16), name)
    prompts = [prompt(60, seed) for seed in range(4)]
    errors = logprob_errors(load(folder, quantization=method), Oracle(dequantized), prompts, 40)
    assert errors.mean() < 0.03
    assert errors.max() < 0.2


@pytest.mark.matrix
def test_a_published_models_logprobs_stay_within_the_stated_bound(smol):
    oracle = Oracle(smol)
    for parameter in oracle.model.parameters():
        if parameter.ndim == 2:
            parameter.data = online.quantize(parameter.data, "int8").dequantize()
    text = AutoTokenizer.from_pretrained(smol)(topics["exceptions"])["input_ids"]
    prompts = [text[start : start + 32] for start in range(0, 256, 32)]
    errors = logprob_errors(load(smol, quantization="int8", max_total_tokens=512), oracle, prompts, 32)
    assert errors.mean() < 0.1
    assert errors.max() < 0.8


@pytest.mark.parametrize(
    "case",
    cases(("qwen3_moe", "int4"), rest=[("gpt_oss", "mxfp4"), ("deepseek_v3", "fp8-block"), ("llama", "ct-w8a8")]),
    ids=" ".join,
)
def test_no_bit_of_a_quantized_answer_depends_on_batch_or_chunk(tmp_path, case):
    family, name = case
    folder, method, _ = quantize(save_quantizable(tmp_path / "model", family, dtype=torch.bfloat16), name)
    prompts = [prompt(length) for length in (1, 7, 17, 49, 100)]
    together, alone, chunked = (
        generate(load(folder, quantization=method, **settings), prompts, 8, temperature=0.9, seed=5)
        for settings in ({}, {"max_running_requests": 1}, {"chunked_prefill_size": 5, "max_running_requests": 3})
    )
    assert together == alone == chunked


SIZED = [("llama", name) for name in ("awq", "modelopt-nvfp4", "ct-w4a16", "ct-w8a8")]
SIZED += [("gpt_oss", "mxfp4"), ("qwen3_moe", "fp8-ue8m0")]


@pytest.mark.parametrize("case", cases(("llama", "gptq"), rest=SIZED), ids=" ".join)
def test_weights_take_at_most_a_tenth_more_than_their_checkpoint(tmp_path, case):
    family, name = case
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1, "vocab_size": 64}
    sizes |= {"bos_token_id": 0, "eos_token_id": 1} | ({"moe_intermediate_size": 256} if family == "qwen3_moe" else {})
    quantized, _ = write_quantized(save_quantizable(tmp_path / "model", family, dtype=torch.bfloat16, **sizes), name)
    ranks = Ranks(quantized, dtype="auto", tp=2)
    ratio = sum(model.nbytes for model in ranks.models) / (quantized / "model.safetensors").stat().st_size
    assert 0.9 < ratio <= 1.1


def peak_growth(function):
    """What `function` returns, and the most by which this process's resident memory grew meanwhile."""

    def status_bytes(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would hide the growth
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    return function(), status_bytes("VmHWM") - before


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["int8", "fbgemm-fp8"])
def test_loading_holds_no_dequantized_copy_of_the_model(llama, tmp_path, name):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 40}
    folder = save_tiny(tmp_path / "model", "llama", dtype=torch.bfloat16, **sizes)
    method = name if name in ONLINE_METHODS else None
    if method is None:
        folder, _ = write_quantized(folder, name)
    Ranks(llama, dtype="auto", quantization="int8")  # which pages in the code
    ranks, growth = peak_growth(lambda: Ranks(folder, dtype="auto", quantization=method))
    assert ranks.models[0].nbytes * 0.9 < growth < ranks.models[0].nbytes * 1.6  # a 16-bit copy would add 2
