"""Manifold-constrained hyper-connections (mHC): a residual of several streams, which lie side by side in a row."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.kernels.hyper import HyperConnection
from pdserve.kernels.interface import Kernels
from pdserve.layers.decoder import ForwardContext, ResidualBlock
from pdserve.layers.embedding import Embedding, LMHead
from pdserve.parallel.parallel_state import ParallelState


@dataclass(frozen=True, kw_only=True)
class HyperEmbedding(Embedding):
    """Starts every stream from the token's embedding."""

    num_streams: int

    def __call__(self, kernels: Kernels, parallel: ParallelState, batch: ForwardBatch) -> Tensor:
        return kernels.hyper.expand(super().__call__(kernels, parallel, batch), self.num_streams)


@dataclass(frozen=True, kw_only=True)
class HyperBlock(ResidualBlock):
    """A block that reads a weighted sum of the streams, and adds its result to a mixture of them."""

    connection: HyperConnection

    def __call__(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        hyper = ctx.kernels.hyper
        gates = hyper.gates(x, self.connection)
        result = self.branch(ctx, hyper.collapse(x, gates, self.connection.num_streams))
        return hyper.combine(result, x, gates)


@dataclass(frozen=True, kw_only=True)
class HyperLMHead(LMHead):
    """Takes the logits from a weighted sum of the streams."""

    connection: HyperConnection

    def __call__(self, kernels: Kernels, parallel: ParallelState, x: Tensor) -> Tensor:
        gates = kernels.hyper.gates(x, self.connection)
        return super().__call__(kernels, parallel, kernels.hyper.collapse(x, gates, self.connection.num_streams))
