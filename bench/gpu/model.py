"""The shape of Llama 3.1 8B, and the work that its steps cannot do without."""

import json
from pathlib import Path

LAYERS, HIDDEN, INNER, HEADS, KV_HEADS, DIM, VOCAB = 32, 4096, 14336, 32, 8, 128, 128256
ATTENTION, MLP, HEAD = 2 * HIDDEN * (HEADS + KV_HEADS) * DIM, 3 * HIDDEN * INNER, HIDDEN * VOCAB  # parameters


def save_config(folder: Path) -> Path:
    sizes = {"num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": VOCAB}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "max_position_embeddings": 131072}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **sizes, **heads}))
    return folder


def decode_bytes(sequences: int, length: int) -> int:
    return 2 * (LAYERS * (ATTENTION + MLP + sequences * length * 2 * KV_HEADS * DIM) + HEAD)


def attention_operations(length: int) -> int:
    """Of one layer, and of the causal half alone."""
    return 2 * HEADS * DIM * length * (length + 1)


def prefill_operations(length: int) -> int:
    """The last MLP and the head see only the last token."""
    products = length * (LAYERS * ATTENTION + (LAYERS - 1) * MLP) + MLP + HEAD
    return 2 * products + LAYERS * attention_operations(length)
