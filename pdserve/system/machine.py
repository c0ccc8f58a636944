"""What this process may use: cores and memory, within its container's limits."""

import contextlib
import math
import mmap
import os
import platform
import re
from pathlib import Path

import psutil

MADV_HUGEPAGE = 14  # Linux's own number. Python's builds for an old libc may lack the name.
CGROUP = Path("/sys/fs/cgroup")
SHARED_CPUS_VARIABLE = "PDSERVE_SHARED_CPUS"  # all the CPUs of the command that pinned this worker to some of them


def physical_cores() -> list[set[int]]:
    """The physical cores open to this process, each as its logical processors."""
    siblings: dict[str, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        core = _read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        siblings.setdefault(core or str(cpu), set()).add(cpu)
    return list(siblings.values())


def default_threads() -> int:
    """One thread for each physical core, and no more than a CPU quota pays for."""
    quota, period = _read(CGROUP / "cpu.max").split() or (  # cgroup v2, or else v1
        _read(CGROUP / "cpu/cpu.cfs_quota_us"),
        _read(CGROUP / "cpu/cpu.cfs_period_us"),
    )
    if quota.isdigit() and period.isdigit():
        return min(len(physical_cores()), math.ceil(int(quota) / int(period)))
    return len(physical_cores())


def unpin_thread() -> None:
    """Lets this thread, and any that it starts, take an idle core of another worker. It then delays no step here."""
    if cpus := os.environ.get(SHARED_CPUS_VARIABLE):
        os.sched_setaffinity(0, map(int, cpus.split(",")))


def processor_name() -> str:
    """The CPU's model, or else its architecture."""
    named = re.search(r"(?m)^model name\s*: (.+)", _read(Path("/proc/cpuinfo")))
    return named[1] if named else platform.machine()


def available_memory() -> int:
    """The bytes that can still be taken, within the limit of cgroup v2 or v1. Cached files count as free."""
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


def map_huge_pages(nbytes: int) -> mmap.mmap:
    """Zeroed memory of this process alone, committed as it is touched: in huge pages, where Linux gives them."""
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # only a hint, which a Linux without transparent huge pages refuses
        memory.madvise(MADV_HUGEPAGE)
    return memory


def format_bytes(nbytes: float) -> str:
    """A size in decimal units, such as `1.5 GB`."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes / 1e3:.1f} kB"


def _read(path: Path) -> str:
    """A file of the kernel's, or an empty string where there is none."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
