"""EAGLE-3 heads in each published layout give the logits of a reference, and others are refused by name."""

import json
import shutil
from functools import partial

import pytest
import torch

from pdserve.errors import StartupError
from pdserve.models.drafters.configs import check_draft_head
from pdserve.models.drafters.loader import load_draft_head
from pdserve.models.loading.config import read_config
from tests.support.drafting import drafted_by
from tests.support.head_ranks import HeadRanks, assert_drafts_as
from tests.support.heads import LAYER_IDS, Eagle3Reference, save_eagle3, save_target
from tests.support.models import prompt
from tests.support.needs import cases
from tests.support.quantize import QUANTIZABLE, edit_config, edit_tensors, write_quantized
from tests.support.quantized_models import quantized_on_load
from tests.support.ranks import Ranks

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
HEADS = {
    "specforge": ("specforge", {}),
    "original": ("original", {}),
    "modelopt": ("modelopt", {"feature_layers": [1, 4, 8], "norm_before_fc": True, "draft_vocab_size": None}),
    "speculators": ("speculators", {"feature_layers": [1, 4, 5], "embedding": "copy", "model_type": "qwen3"}),
    "specforge 3.1": ("specforge", {"fc_norm": True, "norm_output": True, "feature_layers": [2, 5]}),
    "speculators with two layers, a window and biases": (
        "speculators",
        {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
        | {"attention_bias": True, "norm_before_residual": False, "draft_vocab_size": 259},
    ),
    "narrower than its target, with scaled rope": (
        "specforge",
        {"hidden_size": 40, "embedding": "own", "rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 8}},
    ),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """With eight layers, the usual features are the inputs of 2, 4 and 5."""
    return save_target(tmp_path_factory.mktemp("target"), "llama", num_hidden_layers=8, num_attention_heads=4)


@pytest.fixture(scope="module")
def load_head(target):
    (model,) = Ranks(target, "reference").models
    return partial(load_draft_head, "EAGLE3", model, target, read_config(target))


def save(folder, target, name):
    layout, changes = HEADS[name]
    return save_eagle3(folder, target, layout, **changes)


@pytest.mark.parametrize("name", HEADS)
def test_a_head_gives_the_references_logits(tmp_path, target, name):
    head = save(tmp_path, target, name)
    ranks, reference = HeadRanks(target, head), Eagle3Reference(target, head)
    assert list(ranks.head.feature_layers) == reference.feature_layers
    assert check_draft_head("EAGLE3", read_config(target), head) == ranks.head.feature_layers
    ranks.assert_matches(reference)


@pytest.mark.matrix
@pytest.mark.parametrize("name", HEADS)
def test_ranks_give_the_same_logits_and_digest_on_a_stage_without_the_embedding(tmp_path, target, name):
    head = save(tmp_path, target, name)
    split = HeadRanks(target, head, kernels="reference", tp=4, pp=2)
    split.assert_matches(Eagle3Reference(target, head))
    assert split.digest == HeadRanks(target, head).digest


@pytest.mark.parametrize("name", cases("modelopt", rest=[name for name in HEADS if name != "modelopt"]))
def test_an_engine_proposes_the_references_drafts_and_changes_no_answer(tmp_path, target, name):
    head = save(tmp_path, target, name)
    assert_drafts_as(Eagle3Reference(target, head), target, drafted_by(head, "EAGLE3"))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (2, 18, 33)),
        ({LAYER_IDS: [1, 17, 32]}, (1, 17, 32)),
        ({"eagle_config": {LAYER_IDS: [1, 17, 32]}}, (2, 18, 33)),
        ({"eagle_config": {LAYER_IDS: [2, 18, 33]}}, (2, 18, 33)),
        ({"eagle_config": {LAYER_IDS: [24, 30, 36]}}, (24, 30, 36)),
        ({"eagle_config": {LAYER_IDS: [23, 29, 35]}}, (24, 30, 36)),
        ({"model_type": "qwen3_moe", LAYER_IDS: None, "eagle_config": {LAYER_IDS: []}}, (2, 18, 33)),
    ],
)
def test_layer_ids_are_read_as_their_writer_meant_them(tmp_path, target, changes, expected):
    edit_config(save_eagle3(tmp_path, target), **changes)
    assert check_draft_head("EAGLE3", read_config(target) | {"num_hidden_layers": 36}, tmp_path) == expected


