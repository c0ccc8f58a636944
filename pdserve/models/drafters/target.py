"""Lends a draft head the embedding and the LM head of its target."""

from dataclasses import dataclass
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
    """The model that a head drafts for, on a rank of its last pipeline stage."""

    model: LoadedModel
    folder: Path
    config: dict[str, Any]
    dummy: bool

    @property
    def decoder(self) -> Decoder:
        assert isinstance(self.model.decoder, Decoder), "only our own layers give a head its features"
        return self.model.decoder

    def embedding(self) -> VocabShard:
        """The table alone: a head's embeddings are not scaled, even where the target's are."""
        if self.decoder.embedding is not None:
            return self.decoder.embedding.tokens
        return self.deduplicated(self._read_embedding())

    def lm_head(self) -> PackedWeight:
        assert self.decoder.lm_head is not None
        return self.decoder.lm_head.weight

    def deduplicated(self, embedding: VocabShard) -> VocabShard:
        """The same table in the target's memory, if this rank holds it as its embedding or as a tied LM head."""
        held = self.decoder.embedding
        if held is not None and are_equal(held.tokens.weight, embedding.weight):
            return held.tokens
        if are_equal(self.lm_head(), self.decoder.kernels.as_lm_head(embedding.weight)):
            return VocabShard(self.lm_head(), embedding.first_id)
        return embedding

    def _read_embedding(self) -> VocabShard:
        """Reads it as the first stage does. That adds to no digest, since the target's own covers it."""
        decoder = self.decoder
        checkpoint: Checkpoint | DummyCheckpoint
        if self.dummy:
            checkpoint = DummyCheckpoint(decoder.kernels.device, self.folder)
        else:
            checkpoint = Checkpoint(self.folder, num_layers=0)
        method = None if checkpoint.quant_config else self.model.quantization
        dtype = getattr(torch, self.model.dtype)
        weights = WeightLoader(checkpoint, decoder.kernels, dtype, decoder.parallel, lambda _: None, method)
        name = next((name for name in EMBEDDING_NAMES if f"{name}.weight" in checkpoint), EMBEDDING_NAMES[0])
        return weights.vocab_parallel(name, decoder.vocab_size, decoder.hidden_size)
