"""The Mamba-2 and delta-net families against transformers, whole and split over ranks."""

import json
import math
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from pdserve.errors import StartupError
from pdserve.kernels.ssm import SCAN_CHUNK
from pdserve.state.layout import CacheGroup
from tests.support.families.recurrent import CASES
from tests.support.models import Oracle, prompt, save_tiny
from tests.support.needs import cases
from tests.support.quantize import edit_tensors
from tests.support.ranks import Ranks, assert_matches

PROMPTS = [prompt(length) for length in (1, SCAN_CHUNK + 1, 2 * SCAN_CHUNK + 20)]
FIRST = [name for name, (family, _) in CASES.items() if name == family]
QUICK = [
    ("granitemoehybrid", "cpu", (("tp", 2), ("pp", 2))),
    ("nemotron_h", "cpu", (("tp", 4),)),
    ("nemotron with biases, latent experts and a stateless half", "cpu", (("pp", 2),)),
    ("falcon_h1", "reference", (("tp", 2),)),
    ("qwen3_next", "reference", ()),
]
ALL = [
    ("granite without experts, with rope, groups, biases and limits", "cpu", (("tp", 2),)),
    ("falcon with biases and the norm before the gate", "cpu", (("tp", 4),)),
    ("falcon without a norm", "cpu", ()),
    ("qwen3_next", "cpu", (("tp", 4),)),
    *((name, kernels, shape) for name in CASES for kernels in ("cpu", "reference") for shape in ((), (("tp", 2),))),
    *((name, "cpu", (("tp", 4), ("pp", 2))) for name in FIRST),
    *((name, kernels, (("dp", 2), ("ep", 2))) for name in FIRST for kernels in ("cpu", "reference")),
]
REST = [case for index, case in enumerate(ALL) if case not in QUICK + ALL[:index]]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def folder(name):
        family, changes = CASES[name]
        return save_tiny(tmp_path_factory.mktemp(family), family, **changes)

    return folder


def edited(source, folder, drop=(), **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: fields[key] for key in fields.keys() - drop} | changes))
    return folder


@pytest.mark.parametrize("case", cases(*QUICK, rest=REST), ids=str)
def test_logprobs_equal_those_of_transformers(saved, case):
    name, kernels, shape = case
    assert_matches(Ranks(saved(name), kernels, **dict(shape)), Oracle(saved(name)), PROMPTS)


@pytest.mark.parametrize("name", cases(FIRST[0], FIRST[-1], rest=FIRST[1:-1]))
def test_a_long_chunk_is_right_and_later_tokens_need_each_state(saved, monkeypatch, name):
    ranks, ids = Ranks(saved(name)), prompt(2 * SCAN_CHUNK + 4)
    expected = Oracle(saved(name)).logprobs(ids, [0])[0]

    def error(lost):
        def lose(pool, *arguments, **options):
            Ranks._forget(ranks, pool, *arguments, **options)
            if lost is not None:
                pool.component(lost).zero_()

        monkeypatch.setattr(ranks, "_forget", lose)
        return (ranks.logprobs([ids], chunks=(len(ids) - 1, 2))[0][len(ids)] - expected).abs()

    assert error(None).max() < 1e-3
    recurrent = [
        index for index, each in enumerate(ranks.layout.components) if each.state.cache_group is CacheGroup.RECURRENT
    ]
    assert len(recurrent) == 3
    for index in recurrent:
        assert error(index).median() > 0.03


@pytest.mark.parametrize("name", cases("qwen3_next", rest=["granitemoehybrid", "nemotron_h", "falcon_h1"]))
def test_a_heads_state_has_one_layout_on_any_kernels_and_ranks(saved, name):
    whole, split = Ranks(saved(name), "reference"), Ranks(saved(name), "cpu", tp=4)
    for ranks in (whole, split):
        ranks.logprobs(PROMPTS[1:2])
    for pool in split.pools:
        for index, block in enumerate(pool.shards):
            if split.layout.components[index].state.recurrent:
                expected = whole.pools[0].component(index)[:, 0, block.heads]
                torch.testing.assert_close(pool.component(index)[:, 0], expected, atol=1e-3, rtol=1e-3)


