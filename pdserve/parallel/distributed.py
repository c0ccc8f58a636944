"""Starts torch.distributed on a worker's ranks."""

import datetime
import os
import socket
from contextlib import suppress
from itertools import product
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from pdserve.config import WorkerConfig
from pdserve.parallel.group import ParallelGroup, reporting_lost_ranks
from pdserve.parallel.parallel_state import ParallelState
from pdserve.system.network import listen
from pdserve.system.topology import Topology

DIST_BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl", "npu": "cpu:gloo,npu:hccl"}
DIST_TIMEOUT = datetime.timedelta(days=1)  # a rank may load for hours. Its leader knows whether it is alive.
PP_AXIS, DP_AXIS, TP_AXIS = range(3)  # of a rank's coordinates, as `Topology.global_rank` takes them


def open_store(host: str) -> TCPStore:
    """The leader's store, at which the ranks meet. Left to itself, it would listen on every interface."""
    listener = listen(host, 0, "a port for torch.distributed")
    port = listener.getsockname()[1]
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def init_distributed(config: WorkerConfig, rank: int, store_host: str, store_port: int, own_host: str) -> ParallelState:
    """Joins the worker's other ranks, which reach this one at `own_host`. It returns once all have called it."""
    topology = Topology.from_config(config)
    if topology.world_size == 1:
        return ParallelState()
    _use_interface_of(own_host)
    with reporting_lost_ranks():
        store = TCPStore(store_host, store_port, timeout=DIST_TIMEOUT)
        dist.init_process_group(
            DIST_BACKENDS[config.device], store=store, rank=rank, world_size=topology.world_size, timeout=DIST_TIMEOUT
        )
        dp_group = _new_group(topology, DP_AXIS) if config.enable_dp_attention else ParallelGroup()
        tp_group = _new_group(topology, TP_AXIS)
        pp_group = _new_group(topology, PP_AXIS)
    _keep_gloo_from_preempting()
    return ParallelState(tp_group, pp_group, dp_group, config.ep_size)


def barrier() -> None:
    """Waits until every rank of the worker has called it."""
    if dist.is_initialized():
        with reporting_lost_ranks():
            dist.all_reduce(torch.zeros(1))  # dist.barrier would choose the device's library


def _use_interface_of(host: str) -> None:
    """Tells the collective libraries to use the network interface that has this address."""
    for interface, addresses in psutil.net_if_addrs().items():
        if host in (entry.address for entry in addresses if entry.family in (socket.AF_INET, socket.AF_INET6)):
            for library in ("GLOO", "NCCL", "HCCL"):
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface)


def _keep_gloo_from_preempting() -> None:
    """Makes gloo's socket thread a batch thread, which preempts nobody. Only speed is lost if this fails.

    Otherwise it can preempt a rank that holds a connection's lock, and then spins on that lock for a whole time slice.
    """
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            if (thread / "comm").read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


def _new_group(topology: Topology, axis: int) -> ParallelGroup:
    """The group of the ranks that differ from this one along this axis alone. Every rank must call it."""
    sizes = (topology.pp_size, topology.dp_size, topology.tp_size)
    if sizes[axis] == 1:
        return ParallelGroup()
    members: dict[tuple[int, ...], list[int]] = {}
    for coordinates in product(*map(range, sizes)):
        other_coordinates = coordinates[:axis] + coordinates[axis + 1 :]
        members.setdefault(other_coordinates, []).append(topology.global_rank(*coordinates))
    own_group, _ = dist.new_subgroups_by_enumeration(list(members.values()), timeout=DIST_TIMEOUT)
    return ParallelGroup(own_group)
