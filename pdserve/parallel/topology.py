"""How a worker's ranks are numbered, from its flags."""

from typing import NamedTuple

from pdserve.config import WorkerConfig
from pdserve.errors import StartupError

MAX_RANKS = 1024


def attention_replicas(config: WorkerConfig) -> int:
    """How many replicas step together under DP attention, and so divide a batch's limits. Without it, 1."""
    return config.dp_size if config.enable_dp_attention else 1


class Topology(NamedTuple):
    """Ranks count through the heads of a replica, then through the replicas, then through the stages."""

    pp_size: int
    dp_size: int
    tp_size: int  # of attention
    num_nodes: int

    @classmethod
    def from_config(cls, config: WorkerConfig) -> "Topology":
        tp, dp = config.tp_size, config.dp_size
        if config.enable_dp_attention and tp % dp:
            raise StartupError(f"with --enable-dp-attention, --dp-size {dp} must divide --tp-size {tp}")
        if tp % config.ep_size:
            raise StartupError(f"--ep-size {config.ep_size} must divide --tp-size {tp}")
        shape = cls(config.pp_size, dp, tp // dp if config.enable_dp_attention else tp, config.nnodes)
        if shape.world_size > MAX_RANKS:
            raise StartupError(f"these sizes make {shape.world_size} ranks, and a worker can have {MAX_RANKS}")
        if shape.world_size % shape.num_nodes:
            raise StartupError(
                f"--nnodes {shape.num_nodes} must divide the number of ranks, which is {shape.world_size}"
            )
        if config.node_rank >= shape.num_nodes:
            raise StartupError(f"--node-rank {config.node_rank} must be below --nnodes {shape.num_nodes}")
        if shape.num_nodes > 1 and config.dist_init_addr is None:
            raise StartupError("with --nnodes above 1, every node needs --dist-init-addr, a HOST:PORT on node 0")
        return shape

    @property
    def world_size(self) -> int:
        return self.pp_size * self.dp_size * self.tp_size

    @property
    def ranks_per_node(self) -> int:
        return self.world_size // self.num_nodes

    def global_rank(self, stage: int, replica: int, share: int) -> int:
        return (stage * self.dp_size + replica) * self.tp_size + share

    def replica_ranks(self, replica: int) -> list[int]:
        """In the order of a layout's ranks."""
        return [
            self.global_rank(stage, replica, share) for stage in range(self.pp_size) for share in range(self.tp_size)
        ]

    def rank_in_replica(self, rank: int) -> int:
        return rank // (self.dp_size * self.tp_size) * self.tp_size + rank % self.tp_size