def test_nemotron_loads_with_the_spellings_and_extra_tensors_of_published_checkpoints(saved, tmp_path):
    old = {"hybrid_override_pattern": "M*-ME", "attention_head_dim": 16, "time_step_limit": [0.0, math.inf]}
    edited(saved("nemotron_h"), tmp_path, ["layers_block_type", "head_dim"], num_nextn_predict_layers=1, **old)
    assert "backbone.layers.4.mixer.experts.0.up_proj.weight" in load_file(tmp_path / "model.safetensors")
    edit_tensors(tmp_path, lambda tensors: tensors | {"mtp.layers.0.eh_proj.weight": torch.zeros(3, 3)})
    assert_matches(Ranks(tmp_path), Oracle(saved("nemotron_h")), PROMPTS[1:2])


@pytest.mark.parametrize(
    ("name", "drop", "old"),
    [
        ("granitemoehybrid", [], {"layer_types": ["mamba", "attention", "mamba"], "rope_scaling": None}),
        ("qwen3_next", ["layer_types"], {"full_attention_interval": 2, "partial_rotary_factor": 0.25}),
    ],
)
def test_old_spellings_of_a_config_load(saved, tmp_path, name, drop, old):
    edited(saved(name), tmp_path, [*drop, "rope_parameters", "time_step_limit"], rope_theta=10000.0, **old)
    assert_matches(Ranks(tmp_path), Oracle(saved(name)), PROMPTS[1:2])


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("granitemoehybrid", "hidden_act", "gelu"),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("granitemoehybrid", "mamba_n_groups", 3),
        ("granitemoehybrid", "mamba_d_conv", 1),
        ("granitemoehybrid", "time_step_limit", [2.0, 1.0]),
        ("granitemoehybrid", "layer_types", ["mamba", "sliding_attention", "mamba"]),
        ("nemotron_h", "mamba_hidden_act", "relu"),
        ("nemotron_h", "mlp_hidden_act", "silu"),
        ("nemotron_h", "attention_bias", True),
        ("nemotron_h", "mamba_proj_bias", True),
        ("nemotron_h", "sliding_window", 8),
        ("nemotron_h", "n_shared_experts", 2),
        ("nemotron_h", "n_groups", 0),
        ("falcon_h1", "attn_layer_indices", [1]),
        ("falcon_h1", "mamba_use_mlp", False),
        ("falcon_h1", "ssm_multipliers", [1.0]),
        ("qwen3_next", "use_sliding_window", True),
        ("qwen3_next", "linear_num_key_heads", 3),
        ("qwen3_next", "decoder_sparse_step", 0),
    ],
)
def test_what_is_not_supported_is_refused_by_name(saved, tmp_path, name, field, value):
    with pytest.raises(StartupError, match=field):
        Ranks(edited(saved(name), tmp_path, **{field: value}), "reference")


@pytest.mark.parametrize(
    ("name", "changes", "what"),
    [
        ("granitemoehybrid", {}, "8 Mamba heads"),
        ("nemotron_h", {"mamba_num_heads": 6}, "2 Mamba groups"),
        ("qwen3_next", {"linear_num_value_heads": 6}, "2 linear-attention key heads"),
    ],
)
def test_heads_that_do_not_divide_are_named(saved, tmp_path, name, changes, what):
    with pytest.raises(StartupError, match=f"{what} do not divide among 3 ranks"):
        Ranks(edited(saved(name), tmp_path, **changes), "reference", tp=3)


def test_biases_of_nemotrons_routed_experts_are_refused(saved, tmp_path):
    bias = {"backbone.layers.4.mixer.experts.0.up_proj.bias": torch.ones(24)}
    edit_tensors(edited(saved("nemotron_h"), tmp_path), lambda tensors: tensors | bias)
    with pytest.raises(StartupError, match="mlp_bias"):
        Ranks(tmp_path, "reference")
