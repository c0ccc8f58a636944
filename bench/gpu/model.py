"""The shape of Llama 3.1 8B, and the work that its steps cannot do without."""

import json
from dataclasses import dataclass
from pathlib import Path

LAYERS, HIDDEN, INNER, HEADS, KV_HEADS, DIM, VOCAB = 32, 4096, 14336, 32, 8, 128, 128256
ATTENTION, MLP, HEAD = 2 * HIDDEN * (HEADS + KV_HEADS) * DIM, 3 * HIDDEN * INNER, HIDDEN * VOCAB  # parameters


@dataclass(frozen=True)
class StepWorkload:
    device: str = "cuda"
    shape: tuple[int, int, int, int, int, int] = (LAYERS, HIDDEN, INNER, HEADS, KV_HEADS, VOCAB)
    decode_batches: tuple[int, ...] = (1, 16, 64)
    decode_context: int = 512
    decode_steps: int = 64
    prefill_lengths: tuple[int, ...] = (2048, 8192)
    turns: int = 5
    # Sequences, their length, and the drafts of each.
    verifications: tuple[tuple[int, int, int], ...] = (
        *((1, 512, 3), (1, 512, 15), (1, 32768, 3), (1, 32768, 15)),
        *((16, 4096, 3), (16, 4096, 15), (64, 1024, 3)),
    )
    verification_steps: int = 16

    @property
    def vocab(self) -> int:
        return self.shape[-1]

    def save_config(self, folder: Path) -> None:
        names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
        sizes = dict(zip((*names, "vocab_size"), self.shape, strict=True))
        config = {"model_type": "llama", "max_position_embeddings": 131072, **sizes}
        (folder / "config.json").write_text(json.dumps(config))


REHEARSAL = StepWorkload("cpu", (1, 32, 32, 2, 1, 100), (1, 2), 4, 2, (9,), 1, ((2, 9, 2),), 1)
"""The same calls on a tiny model in Triton's interpreter, to find errors in these scripts without a GPU."""


def decode_bytes(sequences: int, length: int) -> int:
    return 2 * (LAYERS * (ATTENTION + MLP + sequences * length * 2 * KV_HEADS * DIM) + HEAD)


def attention_operations(length: int) -> int:
    """Of one layer, and of the causal half alone."""
    return 2 * HEADS * DIM * length * (length + 1)


def prefill_operations(length: int) -> int:
    """The last MLP and the head see only the last token."""
    products = length * (LAYERS * ATTENTION + (LAYERS - 1) * MLP) + MLP + HEAD
    return 2 * products + LAYERS * attention_operations(length)
