"""What one rank's weights ask of its GPU, read off the model as it is built on the meta device."""

from dataclasses import dataclass
from typing import NamedTuple

from pdserve.kernels.quantized import QuantScheme
from pdserve.kernels.weights import PackedWeight
from pdserve.layers.embedding import VocabShard
from pdserve.layers.model import Model, find_parts
from pdserve.layers.moe import MoE
from pdserve.models.loading.size_estimate import weight_bytes


class MatmulCost(NamedTuple):
    """A linear layer, or one projection of all the experts of a layer."""

    nbytes: int
    num_params: int
    scheme: QuantScheme | None  # which decides the tensor cores that it multiplies on
    active_fraction: float  # how much of it one token uses

    @property
    def flops_per_token(self) -> float:
        return 2 * self.num_params * self.active_fraction


@dataclass(frozen=True)
class WeightCosts:
    """The memory, traffic and arithmetic of a rank's weights, with all pipeline stages taken together."""

    nbytes: int
    matmuls: list[MatmulCost]  # of the layers
    lm_head_bytes: int  # its arithmetic is left out, since only sampled tokens reach it

    @classmethod
    def of(cls, model: Model) -> "WeightCosts":
        """`model` comes from `build_on_meta`, and has every layer and every expert."""
        layers = model.weights.layers
        active_fractions = {
            id(stack): moe.topk_config.top_k / moe.router.out_features
            for moe in find_parts(layers, MoE)
            for stack in (moe.up, moe.down)
        }
        tables = {id(table.weight) for table in find_parts(layers, VocabShard)}  # a token reads one row of each
        multiplied = [each for each in find_parts(layers, PackedWeight) if id(each) not in tables]
        matmuls = [_matmul(each, active_fractions.get(id(each), 1.0)) for each in multiplied]
        lm_head_bytes = sum(each.nbytes for each in find_parts(model.weights.lm_head, PackedWeight))
        return cls(weight_bytes(model), matmuls, lm_head_bytes)

    def bytes_read(self, num_tokens: int) -> float:
        """By a step of this many tokens. It reads the experts that any of them chooses, and they choose evenly."""
        layers = sum(each.nbytes * (1 - (1 - each.active_fraction) ** num_tokens) for each in self.matmuls)
        return layers + self.lm_head_bytes


def _matmul(packed: PackedWeight, active_fraction: float) -> MatmulCost:
    num_params = packed.weight.shape[:-1].numel() * packed.in_features
    return MatmulCost(packed.nbytes, num_params, packed.scheme, active_fraction)
