"""A split as values for the chart in deploy/k8s."""

import math
from collections.abc import Mapping
from typing import Any

import yaml

from pdserve.config import flag_name
from pdserve.planner.cluster import ClusterSplit, RolePool
from pdserve.planner.gpus import NODE_GPUS
from pdserve.planner.profile import HardwareProfile, LinkProfile
from pdserve.planner.report import flags_of
from router.settings import DEFAULT_POLICY, AutoBalanceSettings

FORMAT = 1
RANK_BYTES = 1 << 30  # beside weights and pool
CORES_PER_GPU = 4
HOST_GIB_PER_GPU = 24
RESOURCES = {"cuda": "nvidia.com/gpu", "npu": "huawei.com/Ascend910"}
RDMA_BACKENDS = ("mooncake", "nixl", "ascend")


def values(
    profile: HardwareProfile,
    split: ClusterSplit,
    link: LinkProfile,
    policy: str,
    auto_balance: AutoBalanceSettings | None,
) -> str:
    """The text of a values file."""
    shared = {"device": profile.device, **profile.flags}
    shared |= {"transfer_backend": link.backend} if link.backend in RDMA_BACKENDS else {}
    content: dict[str, Any] = {
        "format": FORMAT,
        "image": {"tag": "ascend" if profile.device == "npu" else profile.device},
        "model": {"name": profile.model},
        "workers": {"args": _as_args(shared)},
        "prefill": {"replicas": 0} if split.prefill is None else _role(profile, split.prefill),
        "decode": _role(profile, split.decode),
    }
    if policy != DEFAULT_POLICY:
        content["balancer"] = {"args": _as_args({"policy": policy})}
    if auto_balance is not None:
        minimums = {"minPrefill": auto_balance.min_prefill, "minDecode": auto_balance.min_decode}
        content["autoBalance"] = {"enabled": True, **minimums, "secondsPerToken": auto_balance.seconds_per_token or 0}
        content.setdefault("balancer", {"args": []})["args"] += _as_args(
            {"auto_balance_interval": auto_balance.interval}
        )
    notes = [f"From `pdserve plan`, on {'an ESTIMATE' if profile.estimate else 'a measured profile'}."]
    if split.prefill is None:
        notes.append("Without prefill workers, the decode workers serve both roles.")
    if link.backend not in RDMA_BACKENDS and split.prefill is not None and profile.device != "cpu":
        notes.append(f"The plan counts on {link.bytes_per_second * 8e-9:.0f} Gbit/s a GPU. By default, nodes use TCP.")
    return "".join(f"# {note}\n" for note in notes) + yaml.safe_dump(content, sort_keys=False)


def _role(profile: HardwareProfile, pool: RolePool) -> dict[str, Any]:
    """The replicas, flags and resources of one role's pods."""
    size = pool.size
    layout = size.layout
    flags = flags_of(pool)
    if profile.device == "cpu":
        pool_bytes = sum(map(layout.nbytes, range(layout.num_ranks)))
        pool_bytes += 0 if size.drafter is None else size.drafter.pool_bytes
        memory = math.ceil((size.weight_bytes + pool_bytes + RANK_BYTES * layout.num_ranks) / 2**30)
        nodes = 1
        needs = {"cpu": size.devices, "memory": f"{memory}Gi"}
        full, windowed, recurrent = layout.pages
        cache_flags = {"max_total_tokens": (full or windowed) * layout.page_size, "max_mamba_cache_size": recurrent}
        flags |= {name: value for name, value in cache_flags.items() if value} | {"pool_memory_fraction": 1}
    else:
        nodes = math.ceil(size.devices / NODE_GPUS)
        gpus = size.devices // nodes
        needs = {"cpu": CORES_PER_GPU * gpus, "memory": f"{HOST_GIB_PER_GPU * gpus}Gi", RESOURCES[profile.device]: gpus}
    resources = {"requests": needs, "limits": dict(needs)}
    return {"replicas": pool.workers, "nodes": nodes, "args": _as_args(flags), "resources": resources}


def _as_args(flags: Mapping[str, object]) -> list[str]:
    return [f"{flag_name(name)}={value}" for name, value in flags.items()]
