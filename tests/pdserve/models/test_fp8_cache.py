"""An FP8 KV cache uses the checkpoint's scales, and neither overflows nor underflows silently."""

import shutil

import pytest
import torch
from transformers import DynamicCache

from pdserve.errors import StartupError
from pdserve.models import loader
from pdserve.models.loading.fp8_cache import fp8_scales, with_fp8_cache
from tests.pdserve.models.test_range_checks import KERNELS, assert_names_the_way_out, outcomes
from tests.support import ranges
from tests.support.engine import generate, load, skip_interpreted_kernel_check
from tests.support.families import CASES
from tests.support.kv_scales import KEY_SCALE, VALUE_SCALE, add_kv_scales
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases
from tests.support.quantize import edit_config, edit_tensors
from tests.support.ranks import Ranks

PROMPT = prompt(20)
FAMILIES = [
    "gemma3_text with caps",
    "gemma4 without experts, with biases",
    "gemma4 with shared KV and per-layer inputs",
    "gpt_oss",
    "deepseek_v32",
    "falcon with biases and the norm before the gate",
    "llama4 with yarn, biases and two experts a token",
    "minimax_m2",
    "glm4_moe",
    "nemotron_h",
    "qwen3_next with biases and a key head for each value head",
]
QUICK_FAMILIES = ["llama with biases", "qwen3", "deepseek_v3 with yarn and biases"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), "llama", dtype=torch.bfloat16, num_hidden_layers=2)


@pytest.fixture
def llama(original, tmp_path):
    """A copy that a test may edit."""
    return shutil.copytree(original, tmp_path / "model")


def saved(folder, case):
    family, changes = CASES[case]
    return save_tiny(folder, family, **changes)


def answer(folder, **settings):
    return generate(load(folder, **settings), [PROMPT], 4)[0]


@pytest.mark.parametrize(
    "case",
    cases(
        *((case, {}) for case in QUICK_FAMILIES),
        rest=[
            *((case, {}) for case in FAMILIES),
            *((case, KERNELS["reference"]) for case in QUICK_FAMILIES),
            ("llama with biases", KERNELS["triton"]),
            ("llama with biases", {"quantization": "int4"}),
        ],
    ),
    ids=str,
)
def test_folding_the_scales_in_divides_what_is_cached_and_changes_no_bit_of_the_answer(tmp_path, monkeypatch, case):
    model, settings = case
    skip_interpreted_kernel_check(monkeypatch)
    folder = add_kv_scales(saved(tmp_path, model))
    plain = load(folder, dtype="float32", **settings)
    build_decoder = loader.build_decoder
    monkeypatch.setattr(loader, "build_decoder", lambda *arguments: with_fp8_cache(build_decoder(*arguments)))
    folded = load(folder, dtype="float32", **settings)

    assert generate(folded, [PROMPT], 2) == generate(plain, [PROMPT], 2)
    scales = fp8_scales(plain.model.decoder)
    assert scales
    assert not fp8_scales(folded.model.decoder)
    for (spec, layer), by_side in scales.items():
        unscaled = folded.pool.layer(spec, layer).cpu() * torch.tensor(by_side)[:, None, None]
        torch.testing.assert_close(unscaled, plain.pool.layer(spec, layer).cpu(), rtol=0, atol=0, equal_nan=True)


def test_logprobs_are_those_of_transformers_with_a_cache_that_is_rounded_alike(llama, monkeypatch):
    scales = [(1 / 4, 1 / 8), (1 / 2, 1 / 4)]  # the checkpoint's times 8, and up to a power of two
    update = DynamicCache.update

    def update_in_fp8(cache, keys, values, layer, *rest, **keywords):
        pairs = zip((keys, values), scales[layer], strict=True)
        rounded = [(numbers / scale).to(torch.float8_e4m3fn).float() * scale for numbers, scale in pairs]
        return update(cache, *rounded, layer, *rest, **keywords)

    monkeypatch.setattr(DynamicCache, "update", update_in_fp8)
    oracle = Oracle(llama)
    tokens = answer(add_kv_scales(llama), dtype="float32", kv_cache_dtype="fp8")
    oracle.assert_greedy(PROMPT, [token.id for token in tokens], [token.logprob for token in tokens])


@pytest.mark.parametrize("kernels", cases("cpu", rest=["reference"]))
@pytest.mark.parametrize(
    "powers", [ranges.LARGE_KEYS | ranges.TINY_VALUES, ranges.TINY_KEYS | ranges.LARGE_VALUES], ids=["keys", "values"]
)
def test_with_scales_no_bit_depends_on_the_size_of_keys_and_values(llama, kernels, powers):
    settings = {"kv_cache_dtype": "fp8", **KERNELS[kernels]}
    expected = answer(add_kv_scales(llama), **settings)
    add_kv_scales(ranges.rescale(llama, powers), KEY_SCALE * 2 ** powers["k_proj"], VALUE_SCALE * 2 ** powers["v_proj"])
    assert answer(llama, **settings) == expected


