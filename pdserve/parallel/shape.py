"""How a worker's ranks are numbered, from its flags."""

from typing import NamedTuple

from pdserve.config import WorkerConfig
from pdserve.errors import StartupError

MOST_RANKS = 1024


def attention_replicas(config: WorkerConfig) -> int:
    """How many replicas step together under DP attention, and so divide a batch's limits. Without it, 1."""
    return config.dp_size if config.enable_dp_attention else 1


class Shape(NamedTuple):
    """Ranks count through the heads of a replica, then through the replicas, then through the stages."""

    stages: int
    replicas: int
    tp_size: int  # of attention
    nodes: int

    @classmethod
    def of(cls, config: WorkerConfig) -> "Shape":
        tp, dp = config.tp_size, config.dp_size
        if config.enable_dp_attention and tp % dp:
            raise StartupError(f"with --enable-dp-attention, --dp-size {dp} must divide --tp-size {tp}")
        if tp % config.ep_size:
            raise StartupError(f"--ep-size {config.ep_size} must divide --tp-size {tp}")
        shape = cls(config.pp_size, dp, tp // dp if config.enable_dp_attention else tp, config.nnodes)
        if shape.ranks > MOST_RANKS:
            raise StartupError(f"these sizes make {shape.ranks} ranks, and a worker can have {MOST_RANKS}")
        if shape.ranks % shape.nodes:
            raise StartupError(f"--nnodes {shape.nodes} must divide the number of ranks, which is {shape.ranks}")
        if config.node_rank >= shape.nodes:
            raise StartupError(f"--node-rank {config.node_rank} must be below --nnodes {shape.nodes}")
        if shape.nodes > 1 and config.dist_init_addr is None:
            raise StartupError("with --nnodes above 1, every node needs --dist-init-addr, a HOST:PORT on node 0")
        return shape

    @property
    def ranks(self) -> int:
        return self.stages * self.replicas * self.tp_size

    @property
    def per_node(self) -> int:
        return self.ranks // self.nodes

    def rank(self, stage: int, replica: int, share: int) -> int:
        return (stage * self.replicas + replica) * self.tp_size + share

    def of_replica(self, replica: int) -> list[int]:
        """In the order of a layout's ranks."""
        return [self.rank(stage, replica, share) for stage in range(self.stages) for share in range(self.tp_size)]

    def within_replica(self, rank: int) -> int:
        return rank // (self.replicas * self.tp_size) * self.tp_size + rank % self.tp_size
