"""How a worker's ranks are numbered, from its flags. This needs no torch."""

from typing import NamedTuple

from pdserve.config import WorkerConfig
from pdserve.errors import StartupError

MAX_RANKS = 1024


def attention_replicas(config: WorkerConfig) -> int:
    """How many replicas step together under DP attention, and so divide a batch's limits. Without it, 1."""
    return config.dp_size if config.enable_dp_attention else 1


class Topology(NamedTuple):
    """A worker's parallel sizes. Ranks count through a tensor-parallel group, then the replicas, then the stages."""

    pp_size: int
    dp_size: int
    tp_size: int  # of attention, which under DP attention is --tp-size / --dp-size
    num_nodes: int

    @classmethod
    def from_config(cls, config: WorkerConfig) -> "Topology":
        """Refuses sizes that do not fit each other."""
        if config.enable_dp_attention and config.tp_size % config.dp_size:
            raise StartupError(
                f"with --enable-dp-attention, --dp-size {config.dp_size} must divide --tp-size {config.tp_size}"
            )
        if config.tp_size % config.ep_size:
            raise StartupError(f"--ep-size {config.ep_size} must divide --tp-size {config.tp_size}")
        topology = cls(config.pp_size, config.dp_size, config.tp_size // attention_replicas(config), config.nnodes)
        world_size = topology.world_size
        if world_size > MAX_RANKS:
            raise StartupError(f"these sizes make {world_size} ranks, and a worker can have {MAX_RANKS}")
        if world_size % config.nnodes:
            raise StartupError(f"--nnodes {config.nnodes} must divide the number of ranks, which is {world_size}")
        if config.node_rank >= config.nnodes:
            raise StartupError(f"--node-rank {config.node_rank} must be below --nnodes {config.nnodes}")
        if config.nnodes > 1 and config.dist_init_addr is None:
            raise StartupError("with --nnodes above 1, every node needs --dist-init-addr, a HOST:PORT on node 0")
        return topology

    @property
    def world_size(self) -> int:
        return self.pp_size * self.dp_size * self.tp_size

    @property
    def ranks_per_node(self) -> int:
        return self.world_size // self.num_nodes

    def global_rank(self, stage: int, replica: int, tp_rank: int) -> int:
        return (stage * self.dp_size + replica) * self.tp_size + tp_rank

    def replica_ranks(self, replica: int) -> list[int]:
        """The global ranks of a replica, in the order in which its `StateLayout` counts them."""
        return [
            self.global_rank(stage, replica, tp_rank)
            for stage in range(self.pp_size)
            for tp_rank in range(self.tp_size)
        ]

    def rank_in_replica(self, rank: int) -> int:
        """Where a global rank stands in the `replica_ranks` of its replica."""
        stage = rank // (self.dp_size * self.tp_size)
        return stage * self.tp_size + rank % self.tp_size
