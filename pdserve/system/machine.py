"""What this process may use: cores and memory, within its container's limits."""

import math
import os
import platform
import re
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
SHARED_CPUS_VARIABLE = "PDSERVE_SHARED_CPUS"  # for a worker that a command has pinned to some of them


def physical_cores() -> list[set[int]]:
    """The physical cores open to this process, each as its logical processors."""
    siblings: dict[str, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        core = _read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        siblings.setdefault(core or str(cpu), set()).add(cpu)
    return list(siblings.values())


def default_threads() -> int:
    """One a physical core, and no more than a CPU quota pays for."""
    quota = _read(CGROUP / "cpu.max").split() or [_read(CGROUP / f"cpu/cpu.cfs_{n}_us") for n in ("quota", "period")]
    if all(part.isdigit() for part in quota):
        return min(len(physical_cores()), math.ceil(int(quota[0]) / int(quota[1])))
    return len(physical_cores())


def unpin_thread() -> None:
    """Lets this thread, and any that it starts, take an idle core of another worker. It then delays no step here."""
    if cpus := os.environ.get(SHARED_CPUS_VARIABLE):
        os.sched_setaffinity(0, map(int, cpus.split(",")))


def processor_name() -> str:
    named = re.search(r"(?m)^model name\s*: (.+)", _read(Path("/proc/cpuinfo")))
    return named[1] if named else platform.machine()


def available_memory() -> int:
    free = psutil.virtual_memory().available
    for group, limit_file, fields in (
        (CGROUP, "memory.max", ("anon", "shmem")),
        (CGROUP / "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
    ):
        limit = _read(group / limit_file)
        if limit.isdigit():
            used = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            free = min(free, int(limit) - sum(int(used.get(field, 0)) for field in fields))
    return max(0, free)


def format_bytes(nbytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes / 1e3:.1f} kB"


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
