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
from router.autobalance.rules import AutoBalanceSettings
from router.settings import DEFAULT_POLICY

FORMAT = 1
RANK_BYTES = 1 << 30  # beside weights and pool
GPU_CORES, GPU_HOST_GIB = 4, 24  # for each
RESOURCES = {"cuda": "nvidia.com/gpu", "npu": "huawei.com/Ascend910"}
ENGINES = ("mooncake", "nixl", "ascend")


def values(
    profile: HardwareProfile, split: ClusterSplit, link: LinkProfile, policy: str, rules: AutoBalanceSettings | None
) -> str:
    shared = {"device": profile.device, **profile.flags}
    shared |= {"transfer_backend": link.backend} if link.backend in ENGINES else {}
    content: dict[str, Any] = {
        "format": FORMAT,
        "image": {"tag": "ascend" if profile.device == "npu" else profile.device},
        "model": {"name": profile.model},
        "workers": {"args": _words(shared)},
        "prefill": {"replicas": 0} if split.prefill is None else _role(profile, split.prefill),
        "decode": _role(profile, split.decode),
    }
    if policy != DEFAULT_POLICY:
        content["balancer"] = {"args": _words({"policy": policy})}
    if rules is not None:
        least = {"minPrefill": rules.min_prefill, "minDecode": rules.min_decode}
        content["autoBalance"] = {"enabled": True, **least, "secondsPerToken": rules.seconds_per_token or 0}
        content.setdefault("balancer", {"args": []})["args"] += _words({"auto_balance_interval": rules.interval})
    notes = [f"From `pdserve plan`, on {'an ESTIMATE' if profile.estimate else 'a measured profile'}."]
    notes += ["Without prefill workers, the decode workers serve both roles."] * (split.prefill is None)
    if link.backend not in ENGINES and split.prefill is not None and profile.device != "cpu":
        notes.append(f"The plan counts on {link.bytes_per_second * 8e-9:.0f} Gbit/s a GPU. By default, nodes use TCP.")
    return "".join(f"# {note}\n" for note in notes) + yaml.safe_dump(content, sort_keys=False)


def _role(profile: HardwareProfile, side: RolePool) -> dict[str, Any]:
    size, layout, flags = side.size, side.size.layout, flags_of(side)
    if profile.device == "cpu":
        pools = sum(map(layout.nbytes, range(layout.num_ranks)))
        memory = math.ceil((size.weight_bytes + pools + RANK_BYTES * layout.num_ranks) / 2**30)
        nodes, needs = 1, {"cpu": size.devices, "memory": f"{memory}Gi"}
        full, windowed, slots = layout.pages
        own = {"max_total_tokens": (full or windowed) * layout.page_size, "max_mamba_cache_size": slots}
        flags |= {name: value for name, value in own.items() if value} | {"pool_memory_fraction": 1}
    else:
        nodes = math.ceil(size.devices / NODE_GPUS)
        each = size.devices // nodes
        needs = {"cpu": GPU_CORES * each, "memory": f"{GPU_HOST_GIB * each}Gi", RESOURCES[profile.device]: each}
    resources = {"requests": needs, "limits": dict(needs)}
    return {"replicas": side.workers, "nodes": nodes, "args": _words(flags), "resources": resources}


def _words(flags: Mapping[str, object]) -> list[str]:
    return [f"{flag_name(name)}={value}" for name, value in flags.items()]