@pytest.mark.parametrize("shape", cases({"tp": 2, "pp": 2}, rest=[{"tp": 6}]), ids=str)
def test_every_rank_applies_the_scales_of_its_own_layers(llama, shape):
    def logprobs(**shape):
        return torch.stack(list(Ranks(llama, pool="fp8", **shape).logprobs([PROMPT], chunks=(3, 1))[0].values()))

    add_kv_scales(llama)
    expected = logprobs(**shape)
    assert (expected - logprobs()).abs().mean() < 0.01  # a sum in another order may round a few numbers otherwise
    powers = ranges.LARGE_KEYS | ranges.TINY_VALUES
    add_kv_scales(ranges.rescale(llama, powers), KEY_SCALE * 2 ** powers["k_proj"], VALUE_SCALE * 2 ** powers["v_proj"])
    assert torch.equal(logprobs(**shape), expected)


def test_numbers_may_pass_the_calibrated_maximum_eightfold_and_beyond_the_headroom_they_fail_the_request(llama):
    wide = load(llama)
    generate(wide, [PROMPT], 4)
    largest = float(wide.pool.component(0)[0, :, :, 1].nan_to_num().abs().max())  # of the first layer's values
    assert len(answer(add_kv_scales(llama, value=largest / 7.9 / 448), kv_cache_dtype="fp8")) == 4
    engine = load(add_kv_scales(llama, value=largest / 16.1 / 448), kv_cache_dtype="fp8")
    assert_names_the_way_out(*outcomes(engine, [PROMPT]))


def test_a_scale_of_one_is_the_same_as_none(llama):
    scales = fp8_scales(load(add_kv_scales(llama, 1.0, 0.5)).model.decoder)
    assert list(scales.values()) == [(1, 4), (16, 1)]


def test_a_latent_fits_though_the_scales_were_measured_on_smaller_numbers(tmp_path):
    folder = add_kv_scales(saved(tmp_path, "deepseek_v3"))
    ranges.rescale(folder, {"kv_a_layernorm": 9, "kv_b_proj": -9})
    assert len(answer(folder, dtype="float32", kv_cache_dtype="fp8")) == 4


@pytest.mark.parametrize("pool", ["auto", "float16"])
def test_a_wider_cache_ignores_the_scales(llama, pool):
    expected = answer(llama, kv_cache_dtype=pool)
    assert answer(add_kv_scales(llama, 1e-9, 1e9), kv_cache_dtype=pool) == expected


def test_scales_for_another_type_stop_only_an_fp8_cache(llama):
    expected = answer(llama)
    edit_config(add_kv_scales(llama), quantization_config={"quant_algo": None, "kv_cache_quant_algo": "NVFP4"})
    assert answer(llama) == expected
    with pytest.raises(StartupError, match='calibrated for the kv_cache_quant_algo "NVFP4"'):
        load(llama, kv_cache_dtype="fp8")


def test_the_fingerprint_covers_the_scales_whatever_the_type_of_the_cache(llama):
    def fingerprint(pool, value_scale):
        return load(add_kv_scales(llama, value=value_scale), kv_cache_dtype=pool).sizing.fingerprint

    assert fingerprint("auto", 0.01) == fingerprint("fp8", 0.01) != fingerprint("fp8", 0.04)


@pytest.mark.parametrize(
    "case",
    cases(
        ("llama", {"v_proj": -13}, "values"),
        rest=[
            ("llama", {"k_proj": -13, "q_proj": 13}, "keys"),
            ("qwen3", {"k_norm": -13, "q_norm": 13}, "keys"),
            ("deepseek_v32", {"kv_a_layernorm": -13}, "latents"),
            ("deepseek_v32", {"kv_a_proj_with_mqa": -13}, "RoPE keys"),
            ("deepseek_v32", {"k_norm": -13}, "index keys"),
        ],
    ),
    ids=str,
)
def test_without_scales_a_model_whose_numbers_would_round_to_zero_is_refused(tmp_path, case):
    model, powers, cause = case
    folder = ranges.rescale(saved(tmp_path, model), powers)
    with pytest.raises(StartupError, match=rf"in layer \d, the {cause} have a size .* --kv-cache-dtype bfloat16"):
        load(folder, dtype="float32", kv_cache_dtype="fp8")


def test_a_rank_that_holds_only_a_dead_head_is_not_refused(llama, caplog):
    def silence_half_of_the_heads(tensors):
        tensors["model.layers.0.self_attn.v_proj.weight"].chunk(2)[0].mul_(2.0**-20)
        return tensors

    edit_tensors(llama, silence_half_of_the_heads)
    Ranks(llama, pool="fp8", tp=2)
    assert "loses digits" not in caplog.text
    with pytest.raises(StartupError, match="the values have a size"):
        Ranks(ranges.rescale(llama, {"v_proj": -13}), pool="fp8", tp=2)


def test_one_whose_numbers_would_lose_digits_gets_a_warning(llama, caplog):
    load(llama, kv_cache_dtype="fp8")
    assert "loses digits" not in caplog.text
    load(ranges.rescale(llama, {"v_proj": -9}), kv_cache_dtype="fp8")
    assert "loses digits" in caplog.text
