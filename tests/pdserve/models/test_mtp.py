"""A checkpoint's multi-token prediction layer gives the logits of a reference, and is refused where there is none."""

import pytest
import torch
from transformers import modeling_layers

from pdserve.errors import StartupError
from pdserve.models.loading.digest import weights_digest
from tests.support.drafting import drafted_by
from tests.support.head_ranks import HeadRanks, assert_drafts_as
from tests.support.heads import MTP_CASES, MTPReference, export_mtp, save_target, save_with_mtp
from tests.support.models import prompt
from tests.support.needs import cases, need
from tests.support.quantize import edit_config, edit_tensors, write_quantized
from tests.support.quantized_models import SIZES
from tests.support.ranks import Ranks

QUANTIZABLE = {
    "deepseek_v3": ("hidden_size", "moe_intermediate_size", "q_lora_rank", "kv_lora_rank", "v_head_dim"),
    "qwen3_next": ("hidden_size", "moe_intermediate_size", "shared_expert_intermediate_size"),
}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return save_with_mtp(tmp_path_factory.mktemp("deepseek"), "deepseek_v3")


def save_quantizable(folder, case):
    return save_with_mtp(folder, case, initializer_range=0.1, **{name: SIZES[name] for name in QUANTIZABLE[case]})


@pytest.mark.parametrize("case", cases("deepseek_v3", rest=[case for case in MTP_CASES if case != "deepseek_v3"]))
def test_the_layer_gives_the_references_logits_and_one_digest_in_any_parallel_shape(tmp_path, case):
    reference = MTPReference(save_with_mtp(tmp_path, case))
    whole, split = HeadRanks(tmp_path), HeadRanks(tmp_path, kernels="reference", tp=2, pp=2, ep=2)
    whole.assert_matches(reference)
    split.assert_matches(reference)
    assert split.digest == whole.digest
    assert not any(spec.recurrent for spec, _ in whole.head.state_specs())


@pytest.mark.matrix
def test_replicas_share_the_layers_experts(deepseek):
    ranks = HeadRanks(deepseek, kernels="reference", tp=2, dp=2, ep=4)
    ranks.assert_matches(MTPReference(deepseek))
    assert ranks.digest == HeadRanks(deepseek).digest


@pytest.mark.matrix
@pytest.mark.parametrize(("case", "num_layers"), [("deepseek_v3", 61), ("glm4_moe", 46)])
def test_the_first_draft_has_the_logits_of_transformers_own_mtp_model(tmp_path, case, num_layers):
    """transformers finds the layer only at the index that the published models have it at."""
    need("MtpModel" in vars(modeling_layers), "a transformers with MtpModel")
    save_with_mtp(tmp_path, case, num_hidden_layers=num_layers, first_k_dense_replace=num_layers - 1)
    reference, token_ids = MTPReference(tmp_path), prompt(23)
    model = modeling_layers.MtpModel.from_pretrained(reference.target).eval()
    (hidden_states,) = reference.features(token_ids[:-1])
    with torch.no_grad():
        result = model(torch.tensor([token_ids[1:]]), hidden_states[None], None, torch.arange(1, 23)[None], None)
    torch.testing.assert_close(HeadRanks(tmp_path).logits(reference, token_ids, [0]), result[1][0], atol=1e-3, rtol=0)


def test_an_exported_layer_is_the_same_head_and_neither_changes_the_target(tmp_path, deepseek):
    bare = save_target(tmp_path / "bare", "deepseek_v3")
    own, exported = HeadRanks(deepseek), HeadRanks(bare, export_mtp(tmp_path / "head", deepseek), "NEXTN")
    exported.assert_matches(MTPReference(deepseek))
    assert exported.digest == own.digest

    (alone,) = Ranks(bare).models
    for (model,) in (own.models, exported.models):
        assert (model.fingerprint, model.nbytes) == (alone.fingerprint, alone.nbytes)
        assert weights_digest([model.digests]) == weights_digest([alone.digests])


