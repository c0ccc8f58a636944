"""A made-up profile with round numbers, and plans on it."""

from pdserve.loadgen.results import Limits
from pdserve.loadgen.workload import Drawn, Item, paced, poisson
from pdserve.planner.cluster import Setting, Side, Split
from pdserve.planner.costs import Costs
from pdserve.planner.profile import Link, Profile, Size
from pdserve.planner.traffic import Traffic
from tests.support.layouts import plain

LINK = Link("tcp", 1e12, 0)


def size(threads=1, *, layout=None, per_key=0.0, running=64):
    """A step takes 10 ms, and 1 ms more for each token after the first. Threads divide that."""
    costs = Costs([1, 101], [0.01 / threads, 0.11 / threads], 0, per_key, 0, 0)
    return Size(layout or plain(page_size=16, pages=4096), threads, 256, running, 10**9, costs)


def profile(*sizes):
    about = {"model": "a/model", "estimate": False, "hardware": "paper", "device": "cpu", "context": 8192}
    return Profile(**about, flags={}, sizes=list(sizes or [size()]), links=[LINK])


def split(prefill, decode, own=None):
    own = own or size()
    return Split(Side(prefill, own, own.chunk) if prefill else None, Side(decode, own, own.chunk))


def requests(lengths, rate):
    return paced(
        poisson((Item((Drawn(key, prompt),), answer) for key, (prompt, answer) in enumerate(lengths)), 1), rate
    )


def setting(items, ttft_ms=None, tpot_ms=None, link=LINK):
    return Setting(Traffic(items), Limits(ttft_ms, tpot_ms), link, 8192)
