"""Lends a draft head the embedding and the LM head of its target."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from pdserve.kernels.weights import PackedWeight
from pdserve.layers.decoder import Decoder
from pdserve.layers.embedding import VocabShard
from pdserve.models.builders.dense import are_equal
from pdserve.models.builders.weights import WeightLoader
from pdserve.models.loader import LoadedModel
from pdserve.models.loading.checkpoint import Checkpoint
from pdserve.models.loading.dummy import DummyCheckpoint

EMBEDDING_NAMES = ("embed_tokens", "wte", "embeddings")


@dataclass(frozen=True)
class Target:
    """The model that a head drafts for, on a rank of its last pipeline stage.

    What this rank does not hold in a form that a head can use is read again. That adds to no digest, since the
    target's own covers it.
    """

    model: LoadedModel
    folder: Path
    config: dict[str, Any]
    dummy: bool

    def embedding(self) -> VocabShard:
        """The table alone: a head's embeddings are not scaled, even where the target's are."""
        return self._held_embedding() or self._read(self._embedding_name())

    def lm_head(self) -> PackedWeight:
        decoder = self.model.decoder
        if isinstance(decoder, Decoder) and decoder.lm_head is not None:
            return decoder.lm_head.weight
        name = "lm_head" if "lm_head.weight" in self._weights.checkpoint else self._embedding_name()
        return decoder.kernels.as_lm_head(self._read(name).weight)

    def deduplicated(self, embedding: VocabShard) -> VocabShard:
        """The target's embedding if a head's own is a copy of it, as it often is. Or else the head's."""
        held = self._held_embedding()
        return held if held is not None and are_equal(held.weight, embedding.weight) else embedding

    def _held_embedding(self) -> VocabShard | None:
        decoder = self.model.decoder
        return decoder.embedding.tokens if isinstance(decoder, Decoder) and decoder.embedding else None

    def _embedding_name(self) -> str:
        stored = (name for name in EMBEDDING_NAMES if f"{name}.weight" in self._weights.checkpoint)
        return next(stored, EMBEDDING_NAMES[0])

    def _read(self, module: str) -> VocabShard:
        decoder = self.model.decoder
        return self._weights.vocab_parallel(module, decoder.vocab_size, decoder.hidden_size)

    @cached_property
    def _weights(self) -> WeightLoader:
        decoder = self.model.decoder
        checkpoint: Checkpoint | DummyCheckpoint
        if self.dummy:
            checkpoint = DummyCheckpoint(decoder.kernels.device, self.folder)
        else:
            checkpoint = Checkpoint(self.folder, num_layers=0)
        method = None if checkpoint.quant_config else self.model.quantization
        dtype = getattr(torch, self.model.dtype)
        return WeightLoader(checkpoint, decoder.kernels, dtype, decoder.parallel, lambda _: None, method)
