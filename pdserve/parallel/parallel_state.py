"""A rank's place in its worker, and so its share of the model."""

from dataclasses import dataclass, field

from pdserve.errors import StartupError
from pdserve.parallel.group import ParallelGroup, shard_range
from pdserve.state.layout import can_shard_heads, heads_of_rank


@dataclass(frozen=True)
class ParallelState:
    tp_group: ParallelGroup = field(default_factory=ParallelGroup)  # splits the heads and the MLPs of one stage
    pp_group: ParallelGroup = field(default_factory=ParallelGroup)  # this rank's like in each stage
    dp_group: ParallelGroup = field(
        default_factory=ParallelGroup
    )  # its like in each replica, if they share their experts
    ep_size: int = 1

    def local_layers(self, count: int) -> range:
        if count < self.pp_group.size:
            raise StartupError(f"--pp-size {self.pp_group.size} is more than the model's {count} layers")
        return shard_range(count, self.pp_group.rank, self.pp_group.size)

    def local_heads(self, count: int, what: str, *, copies: bool = False) -> range:
        """`what` is a plural. With `copies`, ranks that outnumber the heads hold one each."""
        ranks = self.tp_group.size
        if not (can_shard_heads(count, ranks) if copies else count % ranks == 0):
            raise StartupError(f"the model's {count} {what} do not divide among {ranks} ranks. Change --tp-size.")
        return heads_of_rank(count, self.tp_group.rank, ranks)

    def local_range(self, count: int) -> range:
        """Of a vocabulary or an MLP's inner width."""
        return shard_range(count, self.tp_group.rank, self.tp_group.size)

    def local_experts(self, count: int, inner: int) -> tuple[range, range]:
        """This rank's experts, and its part of the inner width of each."""
        if count % self.ep_size:
            raise StartupError(f"the model's {count} experts do not divide by --ep-size {self.ep_size}")
        ranks = self.dp_group.size * self.tp_group.size
        sharing, spare = divmod(ranks, self.ep_size)
        if spare:
            raise StartupError(f"--ep-size {self.ep_size} does not divide the {ranks} ranks that share the experts")
        if inner < sharing:
            raise StartupError(f"experts of width {inner} do not divide among {sharing} ranks. Raise --ep-size.")
        group, rank = divmod(self.dp_group.rank * self.tp_group.size + self.tp_group.rank, sharing)
        return shard_range(count, group, self.ep_size), shard_range(inner, rank, sharing)
