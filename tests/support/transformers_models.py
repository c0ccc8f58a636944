"""Small random checkpoints of any causal LM that transformers has, to run through its layers."""

import copy
import dataclasses

import torch
import transformers

from tests.support.engine import generate, load
from tests.support.models import END, VOCAB, Oracle, prompt

MAX_PARAMETERS = 20_000_000
WINDOW = 30  # longer than the sequence that the start-up check compares

LAYER_KINDS = ["sliding_attention", "full_attention"]

SIZES = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCAB),
    **dict.fromkeys(("hidden_size", "word_embed_proj_dim", "embedding_size"), 64),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size", "intermediate_size_mlp"), 96),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "share_expert_dim"), 32),
    **dict.fromkeys(("shared_intermediate_size", "expert_ffn_hidden_size", "q_lora_rank", "kv_lora_rank"), 32),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk", "num_key_value_heads"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads"), 4),
    **dict.fromkeys(("head_dim", "v_head_dim", "kv_channels"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim"), 8),
    **dict.fromkeys(("sliding_window", "attention_chunk_size"), WINDOW),
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "is_decoder": True,
    "bos_token_id": 257,
    "eos_token_id": END,
    "pad_token_id": 1,
}

FAMILY_SIZES = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 2.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": LAYER_KINDS * 2},
    "git": {"vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": WINDOW},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["full_attention"] * 4},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 1},
}


def tiny_config(family, **changes):
    """The family's default config, with each size that it has made small."""
    config_class = transformers.CONFIG_MAPPING[family]
    own_fields = {field.name for field in dataclasses.fields(config_class)}
    sizes = SIZES | {config_class.attribute_map.get(name, name): value for name, value in SIZES.items()}
    sizes = {name: value for name, value in sizes.items() if name in own_fields}
    if "kv_lora_rank" in sizes:  # MLA expands its latent for every head, and `head_dim` is that of its RoPE
        sizes |= {"num_key_value_heads": 4, "head_dim": 8}
    return config_class(**copy.deepcopy(sizes | FAMILY_SIZES.get(family, {}) | changes))


def save_shrunk(folder, family, dtype=torch.float32, **changes):
    """Saves a model of `tiny_config`, whose norms, biases and scales are random too."""
    config = tiny_config(family, **changes)
    with torch.device("meta"):
        assert transformers.AutoModelForCausalLM.from_config(config).num_parameters() < MAX_PARAMETERS
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.std(correction=0) < 0.1:
            tensor += 0.2 * torch.randn_like(tensor)
    model.to(dtype).save_pretrained(folder)
    return folder


def assert_right(folder, **settings):
    """Several sequences at once, in chunks, past the window and then from the cache, against transformers."""
    small = {"dtype": "float32", "model_impl": "transformers", "page_size": 4, "chunked_prefill_size": 40}
    engine = load(folder, **small | settings)
    oracle = Oracle(folder)
    prompts = [prompt(length) for length in (1, 29, 75)]
    for _ in range(2):
        answers = generate(engine, prompts, 3)
        for ids, tokens in zip(prompts, answers, strict=True):
            oracle.assert_greedy(ids, [token.id for token in tokens], [token.logprob for token in tokens])
        prompts = [ids + [token.id for token in tokens] for ids, tokens in zip(prompts, answers, strict=True)]
    assert engine.core.scheduler.counts["cached_tokens"] >= 100
    return engine
