"""A rank's place in its worker, and so its share of the model."""

from dataclasses import dataclass, field

from pdserve.errors import StartupError
from pdserve.parallel.group import Group, span
from pdserve.state.layout import heads_of, splits


@dataclass(frozen=True)
class Place:
    tensor: Group = field(default_factory=Group)  # splits the heads and the MLPs of one stage
    pipeline: Group = field(default_factory=Group)  # this rank's like in each stage
    replicas: Group = field(default_factory=Group)  # its like in each replica, if they share their experts
    ep_size: int = 1

    def layers(self, count: int) -> range:
        if count < self.pipeline.size:
            raise StartupError(f"--pp-size {self.pipeline.size} is more than the model's {count} layers")
        return span(count, self.pipeline.rank, self.pipeline.size)

    def heads(self, count: int, what: str, *, copies: bool = False) -> range:
        """`what` is a plural. With `copies`, ranks that outnumber the heads hold one each."""
        ranks = self.tensor.size
        if not (splits(count, ranks) if copies else count % ranks == 0):
            raise StartupError(f"the model's {count} {what} do not divide among {ranks} ranks. Change --tp-size.")
        return heads_of(count, self.tensor.rank, ranks)

    def columns(self, count: int) -> range:
        """Of a vocabulary or an MLP's inner width."""
        return span(count, self.tensor.rank, self.tensor.size)

    def experts(self, count: int, inner: int) -> tuple[range, range]:
        """This rank's experts, and its part of the inner width of each."""
        if count % self.ep_size:
            raise StartupError(f"the model's {count} experts do not divide by --ep-size {self.ep_size}")
        ranks = self.replicas.size * self.tensor.size
        sharing, spare = divmod(ranks, self.ep_size)
        if spare:
            raise StartupError(f"--ep-size {self.ep_size} does not divide the {ranks} ranks that share the experts")
        if inner < sharing:
            raise StartupError(f"experts of width {inner} do not divide among {sharing} ranks. Raise --ep-size.")
        group, rank = divmod(self.replicas.rank * self.tensor.size + self.tensor.rank, sharing)
        return span(count, group, self.ep_size), span(inner, rank, sharing)