def test_the_layer_takes_the_targets_embedding_and_lm_head(deepseek):
    ranks = HeadRanks(deepseek, kernels="reference")
    target, head = ranks.models[0].decoder, ranks.head.decoder
    assert head.embedding.tokens is target.embedding.tokens
    assert head.lm_head.weight is target.lm_head.weight
    assert ranks.loaded[0].nbytes < ranks.models[0].nbytes / 2


@pytest.mark.matrix
@pytest.mark.parametrize("case", QUANTIZABLE)
def test_a_layer_in_block_fp8_gives_the_logits_of_its_dequantized_form(tmp_path, case):
    quantized, dequantized = write_quantized(save_quantizable(tmp_path / "model", case), "fp8-block")
    ranks = HeadRanks(quantized, tp=2)
    ranks.assert_matches(MTPReference(dequantized), atol=3e-3)
    assert ranks.head.decoder.layers[0][1].sublayers[0].up.scheme is not None


@pytest.mark.matrix
def test_a_layer_that_an_nvfp4_checkpoint_leaves_unquantized_is_read_as_it_is(tmp_path):
    original = {}
    edit_tensors(
        save_quantizable(tmp_path / "model", "qwen3_next"), lambda tensors: original.update(tensors) or tensors
    )
    layer = {name: tensor.bfloat16() for name, tensor in original.items() if name.startswith("mtp.")}
    quantized, dequantized = write_quantized(tmp_path / "model", "modelopt-nvfp4")
    edit_tensors(quantized, lambda tensors: {k: v for k, v in tensors.items() if not k.startswith("mtp.")} | layer)
    edit_tensors(dequantized, lambda tensors: tensors | {name: tensor.float() for name, tensor in layer.items()})
    HeadRanks(quantized, tp=2).assert_matches(MTPReference(dequantized), atol=3e-3)


@pytest.mark.matrix
def test_an_engine_proposes_the_references_drafts_from_an_exported_layer_in_fp8(tmp_path):
    quantized, dequantized = write_quantized(save_quantizable(tmp_path / "model", "deepseek_v3"), "fp8-block")
    head = export_mtp(tmp_path / "head", quantized)
    edit_tensors(quantized, lambda tensors: {name: each for name, each in tensors.items() if "layers.3." not in name})
    assert_drafts_as(MTPReference(dequantized), quantized, drafted_by(head, "NEXTN"))


@pytest.mark.matrix
@pytest.mark.parametrize("case", ["deepseek_v3", "qwen3_next"])
def test_a_dummy_layer_needs_only_the_config(tmp_path, case):
    reference = MTPReference(save_with_mtp(tmp_path / "real", case))
    (save_target(tmp_path / "dummy", case) / "model.safetensors").unlink()
    assert HeadRanks(tmp_path / "dummy", dummy=True).logits(reference, prompt(9), [1, 2]).isfinite().all()


def test_a_model_without_the_layer_is_refused_by_name(tmp_path, tiny, deepseek):
    with pytest.raises(StartupError, match="NEXTN is not supported for llama, only for deepseek_v3"):
        HeadRanks(tiny)
    bare = save_target(tmp_path / "bare", "deepseek_v3")
    with pytest.raises(StartupError, match=r"has none: it lacks the tensor layers\.3\.enorm\.weight"):
        HeadRanks(bare)
    edit_config(bare, num_nextn_predict_layers=0)
    with pytest.raises(StartupError, match="the model has none: its config has num_nextn_predict_layers 0"):
        HeadRanks(bare, dummy=True)
    edit_config(export_mtp(tmp_path / "head", deepseek), hidden_size=7168)
    with pytest.raises(StartupError, match="for a model whose hidden_size is 7168, but this model's is 72"):
        HeadRanks(bare, tmp_path / "head", "NEXTN")
    edit_config(tmp_path / "head", speculators_model_type="mtp")
    with pytest.raises(StartupError, match="is in the format of `speculators`"):
        HeadRanks(bare, tmp_path / "head", "NEXTN")


@pytest.mark.matrix
def test_the_layer_runs_on_the_triton_kernels(tmp_path):
    reference = MTPReference(save_with_mtp(tmp_path, "qwen3_5_text", initializer_range=0.1))
    HeadRanks(tmp_path, kernels="triton", dtype="float16").assert_matches(reference, atol=0.05)
