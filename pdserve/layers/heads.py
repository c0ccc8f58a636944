"""The forward passes of the draft heads: EAGLE-3's, and that of a multi-token prediction (MTP) layer.

Each keeps its embedding, layers and LM head in a `Decoder`, and differs from one in what enters its first layer.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import Kernels
from pdserve.kernels.weights import Norm, PackedWeight
from pdserve.layers.decoder import Decoder, ForwardContext, ResidualBlock
from pdserve.layers.draft_head import HeadOutput
from pdserve.state.layout import StateSpec
from pdserve.state.pool import StatePool


@dataclass(frozen=True)
class Head:
    """What the two kinds of `DraftHead` share."""

    decoder: Decoder
    embedding_norm: Norm
    hidden_norm: Norm

    @property
    def kernels(self) -> Kernels:
        return self.decoder.kernels

    @property
    def hidden_size(self) -> int:
        return self.decoder.hidden_size

    def state_specs(self) -> list[tuple[StateSpec, int]]:
        return self.decoder.state_specs()

    def _context(self, pool: StatePool, batch: ForwardBatch) -> ForwardContext:
        return ForwardContext(self.kernels, self.decoder.parallel, pool, batch)

    def _beside_embeddings(self, ctx: ForwardContext, normed_hidden_states: Tensor) -> Tensor:
        """Each token's normed embedding, followed by its normed hidden state."""
        assert self.decoder.embedding is not None
        embeddings = self.decoder.embedding(ctx.kernels, ctx.parallel, ctx.batch)
        return _concatenate(ctx.kernels, [ctx.kernels.norm(embeddings, self.embedding_norm), normed_hidden_states])

    def _blocks(self) -> list[tuple[int, ResidualBlock]]:
        """Every block in the order that they run, after the index of its layer."""
        return [(layer, block) for layer, blocks in self.decoder.layers.items() for block in blocks]

    def _finish(
        self, ctx: ForwardContext, x: Tensor, blocks: list[tuple[int, ResidualBlock]], *, norm_output: bool
    ) -> HeadOutput:
        """Runs these blocks, of which the last is an MLP or experts, and then the LM head."""
        *with_all_rows, (_, feed_forward) = blocks
        for layer, block in with_all_rows:
            ctx.layer = layer
            x = block(ctx, x)
        x = feed_forward(ctx, ctx.kernels.select_rows(x, ctx.batch.logits_indices))

        lm_head = self.decoder.lm_head
        assert lm_head is not None
        normed = ctx.kernels.norm(x, lm_head.norm)
        local_logits = ctx.kernels.linear(normed, lm_head.weight)
        logits = ctx.parallel.tp_group.gather(ctx.kernels, local_logits, lm_head.vocab_size)
        return HeadOutput(logits, _float32_copy(ctx.kernels, normed) if norm_output else x)


@dataclass(frozen=True)
class Eagle3Head(Head):
    """An EAGLE-3 head. Its first attention takes rows of twice its width, and has no norm of its own."""

    feature_layers: tuple[int, ...]
    target_token_ids: Tensor | None
    fc: PackedWeight  # of the features side by side
    feature_norms: tuple[Norm, ...] | None  # `fc_norm`: one for each feature
    input_norm: Norm | None  # `norm_before_fc`: one over all of them
    norm_before_residual: bool  # the residual stream starts from the normed hidden state
    norm_output: bool  # the next pass takes the output after the final norm

    def combine_features(self, features: list[Tensor]) -> Tensor:
        kernels = self.kernels
        if self.feature_norms is not None:
            features = [kernels.norm(each, norm) for each, norm in zip(features, self.feature_norms, strict=True)]
        x = _concatenate(kernels, features)
        if self.input_norm is not None:
            x = kernels.norm(x, self.input_norm)
        return kernels.linear(x, self.fc)

    def forward(self, pool: StatePool, batch: ForwardBatch, hidden_states: Tensor) -> HeadOutput:
        ctx = self._context(pool, batch)
        normed = ctx.kernels.norm(hidden_states, self.hidden_norm)
        residual = _float32_copy(ctx.kernels, normed if self.norm_before_residual else hidden_states)
        (_, attention), *others = self._blocks()
        x = attention.branch(ctx, self._beside_embeddings(ctx, normed), residual)
        return self._finish(ctx, x, others, norm_output=self.norm_output)


@dataclass(frozen=True)
class MTPHead(Head):
    """One more layer of the target's own kind, behind a projection of the embedding and the hidden state."""

    eh_proj: PackedWeight

    @property
    def feature_layers(self) -> tuple[int, ...]:
        return ()

    @property
    def target_token_ids(self) -> None:
        return None

    def combine_features(self, features: list[Tensor]) -> Tensor:
        (hidden_states,) = features
        return hidden_states

    def forward(self, pool: StatePool, batch: ForwardBatch, hidden_states: Tensor) -> HeadOutput:
        ctx = self._context(pool, batch)
        normed = ctx.kernels.norm(hidden_states, self.hidden_norm)
        x = ctx.kernels.linear(self._beside_embeddings(ctx, normed), self.eh_proj)
        return self._finish(ctx, x, self._blocks(), norm_output=True)


def _concatenate(kernels: Kernels, parts: list[Tensor]) -> Tensor:
    """The parts side by side, which lets a norm span them, and a quantized weight stay whole.

    In a recording the parts are buffers of the largest size. The call holds them, so no later kernel reuses them.
    """
    first, *others = parts

    def concatenate(rows: Tensor) -> Tensor:
        return torch.cat([rows, *(other[: len(rows)] for other in others)], dim=1)

    return kernels.host_call(concatenate, first, len(first), sum(part.shape[1] for part in parts))


def _float32_copy(kernels: Kernels, x: Tensor) -> Tensor:
    """A copy that can serve as a residual stream, which is float32 and which kernels may overwrite."""
    return kernels.moe.gated_add(x, None)