@pytest.mark.matrix
@pytest.mark.parametrize("case", ["gpt2", "gemma3_text", "nemotron_h"])
def test_a_head_borrows_the_unscaled_embedding_of_any_target(tmp_path, case):
    target = save_target(tmp_path / "target", case)
    draft_vocab_size = 200 if "gemma" in case else None  # the reference would leave out Gemma's cap on logits
    head = save_eagle3(tmp_path / "head", target, feature_layers=[0, 1], draft_vocab_size=draft_vocab_size)
    for pp in (1, 2):
        HeadRanks(target, head, pp=pp).assert_matches(Eagle3Reference(target, head))


def test_a_tied_lm_head_serves_as_the_embedding_on_a_later_stage(tmp_path):
    target = save_target(tmp_path / "target", "llama", tie_word_embeddings=True)
    head = save_eagle3(tmp_path / "head", target)
    staged = HeadRanks(target, head, pp=2)
    staged.assert_matches(Eagle3Reference(target, head))
    assert staged.loaded[0].nbytes == HeadRanks(target, head).loaded[0].nbytes


def test_a_head_holds_no_second_copy_of_what_the_target_has(tmp_path, target, load_head):
    def load(name, **changes):
        return load_head(save_eagle3(tmp_path / name, target, **changes))

    table_bytes = 259 * 72 * 4
    borrowing = load("borrowing", draft_vocab_size=None).nbytes
    assert load("copy", draft_vocab_size=None, embedding="copy").nbytes == borrowing
    assert load("own", draft_vocab_size=259, embedding="own").nbytes == borrowing + 2 * table_bytes


def test_the_digest_follows_the_weights_the_settings_and_the_quantization_but_not_the_layout(tmp_path, target):
    def digest(name, layout="specforge", quantization=None, **changes):
        head = save_eagle3(tmp_path / name, target, layout, **{"rope_theta": 100.0} | changes)
        return HeadRanks(target, head, kernels="reference", quantization=quantization).digest

    usual = digest("usual")
    assert digest("pickled", "original") == usual
    others = [digest("seed", seed=2), digest("layers", feature_layers=[1, 4, 5]), digest("int8", quantization="int8")]
    assert len({usual, *others}) == 4


@pytest.mark.parametrize("stored", cases("fp8-block", rest=["modelopt-nvfp4", "ct-w4a16", "awq"]))
def test_a_quantized_head_gives_the_logits_of_its_dequantized_form(tmp_path, stored):
    target = save_target(tmp_path / "target", "llama", **QUANTIZABLE)
    head = save_eagle3(tmp_path / "head", target, "speculators", intermediate_size=128, head_dim=32)
    quantized, dequantized = write_quantized(head, stored, also=("fc.weight",))
    ranks = HeadRanks(target, quantized, tp=2)
    ranks.assert_matches(Eagle3Reference(target, dequantized), atol=3e-3)
    assert ranks.head.fc.scheme is not None


@pytest.mark.matrix
def test_a_head_and_its_target_are_quantized_each_by_its_own_flag(tmp_path):
    target = save_target(tmp_path / "target", "llama", **QUANTIZABLE)
    head = save_eagle3(tmp_path / "head", target, intermediate_size=128)
    reference = Eagle3Reference(quantized_on_load(target, "int8"), quantized_on_load(head, "int4"))
    HeadRanks(target, head, quantization="int4", target_quantization="int8", pp=2).assert_matches(reference, atol=3e-3)
    with pytest.raises(StartupError, match="--speculative-draft-model-quantization awq names a checkpoint's format"):
        HeadRanks(target, head, quantization="awq")


