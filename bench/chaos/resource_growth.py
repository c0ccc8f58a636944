"""Memory, threads and descriptors over a run."""

import contextlib
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from bench.chaos.cluster import ServerProcess

SLACK = {"MB": 8, "threads": 2, "descriptors": 16}  # idle connections and peers' sessions come and go
FEWEST_SAMPLES = 8


class ResourceTrend(NamedTuple):
    name: str
    unit: str
    quarters: list[float]

    @property
    def flat(self) -> bool:
        """The first quarter is for caches to fill."""
        return self.quarters[3] - self.quarters[1] <= SLACK[self.unit]

    def __str__(self) -> str:
        figures = " | ".join(f"{value:.{self.unit == 'MB':d}f}" for value in self.quarters)
        return f"| {self.name}, {self.unit} | {figures} | {'flat' if self.flat else 'GROWS'} |"


class ResourceGrowth:
    def __init__(self, servers: list[ServerProcess]) -> None:
        self._servers = servers
        self._samples: dict[tuple[str, str], list[float]] = defaultdict(list)

    def sample(self) -> None:
        """Each with its children. A pool is shared memory, so it is left out."""
        for server in self._servers:
            totals = dict.fromkeys(SLACK, 0.0)
            for member in server.processes():
                with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
                    status = Path(f"/proc/{member.pid}/status").read_text()
                    totals["MB"] += sum(map(int, re.findall(r"RssAnon:\s*(\d+)", status))) * 1024 / 1e6
                    totals["threads"] += member.num_threads()
                    totals["descriptors"] += member.num_fds()
            for unit, total in totals.items():
                self._samples[server.name, unit].append(total)

    def trends(self) -> Iterator[ResourceTrend]:
        for (name, unit), samples in self._samples.items():
            if (count := len(samples)) >= FEWEST_SAMPLES:
                yield ResourceTrend(
                    name, unit, [statistics.median(samples[count * q // 4 : count * (q + 1) // 4]) for q in range(4)]
                )
