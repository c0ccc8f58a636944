"""transformers' layers on our paged attention: what is refused, what is fused, and how other features compose."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file
from transformers.models.llama import modeling_llama
from transformers.models.rwkv import modeling_rwkv

from pdserve.errors import StartupError
from pdserve.kernels.interface import BatchLimits
from pdserve.kernels.weights import PackedWeight
from pdserve.layers.model import find_parts
from pdserve.models.generic.fused_attention import AttentionStandIn
from pdserve.models.generic.fused_layer import LayerStandIn
from pdserve.models.generic.modules import MLPStandIn
from pdserve.models.loading.digest import weights_digest
from pdserve.models.loading.hub import locate_model
from pdserve.runner.model_runner import ModelRunner
from tests.support.engine import generate, load, skip_interpreted_kernel_check
from tests.support.gpu import TRITON
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases
from tests.support.quantize import edit_config, edit_tensors, write_quantized
from tests.support.ranks import Ranks, assert_matches
from tests.support.transformers_models import WINDOW, assert_right, save_shrunk

FORCED = {"model_impl": "transformers"}
PROMPTS = [prompt(length) for length in (3, 21, 45)]


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught:
        load(locate_model(str(folder)), **{"dtype": "float32"} | FORCED | settings)
    return str(caught.value)


def logprobs_of(engine, ids, count=6):
    (tokens,) = generate(engine, [ids], count)
    return [token.id for token in tokens], [token.logprob for token in tokens]


def median_error(engine, oracle):
    output, logprobs = logprobs_of(engine, prompt(21), 7)
    return float((oracle.logprobs(prompt(21), output)[range(7), output] - torch.tensor(logprobs)).abs().median())


# What is refused.

NO_CHUNKS = {"layer_types": ["full_attention"] * 4, "no_rope_layers": [1, 1, 1, 0]}


@pytest.mark.parametrize(
    "case",
    cases(
        ("llama4_text", {"attention_chunk_size": 200, "attn_temperature_tuning": False}, "chunked"),
        rest=[
            ("llama4_text", NO_CHUNKS | {"floor_scale": 100}, "positions from the length of its cache"),
            ("falcon", {"alibi": True}, "a bias of its own|takes position_bias"),
            ("doge", {}, "a bias of its own"),
            ("diffllama", {}, "attends more than once"),
            ("bert", {"is_decoder": False}, "does not keep its keys|not causal"),
            ("roberta", {}, "the input of layer 0 differs from that of plain transformers"),
            ("lfm2", {}, "conv layers keep more than keys and values"),
            ("bloom", {}, "does not let its attention be replaced"),
            ("olmoe", {"sliding_window": 100}, "sliding_window of 100, but its mask has not"),
            ("mimo_v2_flash", {"swa_rope_theta": 500}, "ignores its swa_rope_theta"),
        ],
    ),
)
def test_what_paged_attention_cannot_represent_is_refused_by_name(tmp_path, case):
    family, changes, cause = case
    with pytest.raises(StartupError, match=f"^{family} cannot run through transformers' layers: .*({cause})"):
        load(save_shrunk(tmp_path, family, **changes), dtype="float32", **FORCED)


def shift_tokens(forward, module, x):
    return forward(module, x + 0.1 * torch.nn.functional.pad(x, (0, 0, 1, 0))[:, :-1])


def stretch_far_batches(forward, module, x, position_ids):
    return forward(module, x, position_ids / 2 if position_ids.max() > 400 else position_ids)


def keep_other_state(forward, module, *args, cache=None, **kwargs):
    if cache is not None:
        cache.update_recurrent_state(kwargs["hidden_states"])
    return forward(module, *args, cache=cache, **kwargs)


def cap_scores(attend, module, query, *args, **kwargs):
    return attend(module, query.clamp(-20, 20), *args, **kwargs)


FAULTS = {
    "differs from that of plain transformers": (modeling_llama.LlamaMLP, "forward", shift_tokens),
    "depends on the other tokens": (modeling_llama.LlamaRotaryEmbedding, "forward", stretch_far_batches),
    "cache.update_recurrent_state": (modeling_llama.LlamaAttention, "forward", keep_other_state),
    "is not softmax attention": (modeling_llama, "eager_attention_forward", cap_scores),
}


@pytest.mark.parametrize("cause", cases(*list(FAULTS)[:1], rest=list(FAULTS)[1:]))
def test_each_check_finds_a_change_that_no_config_declares(tiny, monkeypatch, cause):
    owner, name, fault = FAULTS[cause]
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: fault(original, *args, **kwargs))
    assert cause in refusal(tiny)


@pytest.mark.matrix
def test_flags_and_checkpoints_that_cannot_work_are_refused_by_name(tmp_path):
    save_shrunk(tmp_path, "olmoe")
    assert "--model-impl pdserve has no family olmoe" in refusal(tmp_path, model_impl="pdserve")
    with pytest.raises(StartupError, match="--enable-dp-attention"):
        Ranks(tmp_path, dp=2)

    def shrink_values(tensors):
        return {name: tensor * 1e-4 if "v_proj" in name else tensor for name, tensor in tensors.items()}

    edit_tensors(tmp_path, shrink_values)
    assert "lacks the range for this model: in layer 0, the values" in refusal(tmp_path, kv_cache_dtype="fp8")
    edit_tensors(tmp_path, lambda tensors: {name: each for name, each in tensors.items() if "experts.2." not in name})
    assert "config.json implies 4 experts" in refusal(tmp_path)
    edit_tensors(tmp_path, lambda tensors: {name: each for name, each in tensors.items() if "k_norm" not in name})
    assert "lacks the tensor model.layers.0.self_attn.k_norm.weight" in refusal(tmp_path)


def test_no_code_of_the_repository_runs(tmp_path):
    folder = save_shrunk(tmp_path / "model", "cohere")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own_classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(folder, auto_map=own_classes, attn_implementation="some/kernel", _attn_implementation="some/kernel")
    assert len(logprobs_of(load(locate_model(str(folder))), prompt(5))[0]) == 6
    assert not (tmp_path / "ran").exists()


def test_a_model_that_would_fetch_a_kernel_is_never_built(tmp_path, monkeypatch):
    save_shrunk(tmp_path, "rwkv")
    monkeypatch.setattr(modeling_rwkv.RwkvSelfAttention, "__init__", lambda *_, **__: pytest.fail("it was built"))
    assert "does not let its attention be replaced" in refusal(tmp_path)


def test_a_config_that_names_another_repository_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.backbone_utils.hf_api", lambda: pytest.fail("the hub was asked"))
    tower = {"model_type": "rf_detr", "backbone": "someone/else"}
    config = {"model_type": "llava", "text_config": {"model_type": "llama"}, "vision_config": tower}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "names the backbone 'someone/else'" in refusal(tmp_path)


# What is fused, and what that keeps.


@pytest.mark.parametrize(
    "case",
    cases(
        ("llama", {}, (True, True, True)),
        rest=[
            ("granite", {"residual_multiplier": 0.999}, (False, True, True)),
            ("olmo", {"clip_qkv": 1000.0}, (False, False, True)),  # which no ordinary input reaches
            ("cohere", {}, (False, False, True)),  # its RoPE pairs neighbours
            ("ministral3", {"max_position_embeddings": 32768}, (False, False, True)),  # it scales far queries
            ("llama", {"hidden_act": "gelu"}, (False, True, False)),  # which is within 5e-4 of the tanh form
        ],
    ),
)
def test_only_what_equals_our_kernels_is_fused(tmp_path, case):
    family, changes, fused = case
    engine = assert_right(save_shrunk(tmp_path, family, **changes))
    layer = engine.model.decoder.skeleton.layers[1]
    forwards = (layer.forward, layer.self_attn.forward, layer.mlp.forward)
    assert tuple(map(isinstance, forwards, (LayerStandIn, AttentionStandIn, MLPStandIn))) == fused


def test_the_choice_is_logged_and_in_the_fingerprint_and_no_weight_is_held_twice(tmp_path, caplog):
    save_shrunk(tmp_path, "llama", tie_word_embeddings=True)
    with caplog.at_level(logging.INFO):
        ours, theirs = load(tmp_path), load(tmp_path, **FORCED)
    assert caplog.text.count("llama runs through the layers of transformers") == 1
    assert [each.sizing.fingerprint["model implementation"] for each in (ours, theirs)] == ["pdserve", "transformers"]
    assert theirs.sizing.fingerprint["weights"] == ours.sizing.fingerprint["weights"]
    assert theirs.model.nbytes == ours.model.nbytes
    assert all(tensor.ndim == 1 for tensor in theirs.model.decoder.skeleton.module.parameters())


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"rope_type": "dynamic", "factor": 4.0}, 256),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}, 512),
        (
            {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
            | {"original_max_position_embeddings": 128},
            128,
        ),
        (
            {"rope_type": "longrope", "short_factor": [4.0] * 8, "long_factor": [4.0] * 8}
            | {"original_max_position_embeddings": 128},
            256,
        ),
    ],
    ids=["dynamic", "yarn", "longrope", "longrope with one set of factors"],
)
def test_the_context_ends_before_rope_would_change_cached_keys(tmp_path, rope, context):
    engine = assert_right(save_shrunk(tmp_path, "olmo2", rope_parameters=rope | {"rope_theta": 1e4}))
    assert engine.sizing.context_length == context
    Oracle(tmp_path).assert_greedy(prompt(context - 6), *logprobs_of(engine, prompt(context - 6)))


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
LONGROPE |= {"original_max_position_embeddings": 128}


@pytest.mark.matrix
def test_a_context_length_above_the_trained_one_takes_longropes_long_factors(tmp_path):
    save_shrunk(tmp_path, "phi3", rope_parameters=LONGROPE, original_max_position_embeddings=128, sliding_window=None)
    engine = load(tmp_path, dtype="float32", context_length=256, **FORCED)
    Oracle(tmp_path).assert_greedy(prompt(200), *logprobs_of(engine, prompt(200)))


NTK_ALPHA = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 1.0, "alpha": 1000.0}}
PUBLISHED_SETTINGS = {
    "hunyuan_v1_dense": NTK_ALPHA | {"use_qk_norm": True},
    "hunyuan_v1_moe": NTK_ALPHA | {"use_qk_norm": True},
    "phimoe": {"rope_parameters": LONGROPE | {"short_mscale": 1.24, "long_mscale": 1.24}, "lm_head_bias": True},
}


@pytest.mark.matrix
@pytest.mark.parametrize("family", PUBLISHED_SETTINGS)
def test_settings_that_only_one_family_publishes_are_applied(tmp_path, family):
    assert_right(save_shrunk(tmp_path, family, **PUBLISHED_SETTINGS[family]))


@pytest.mark.matrix
def test_a_mistral_config_with_layer_types_has_windows_only_where_it_says(tmp_path):
    save_shrunk(tmp_path, "ministral", layer_types=["full_attention", "sliding_attention"] * 2)
    edit_config(tmp_path, model_type="mistral", architectures=["MistralForCausalLM"])
    specs = assert_right(tmp_path).model.decoder.state_specs()
    assert [spec.window for spec, _ in specs] == [None, WINDOW] * 2


@pytest.mark.matrix
def test_the_text_model_of_step3p7_is_served_with_its_clamped_experts(tmp_path):
    text = {"head_dim": 12, "n_routed_experts": 4, "num_experts_per_tok": 2, "sliding_window": WINDOW}
    text |= {"moe_intermediate_size": 32, "share_expert_dim": 32, "pad_token_id": 1, "num_sliding_attention_heads": 8}
    text |= {"layer_types": ["full_attention", *["sliding_attention"] * 2], "moe_layers_enum": "1,2"}
    save_tiny(tmp_path, "step3p7", **text, swiglu_limits=[0, 0, 2], swiglu_limits_shared=[0, 0, 2])
    assert_right(locate_model(str(tmp_path)), model_impl="auto")


# How other features compose.


@pytest.mark.parametrize(
    "case",
    cases(
        ("cohere2", {"tp": 2, "pp": 2}),
        rest=[
            ("olmo2", {"tp": 4}),  # whose norms span all heads, and which has fewer KV heads than ranks
            ("llama", {"pp": 4}),
            ("qwen2_moe", {"tp": 4, "ep": 2}),
            ("mimo_v2_flash", {"tp": 2, "pp": 2, "ep": 2}),
            ("gpt_neox", {"tp": 2, "pp": 2}),
            ("opt", {"tp": 2, "pp": 2}),
            ("gpt2", {"tp": 2}),
        ],
    ),
    ids=str,
)
def test_ranks_together_equal_transformers_and_agree_on_the_digest(tmp_path, case):
    family, shape = case
    save_shrunk(tmp_path, family)
    whole, split = Ranks(tmp_path, **FORCED), Ranks(tmp_path, **FORCED, **shape)
    assert_matches(split, Oracle(tmp_path), PROMPTS)
    assert len({weights_digest(model.digests for model in ranks.models) for ranks in (whole, split)}) == 1
    assert max(model.nbytes for model in split.models) < 0.7 * whole.models[0].nbytes


@pytest.mark.matrix
def test_a_model_that_passes_more_than_hidden_states_takes_no_pipeline(tmp_path):
    with pytest.raises(StartupError, match="--pp-size"):
        Ranks(save_shrunk(tmp_path, "gemma4_text"), pp=2, **FORCED)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("family", "stored_as", "tp"),
    [("olmo2", "gptq", 2), ("olmoe", "fp8-block", 1), ("stablelm", "awq", 1), ("qwen2_moe", "modelopt-nvfp4", 1)],
)
def test_a_quantized_checkpoint_stays_quantized_and_equals_its_dequantized_weights(tmp_path, family, stored_as, tp):
    folder = save_shrunk(tmp_path / "model", family, intermediate_size=128)
    quantized, dequantized = write_quantized(folder, stored_as)
    ranks = Ranks(quantized, tp=tp)
    assert_matches(ranks, Oracle(dequantized), PROMPTS)
    assert all(weight.scheme for weight in find_parts(ranks.models[0].decoder.weights.layers, PackedWeight))


@pytest.mark.matrix
@pytest.mark.parametrize("family", ["stablelm", "olmoe"])
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"dtype": "bfloat16"}, 0.1),
        ({"quantization": "int8"}, 0.2),
        ({"dtype": "float16", "kv_cache_dtype": "fp8"}, 0.4),
    ],
    ids=str,
)
def test_narrow_types_stay_near_transformers(tmp_path, family, settings, tolerance):
    save_shrunk(tmp_path, family)
    engine = load(tmp_path, **settings)
    assert median_error(engine, Oracle(tmp_path)) < tolerance
    assert engine.model.nbytes < 0.6 * (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.matrix
@pytest.mark.parametrize("family", ["cohere", "mimo_v2_flash", "apertus"])
def test_dummy_weights_need_only_the_config(tmp_path, family):
    (save_shrunk(tmp_path, family) / "model.safetensors").unlink()
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    engine = load(tmp_path, load_format="dummy")
    assert all(-20 < logprob < 0 for logprob in logprobs_of(engine, prompt(9))[1])
    assert any(weight.scheme for weight in find_parts(engine.model.decoder.weights, PackedWeight))


@pytest.mark.matrix
@pytest.mark.parametrize("family", ["llama", "olmoe"])
def test_the_gpu_kernels_stay_near_transformers(tmp_path, monkeypatch, family):
    if family != "llama":
        skip_interpreted_kernel_check(monkeypatch)
    save_shrunk(tmp_path, family, num_hidden_layers=1)
    engine = load(tmp_path, dtype="bfloat16", max_running_requests=4, chunked_prefill_size=16, **TRITON, **FORCED)
    assert not engine.sizing.use_cuda_graphs
    assert median_error(engine, Oracle(tmp_path)) < 0.15


@pytest.mark.matrix
def test_a_dump_has_each_layers_output(tmp_path):
    folder = save_shrunk(tmp_path / "model", "cohere")
    engine = load(folder, dtype="float32")
    limits = BatchLimits(**engine.sizing.init_cache_command.limits)
    engine.runner = ModelRunner(engine.model.decoder, engine.pool, limits, dump_path=tmp_path / "dump")
    generate(engine, [prompt(9)], 1)
    (path,) = tmp_path.glob("dump-*/step-0000.safetensors")
    expected = Oracle(folder).model(torch.tensor([prompt(9)]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(load_file(path)["layer.2"], expected[3][0], atol=1e-3, rtol=0)