@pytest.mark.matrix
def test_a_dummy_head_needs_only_its_config(tmp_path, target):
    reference = Eagle3Reference(target, save(tmp_path, target, "specforge 3.1"))
    (tmp_path / "model.safetensors").unlink()
    logits = HeadRanks(target, tmp_path, dummy=True).logits(reference, prompt(9), [1, 2])
    assert logits.isfinite().sum(1).tolist() == [200, 200]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 80}, "for a model whose hidden_size is 80, but this model's is 72"),
        ({"target_hidden_size": 80}, "for a model whose hidden_size is 80"),
        ({"vocab_size": 300}, "for a model whose vocab_size is 300, but this model's is 259"),
        ({"draft_vocab_size": 300}, "a draft_vocab_size above its vocab_size"),
        ({LAYER_IDS: [2, 4, 9]}, r"layers \[2, 4, 9\], which must be different ones from 0 to 8"),
        ({"eagle_config": {LAYER_IDS: [1, 1, 3]}}, r"layers \[2, 2, 4\]"),
        ({LAYER_IDS: "2,4"}, "not a valid config of an EAGLE-3 head"),
        ({"num_attention_heads": 0}, r"not a valid config .* `\$.num_attention_heads`"),
        ({"eagle_config": [1]}, "eagle_config in .* must be a JSON object"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "EAGLE-1 or EAGLE-2"),
        ({"speculators_model_type": "eagle"}, "EAGLE-1 or EAGLE-2"),
        ({"speculators_model_type": "dflash"}, "speculators_model_type 'dflash'"),
        ({"eagle_config": {"parallel_draft_step": 4}}, "parallel_draft_step 4 is not supported"),
        (
            {"model_type": "deepseek_v3", "architectures": ["Eagle3DeepseekV2ForCausalLM"]},
            "layers of the model_type 'deepseek_v3'",
        ),
        ({"layer_types": ["sliding_attention"]}, "sliding_attention, but there is no sliding_window"),
        ({"layer_types": ["full_attention"] * 2, "num_hidden_layers": 3}, "layer_types has 2 entries for 3 layers"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_name(tmp_path, target, load_head, changes, message):
    edit_config(save_eagle3(tmp_path, target), **changes)
    with pytest.raises(StartupError, match=message):
        load_head(tmp_path)


def without(name):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if key != name}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without("midlayer.hidden_norm.weight"), "EAGLE-1 or EAGLE-2 head, which is not supported"),
        (without("fc.weight"), "use --speculative-algorithm STANDALONE"),
        (without("d2t"), "lacks the tensor d2t"),
        (without("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda tensors: tensors | {"d2t": tensors["d2t"] + torch.arange(200)}, "It must hold offsets"),
        (lambda tensors: tensors | {"input_norm.weight": torch.ones(216)}, "has the tensor input_norm.weight"),
        (lambda tensors: tensors | {"fc.weight": torch.ones(72, 288)}, r"fc.weight has shape \(72, 288\)"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(tmp_path, target, load_head, edit, message):
    edit_tensors(save_eagle3(tmp_path, target), edit)
    with pytest.raises(StartupError, match=message):
        load_head(tmp_path)


def test_a_pickled_head_runs_no_code(tmp_path, target, load_head):
    class Copies:
        def __reduce__(self):
            return shutil.copy, (str(tmp_path / "config.json"), str(tmp_path / "copied"))

    path = save_eagle3(tmp_path, target, "original") / "pytorch_model.bin"
    whole = path.read_bytes()
    for write, message in (
        (lambda: torch.save({"fc.weight": Copies()}, path), "it holds more than tensors"),
        (lambda: torch.save([torch.ones(1)], path), "it must hold a state dict"),
        (lambda: path.write_bytes(whole[:1000]), "cannot read .*pytorch_model.bin"),
        (path.unlink, "has none of model.safetensors, model.safetensors.index.json and pytorch_model.bin"),
    ):
        write()
        with pytest.raises(StartupError, match=message):
            load_head(tmp_path)
    assert not (tmp_path / "copied").exists()


def test_old_names_of_the_features_norms_are_read(tmp_path, target):
    head = save_eagle3(tmp_path, target, fc_norm=True)
    reference = Eagle3Reference(target, head)
    old = {f"fc_norm.{index}.weight": f"aux_norm_{level}.weight" for index, level in enumerate(("low", "mid", "high"))}
    edit_tensors(head, lambda tensors: {old.get(name, name): tensor for name, tensor in tensors.items()})
    config = json.loads((head / "config.json").read_text())
    config["use_aux_norm"] = config.pop("fc_norm")
    (head / "config.json").write_text(json.dumps(config))
    HeadRanks(target, head).assert_matches(reference)


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["speculators", "specforge 3.1"])
def test_a_head_runs_on_the_triton_kernels(tmp_path, target, name):
    """Their activations have 16 bits, and they overwrite a residual."""
    head = save(tmp_path, target, name)
    HeadRanks(target, head, kernels="triton", dtype="float16").assert_matches(Eagle3Reference(target, head), atol=0.05)
