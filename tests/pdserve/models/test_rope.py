import pytest
import torch
from transformers import LlamaConfig, Qwen3NextConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRotaryEmbedding

from pdserve.kernels.reference.kernels import ReferenceKernels
from pdserve.layers.rope import RotaryEmbedding

ORIGINAL = {"original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    "parameters",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 16.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": None, "truncate": False, "beta_fast": 16.0, "beta_slow": 2.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 0.7, **ORIGINAL},
        {"rope_type": "yarn", "factor": 16.0, "attention_factor": 1.1, **ORIGINAL},
        {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        {"rope_type": "proportional", "partial_rotary_factor": 0.3, "factor": 8.0},
        {"rope_type": "longrope", "short_factor": [1.2] * 64, "long_factor": [9.0] * 64, **ORIGINAL},
    ],
    ids=lambda parameters: parameters["rope_type"],
)
def test_frequencies_at_the_size_of_real_models_equal_those_of_transformers(parameters):
    config = LlamaConfig(max_position_embeddings=131072, rope_parameters=parameters | {"rope_theta": 5e5})
    ours, theirs = (
        RotaryEmbedding(ReferenceKernels(), config.rope_parameters, 128, 131072),
        LlamaRotaryEmbedding(config),
    )
    torch.testing.assert_close(ours.inv_freq, theirs.inv_freq, rtol=2e-6, atol=0)
    assert ours.scale == pytest.approx(theirs.attention_scaling)
    assert ours.max_positions == (8192 if parameters["rope_type"] == "longrope" else 131072)


@pytest.mark.parametrize("parameters", [{"rope_type": "default"}, {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}])
def test_a_partial_rotation_has_the_frequencies_of_a_narrower_head(parameters):
    config = Qwen3NextConfig(rope_parameters=parameters | {"rope_theta": 1e7, "partial_rotary_factor": 0.25})
    ours = RotaryEmbedding(
        ReferenceKernels(), config.rope_parameters, config.head_dim, config.max_position_embeddings, partial=True
    )
    torch.testing.assert_close(ours.inv_freq, Qwen3NextRotaryEmbedding(config).inv_freq, rtol=2e-6, atol=0)
