"""A mixture of experts. An expert that every token uses is an MLP beside it, in the same block."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.experts import Routing
from pdserve.kernels.interface import Packed
from pdserve.layers.decoder import Part, Pass


@dataclass(frozen=True)
class Experts(Part):
    router: Packed
    routing: Routing
    first: int  # of the experts in this rank's stacks
    up: Packed
    down: Packed
    latent: tuple[Packed, Packed] | None = None  # into and out of a narrower space, in which the experts work

    def __call__(self, step: Pass, x: Tensor, onto: Tensor | None) -> Tensor:
        kernels, replicas = step.kernels, step.place.replicas
        rows = replicas.stack(kernels, x)
        routes = kernels.experts.route(kernels.linear(rows, self.router), self.routing)
        if self.latent is None and replicas.size == 1:
            return kernels.experts.mix(rows, routes, self.up, self.down, self.first, onto)
        if self.latent is not None:
            rows = kernels.linear(rows, self.latent[0])
        own = replicas.unstack(kernels, kernels.experts.mix(rows, routes, self.up, self.down, self.first), x)
        return kernels.experts.add(own, onto) if self.latent is None else kernels.linear(own, self.latent[1], onto)


@dataclass(frozen=True)
class Gated(Part):
    """A part times the sigmoid of one logit a token."""

    part: Part
    gate: Packed

    def __call__(self, step: Pass, x: Tensor, onto: Tensor | None) -> Tensor:
        return step.kernels.experts.add(self.part(step, x, None), onto, step.kernels.linear(x, self.gate))
