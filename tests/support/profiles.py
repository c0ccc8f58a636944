"""A made-up profile with round numbers, and plans on it."""

from pdserve.loadgen.results import Slo
from pdserve.loadgen.workload import BenchRequest, RandomTokens, paced, poisson
from pdserve.planner.cluster import ClusterSplit, RolePool, SimulationSetup
from pdserve.planner.costs import CostModel
from pdserve.planner.profile import HardwareProfile, LinkProfile, WorkerProfile
from pdserve.planner.traffic import SimulatedTraffic
from tests.support.layouts import plain

LINK = LinkProfile("tcp", 1e12, 0)


def size(threads=1, *, layout=None, per_key=0.0, running=64):
    """A step takes 10 ms, and 1 ms more for each token after the first. Threads divide that."""
    costs = CostModel([1, 101], [0.01 / threads, 0.11 / threads], 0, per_key, 0, 0)
    return WorkerProfile(layout or plain(page_size=16, pages=4096), threads, 256, running, 10**9, costs)


def profile(*sizes):
    about = {"model": "a/model", "estimate": False, "hardware": "paper", "device": "cpu", "context": 8192}
    return HardwareProfile(**about, flags={}, sizes=list(sizes or [size()]), links=[LINK])


def split(prefill, decode, own=None):
    own = own or size()
    return ClusterSplit(RolePool(prefill, own, own.chunk) if prefill else None, RolePool(decode, own, own.chunk))


def requests(lengths, rate):
    return paced(
        poisson(
            (BenchRequest((RandomTokens(key, prompt),), answer) for key, (prompt, answer) in enumerate(lengths)), 1
        ),
        rate,
    )


def setting(items, ttft_ms=None, tpot_ms=None, link=LINK):
    return SimulationSetup(SimulatedTraffic(items), Slo(ttft_ms, tpot_ms), link, 8192)
