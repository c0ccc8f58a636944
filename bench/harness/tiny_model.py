"""A random Llama of three layers, with a byte tokenizer and a chat template that shows tools."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HIDDEN, INNER, LAYERS, HEADS, KV_HEADS = 64, 96, 3, 4, 2
CONTEXT = 32768
MARKERS = ["<role>", "<end>", "<tool_call>", "</tool_call>"]
VOCAB = 256 + len(MARKERS)
TEMPLATE = """
{%- if tools %}<role>tools{{ "\\n" }}{% for tool in tools %}{{ tool | tojson }}{{ "\\n" }}{% endfor %}<end>{% endif %}
{%- for m in messages %}<role>{{ m.role }}{{ "\\n" }}{{ m.content or "" }}
    {%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>
{%- endfor %}
{%- if add_generation_prompt %}<role>assistant{{ "\\n" }}{% endif %}"""


def save_tiny(folder: Path) -> Path:
    folder.mkdir()
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": CONTEXT,
        "eos_token_id": 256 + MARKERS.index("<end>"),
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    _save_weights(folder)
    _save_tokenizer(folder)
    return folder


def _save_weights(folder: Path) -> None:
    """They are large enough that every token depends on all of the state before it."""
    kv = HIDDEN // HEADS * KV_HEADS
    layer = {
        f"self_attn.{name}_proj": (size, HIDDEN) for name, size in zip("qkvo", (HIDDEN, kv, kv, HIDDEN), strict=True)
    }
    layer |= {"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (VOCAB, HIDDEN), "lm_head": (VOCAB, HIDDEN)}
    norms = [f"model.layers.{index}.{at}_layernorm" for index in range(LAYERS) for at in ("input", "post_attention")]
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(0, 0.2, shape) for name, shape in shapes.items()}
    tensors |= {name: np.ones(HIDDEN) for name in [*norms, "model.norm"]}
    save_file({f"{name}.weight": t.astype(np.float32) for name, t in tensors.items()}, folder / "model.safetensors")


def _save_tokenizer(folder: Path) -> None:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
