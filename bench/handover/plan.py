"""What planning the transfer of a 128k-token prompt costs, for the state of a 70B model.

Both pools are fragmented. A figure is the planning of one sending rank plus that of one receiving rank, which plans
in order to hash, over the time that the prompt's bytes take at 400 Gbit/s. While a prompt is computed, each chunk is
planned behind the next, so only the last one counts. A prompt that the sender has cached is planned all at once.
"""

import random
import statistics
import sys
import time

from pdserve.handover.data.plan import TransferPlan
from pdserve.handover.protocol.rank_paths import rank_paths
from pdserve.state.layout import CacheGroup, Component, Extent, StateLayout, StateSpec

TOKENS, CHUNK, BYTES_A_SECOND = 128 << 10, 512, 400e9 / 8
TARGET = 0.01
STATE = (Component(StateSpec("attention", 8, 2, 128), tuple(range(80))),)
CASES = [((1, 16), (1, 16)), ((8, 16), (8, 16)), ((8, 16), (2, 16)), ((2, 16), (8, 16))]
CASES += [((8, 16), (4, 64)), ((4, 64), (8, 16)), ((1, 16), (1, 64))]  # tensor size and page size of each side


def side(tp_size: int, page_size: int, seed: int) -> tuple[StateLayout, Extent]:
    """A pool, and the prompt on a random quarter of its pages."""
    layout = StateLayout(STATE, "float16", page_size, (4 * TOKENS // page_size, 0, 0), tp_size)
    pages = sorted(random.Random(seed).sample(range(layout.pages[0]), TOKENS // page_size))
    return layout, Extent(CacheGroup.FULL, 0, TOKENS, pages)


def measure(sender: tuple[int, int], receiver: tuple[int, int], start: int) -> float:
    """The time to plan the tokens from `start` on, as a share of the whole prompt's time on the wire."""
    source, sent = side(*sender, 1)
    destination, wanted = side(*receiver, 2)
    seconds = []
    paths = rank_paths(source, destination).values()
    for _ in range(21):
        began = time.perf_counter()
        for path in [path for path in paths if path.sender == 0] + [path for path in paths if path.receiver == 0]:
            cuts = sent.cut(start, TOKENS, source.page_size), wanted.cut(start, TOKENS, destination.page_size)
            plan = TransferPlan(path, source, destination, *cuts)
            for layers in plan.batches(range(len(path.layers))):
                plan.pieces(layers)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds) / (TOKENS * source.bytes_per_token / BYTES_A_SECOND)


def main() -> None:
    print("| Tensor sizes | Page sizes | Not hidden behind compute | A cached prompt |\n|---|---|---|---|")
    worst = 0.0
    for sender, receiver in CASES:
        exposed, whole = (measure(sender, receiver, start) for start in (TOKENS - CHUNK, 0))
        print(f"| {sender[0]} to {receiver[0]} | {sender[1]} to {receiver[1]} | {exposed:.2%} | {whole:.2%} |")
        worst = max(worst, exposed)
    if worst > TARGET:
        sys.exit(f"above the target of {TARGET:.0%}")


if __name__ == "__main__":
    main()
