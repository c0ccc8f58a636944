"""The forward pass that all model families share. A family only says which sublayers and weights go where.

A `Decoder` is a list of layers, a layer is a list of `ResidualBlock`s, and a block holds one or more `Sublayer`s.
A Llama layer has two blocks: one with attention, and one with an MLP.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.interface import Kernels, LayerDone
from pdserve.kernels.weights import Norm
from pdserve.layers.embedding import Embedding, LMHead
from pdserve.layers.model import LayerOutput, ModelWeights, find_parts
from pdserve.layers.rope import RotaryEmbedding
from pdserve.parallel.parallel_state import ParallelState
from pdserve.state.layout import StateSpec
from pdserve.state.pool import StatePool


@dataclass
class ForwardContext:
    """What the sublayers of one forward pass share: the batch, the KV cache, the kernels and the rank's groups."""

    kernels: Kernels
    parallel: ParallelState
    pool: StatePool
    batch: ForwardBatch
    layer: int = 0  # the one that is running
    topk_indices: Tensor | None = None  # in sparse attention, the tokens that the last indexer chose for each row
    embeddings: Tensor | None = None  # what entered the first layer, in a model that `keeps_embeddings`
    features: list[Tensor] = field(default_factory=list)  # those so far, in a model that has `feature_layers`
    _cos_sin: dict[RotaryEmbedding, Tensor] = field(default_factory=dict)

    def cache(self, spec: StateSpec, layer: int | None = None) -> Tensor:
        """A layer's KV cache or recurrent state, of shape (page, head, key or value, token, dimension).

        It is the running layer's by default. Another `layer` must be in the same pipeline stage.
        """
        return self.pool.layer(spec, self.layer if layer is None else layer)

    def cos_sin(self, rope: RotaryEmbedding) -> Tensor:
        """RoPE's cosines and sines at the batch's positions, computed once for all the layers that use `rope`."""
        if rope not in self._cos_sin:
            self._cos_sin[rope] = rope(self.batch)
        return self._cos_sin[rope]


class Sublayer(ABC):
    """One rank's shard of attention, an MLP, a mixture of experts or a recurrent mixer."""

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        """What it keeps between steps. The pool, the prefix cache and the hand-over follow from these."""
        return ()

    @property
    def needs_all_rows(self) -> bool:
        """Whether `x` must have a row for each token of the batch. It must for one that keeps state or reads the batch.

        In the model's last layer, the others are given only the rows whose logits are wanted.
        """
        return bool(self.state_specs)

    @abstractmethod
    def __call__(self, ctx: ForwardContext, x: Tensor, residual: Tensor | None) -> Tensor:
        """This rank's partial result, plus `residual`. The block all-reduces it over the tensor-parallel ranks."""


