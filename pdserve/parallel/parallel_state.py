"""A rank's process groups, and the shard of the model that follows from them."""

import math
from dataclasses import dataclass, field

from pdserve.errors import StartupError
from pdserve.parallel.group import ParallelGroup, shard_range
from pdserve.state.layout import can_shard_heads, heads_of_rank


@dataclass(frozen=True)
class ParallelState:
    """The groups that one rank belongs to. The defaults are those of a worker with a single rank."""

    tp_group: ParallelGroup = field(default_factory=ParallelGroup)  # splits the heads and the MLPs of one stage
    pp_group: ParallelGroup = field(default_factory=ParallelGroup)  # this rank's counterpart in each pipeline stage
    dp_group: ParallelGroup = field(default_factory=ParallelGroup)  # its counterpart in each replica, in DP attention
    ep_size: int = 1

    def local_layers(self, num_layers: int) -> range:
        """The layers of this rank's pipeline stage."""
        return even_stages(num_layers, self.pp_group.size)[self.pp_group.rank]

    def local_heads(self, num_heads: int, what: str, *, replicate: bool = False) -> range:
        """This rank's heads. With `replicate`, ranks that outnumber the heads hold one each, as for KV heads.

        `what` names the heads in an error, in the plural.
        """
        tp_size = self.tp_group.size
        divides = can_shard_heads(num_heads, tp_size) if replicate else num_heads % tp_size == 0
        if not divides:
            raise StartupError(f"the model's {num_heads} {what} do not divide among {tp_size} ranks. Change --tp-size.")
        return heads_of_rank(num_heads, self.tp_group.rank, tp_size)

    def local_range(self, size: int, alignment: int = 1) -> range:
        """This rank's shard of a vocabulary, or of an MLP's intermediate size. See `aligned_shard_range`."""
        return aligned_shard_range(size, self.tp_group.rank, self.tp_group.size, alignment)

    def local_experts(self, num_experts: int, intermediate_size: int, alignment: int = 1) -> tuple[range, range]:
        """This rank's experts, and its shard of the intermediate size of each.

        The ranks of a stage make `ep_size` groups. Each group has its own experts, and splits each among its ranks.
        """
        if num_experts % self.ep_size:
            raise StartupError(f"the model's {num_experts} experts do not divide by --ep-size {self.ep_size}")
        num_ranks = self.dp_group.size * self.tp_group.size
        if num_ranks % self.ep_size:
            raise StartupError(f"--ep-size {self.ep_size} does not divide the {num_ranks} ranks that share the experts")
        moe_tp_size = num_ranks // self.ep_size
        if intermediate_size < moe_tp_size:
            raise StartupError(
                f"experts of width {intermediate_size} do not divide among {moe_tp_size} ranks. Raise --ep-size."
            )
        rank = self.dp_group.rank * self.tp_group.size + self.tp_group.rank
        ep_rank, moe_tp_rank = divmod(rank, moe_tp_size)
        experts = shard_range(num_experts, ep_rank, self.ep_size)
        return experts, aligned_shard_range(intermediate_size, moe_tp_rank, moe_tp_size, alignment)


def even_stages(num_layers: int, pp_size: int) -> list[range]:
    """The layers of each of `pp_size` pipeline stages of about equal length."""
    if num_layers < pp_size:
        raise StartupError(f"--pp-size {pp_size} is more than the model's {num_layers} layers")
    return [shard_range(num_layers, stage, pp_size) for stage in range(pp_size)]


def aligned_shard_range(size: int, rank: int, num_ranks: int, alignment: int) -> range:
    """A rank's shard of `size` columns, cut at multiples of `alignment`, such as a quantized weight's group size.

    Shards may then differ by that much. Where some rank would get nothing, it takes the largest divisor that will do.
    """
    divisors = (unit for unit in range(alignment, 0, -1) if alignment % unit == 0)
    unit = next((unit for unit in divisors if math.ceil(size / unit) >= num_ranks), 1)
    units = shard_range(math.ceil(size / unit), rank, num_ranks)
    return range(units.start * unit, min(units.stop * unit, size))
