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
from pdserve.parallel.topology import Topology
from pdserve.system.network import listen

DIST_BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl", "npu": "cpu:gloo,npu:hccl"}
DIST_TIMEOUT = datetime.timedelta(days=1)  # a rank may load for hours. Its leader knows whether it is alive.


def open_store(host: str) -> TCPStore:
    """Where the ranks will meet. Left to itself, it would listen on every interface."""
    listener = listen(host, 0, "a port for torch.distributed")
    port = listener.getsockname()[1]
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def init_distributed(config: WorkerConfig, rank: int, store_host: str, store_port: int, own_host: str) -> ParallelState:
    """Returns once every rank has called it. Other ranks reach this one at `own_host`."""
    shape = Topology.from_config(config)
    if shape.world_size == 1:
        return ParallelState()
    for interface, addresses in psutil.net_if_addrs().items():
        if own_host in (entry.address for entry in addresses if entry.family in (socket.AF_INET, socket.AF_INET6)):
            for library in ("GLOO", "NCCL", "HCCL"):
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface)
    with reporting_lost_ranks():
        store = TCPStore(store_host, store_port, timeout=DIST_TIMEOUT)
        dist.init_process_group(
            DIST_BACKENDS[config.device], store=store, rank=rank, world_size=shape.world_size, timeout=DIST_TIMEOUT
        )
        replicas = _group(shape, 1) if config.enable_dp_attention else ParallelGroup()
        place = ParallelState(_group(shape, 2), _group(shape, 0), replicas, config.ep_size)
    _calm_gloo()
    return place


def barrier() -> None:
    if dist.is_initialized():
        with reporting_lost_ranks():
            dist.all_reduce(torch.zeros(1))  # a barrier would choose the device's library


def _calm_gloo() -> None:
    """Its socket thread can preempt a rank that holds a connection's lock, and then spins on that lock for a whole
    time slice. As a batch thread it preempts nobody. Only speed is lost if this fails."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            if (thread / "comm").read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


def _group(shape: Topology, axis: int) -> ParallelGroup:
    """Of the ranks that differ from this one in stage, replica or share alone."""
    if shape[axis] == 1:
        return ParallelGroup()
    groups: dict[tuple[int, ...], list[int]] = {}
    for at in product(*map(range, shape[:3])):
        groups.setdefault(at[:axis] + at[axis + 1 :], []).append(shape.global_rank(*at))
    return ParallelGroup(dist.new_subgroups_by_enumeration(list(groups.values()), timeout=DIST_TIMEOUT)[0])