@dataclass(frozen=True)
class ResidualBlock:
    """A pre-norm residual block: x + post_norm(the sum of each sublayer(norm(x))).

    A family that joins a block to the residual stream in another way overrides `__call__`, and calls `branch`.
    """

    norm: Norm | None  # None where the sublayers take x as it is
    sublayers: tuple[Sublayer, ...]  # several run side by side, as shared experts do beside routed ones
    post_norm: Norm | None = None

    @property
    def state_specs(self) -> list[StateSpec]:
        return [spec for sublayer in self.sublayers for spec in sublayer.state_specs]

    def __call__(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        if self.post_norm is None:
            return self.branch(ctx, x, residual=x)
        return ctx.kernels.norm(self.branch(ctx, x), self.post_norm, residual=x)

    def branch(self, ctx: ForwardContext, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """The sum of each sublayer(norm(x)) over the tensor-parallel ranks, plus `residual`."""
        tp_group = ctx.parallel.tp_group
        normed = x if self.norm is None else ctx.kernels.norm(x, self.norm)

        # Each sublayer's last kernel adds to a running sum, so the residual costs no kernel of its own. Only rank 0
        # starts from it, or the all-reduce would count it once for each rank.
        total = residual if tp_group.rank == 0 else None
        for sublayer in self.sublayers:
            total = sublayer(ctx, normed, total)
        assert total is not None
        return tp_group.all_reduce(ctx.kernels, total)


@dataclass(frozen=True)
class Decoder:
    """The `Model` of every family of our own, which computes through a kernel set alone."""

    kernels: Kernels
    parallel: ParallelState
    embedding: Embedding | None  # only on the first stage
    layers: dict[int, list[ResidualBlock]]  # by their index in the whole model
    lm_head: LMHead | None  # only on the last stage
    hidden_size: int
    vocab_size: int
    max_positions: int
    shared_topk: dict[int, int] = field(default_factory=dict)
    """The layers, of any stage, that reuse an earlier layer's `topk_indices`, each with the width of those."""
    residual_streams: int = 1
    """With hyper-connections, a row between blocks is this many hidden states side by side. The family's `embedding`
    makes such rows, and its `lm_head` takes them."""
    keeps_embeddings: bool = False
    """Whether the layers of every stage read the token embeddings, as `ForwardContext.embeddings`."""
    feature_layers: tuple[int, ...] | None = None
    """For a draft head: the layers, of any stage and in order, whose inputs are the model's *features*. The final
    norm counts as one more layer. If there are none, its one feature is its output after the final norm."""
    on_features: Callable[[list[Tensor]], None] | None = None
    """Is given the features, with a row for each token, in each forward pass of the last stage."""

    @property
    def local_layers(self) -> range:
        return range(min(self.layers), max(self.layers) + 1)

    @property
    def computes_logits(self) -> bool:
        return self.lm_head is not None

    @property
    def uses_only_kernels(self) -> bool:
        return True

    @property
    def weights(self) -> ModelWeights:
        return ModelWeights(self.embedding, list(self.layers.values()), self.lm_head)

    def state_specs(self) -> list[tuple[StateSpec, int]]:
        return [(spec, layer) for layer, sublayer in self.sublayers() for spec in sublayer.state_specs]

    def ropes(self) -> Iterator[RotaryEmbedding]:
        return find_parts(self.weights.layers, RotaryEmbedding)

    def with_kernels(self, kernels: Kernels) -> "Decoder":
        return replace(self, kernels=kernels)

    def sublayers(self) -> Iterator[tuple[int, Sublayer]]:
        """Each sublayer of this stage in the order that they run, after the index of its layer."""
        for layer, blocks in self.layers.items():
            for block in blocks:
                for sublayer in block.sublayers:
                    yield layer, sublayer

    def forward(
        self,
        pool: StatePool,
        batch: ForwardBatch,
        layer_done: LayerDone | None,
        on_layer_output: LayerOutput | None = None,
    ) -> Tensor:
        ctx = ForwardContext(self.kernels, self.parallel, pool, batch)
        x = self._receive(ctx) if self.embedding is None else self._embed(ctx, self.embedding)
        for layer in self.layers:
            ctx.layer = layer
            if self.feature_layers and layer in self.feature_layers:
                ctx.features.append(self.kernels.moe.gated_add(x, None))  # a copy, since kernels may overwrite `x`
            x = self._run_layer(ctx, x, layer_done)
            if on_layer_output is not None:
                on_layer_output(layer, x)
        if self.lm_head is None:
            self._send(ctx, x)
            return x
        if self.on_features is not None:
            self.on_features(ctx.features)
        return self.lm_head(self.kernels, self.parallel, x)

    def _run_layer(self, ctx: ForwardContext, x: Tensor, layer_done: LayerDone | None) -> Tensor:
        """Runs the blocks of `ctx.layer` that write state, reports that, and then runs the rest."""
        blocks = self.layers[ctx.layer]
        stateful_end = _end_of_last(blocks, lambda sublayer: bool(sublayer.state_specs))
        all_rows_end = _end_of_last(blocks, lambda sublayer: sublayer.needs_all_rows)
        for block in blocks[:stateful_end]:
            x = block(ctx, x)
        if layer_done is not None:
            layer_done(ctx.layer)
        for block in blocks[stateful_end:all_rows_end]:
            x = block(ctx, x)

        # The model's last blocks treat each row alone, so only the rows whose logits are wanted go through them.
        # But all do if the output is a feature.
        lm_head = self.lm_head if ctx.layer == max(self.layers) else None
        is_normed_output_a_feature = self.feature_layers == ()
        is_output_a_feature = is_normed_output_a_feature or ctx.layer + 1 in (self.feature_layers or ())
        if lm_head is not None and not is_output_a_feature:
            x = self.kernels.select_rows(x, ctx.batch.logits_indices)
        for block in blocks[all_rows_end:]:
            x = block(ctx, x)
        if lm_head is not None and is_output_a_feature:
            ctx.features.append(self.kernels.norm(x, lm_head.norm) if is_normed_output_a_feature else x)
            x = self.kernels.select_rows(x, ctx.batch.logits_indices)
        return x

    def _embed(self, ctx: ForwardContext, embedding: Embedding) -> Tensor:
        if self.keeps_embeddings:  # a copy of their own, since kernels may overwrite the residual stream
            ctx.embeddings = embedding(self.kernels, self.parallel, ctx.batch)
        return embedding(self.kernels, self.parallel, ctx.batch)

    def _receive(self, ctx: ForwardContext) -> Tensor:
        """Takes the hidden states from the previous pipeline stage, and whatever else of its context is used here."""
        pp_group = self.parallel.pp_group
        x = pp_group.recv_prev(self.kernels, ctx.batch.input_ids, self.residual_streams * self.hidden_size)
        if self.keeps_embeddings:
            ctx.embeddings = pp_group.recv_prev(self.kernels, ctx.batch.input_ids, self.hidden_size)
        if top_k := self.shared_topk.get(min(self.layers)):
            ctx.topk_indices = pp_group.recv_prev(self.kernels, ctx.batch.input_ids, top_k)
        for layer in self.feature_layers or ():
            if layer < min(self.layers):
                ctx.features.append(pp_group.recv_prev(self.kernels, ctx.batch.input_ids, self.hidden_size))
        return x

    def _send(self, ctx: ForwardContext, x: Tensor) -> None:
        """Gives the next pipeline stage what its `_receive` takes."""
        pp_group = self.parallel.pp_group
        pp_group.send_next(self.kernels, x)
        if ctx.embeddings is not None:
            pp_group.send_next(self.kernels, ctx.embeddings)
        if ctx.topk_indices is not None and ctx.layer + 1 in self.shared_topk:
            pp_group.send_next(self.kernels, ctx.topk_indices)
        for feature in ctx.features:
            pp_group.send_next(self.kernels, feature)


def _end_of_last(blocks: list[ResidualBlock], matches: Callable[[Sublayer], bool]) -> int:
    """The index after the last block that has such a sublayer, or 0 if none has."""
    return max((index + 1 for index, block in enumerate(blocks) if any(map(matches, block.sublayers))), default=0)
