"""What planning the transfer of a 128k-token prompt costs, for the state of a 70B model.

Both pools are fragmented. Each figure is the planning of the busiest sending rank, layer by layer as its transfer
thread does it, over the time that the prompt's bytes take at 400 Gbit/s.
"""

import random
import statistics
import sys
import time
from pathlib import Path

if not __package__:  # run as a file
    sys.path[0] = str(Path(__file__).parents[1])

from bench.figures import Figure
from pdserve.handover.plan import Plan
from pdserve.handover.routes import routes
from pdserve.state.layout import Arena, Component, Extent, Layout, State

TOKENS, BYTES_A_SECOND = 128 << 10, 400e9 / 8
STATE = (Component(State("attention", 8, 2, 128), tuple(range(80))),)
CASES = [((1, 16), (1, 16)), ((8, 16), (8, 16)), ((8, 16), (2, 16)), ((2, 16), (8, 16))]
CASES += [((8, 16), (4, 64)), ((4, 64), (8, 16)), ((1, 16), (1, 64))]  # tensor size and page size of each side


def side(tp_size: int, page_size: int, seed: int) -> tuple[Layout, Extent]:
    layout = Layout(STATE, "float16", page_size, (4 * TOKENS // page_size, 0, 0), tp_size)
    pages = sorted(random.Random(seed).sample(range(layout.pages[0]), TOKENS // page_size))
    return layout, Extent(Arena.FULL, 0, TOKENS, pages)


def measure(sender: tuple[int, int], receiver: tuple[int, int]) -> Figure:
    (source, sent), (destination, wanted), seconds = side(*sender, 1), side(*receiver, 2), []
    for _ in range(21):
        began, pieces = time.perf_counter(), 0
        for route in (route for route in routes(source, destination).values() if route.sender == 0):
            plan = Plan(route, source, destination, sent, wanted)
            pieces += sum(len(plan.pieces(range(layer, layer + 1)).length) for layer in range(len(route.layers)))
        seconds.append(time.perf_counter() - began)
    planning, wire = statistics.median(seconds), TOKENS * source.token_bytes / BYTES_A_SECOND
    name = f"Tensor size {sender[0]} to {receiver[0]}, pages of {sender[1]} to {receiver[1]}"
    return Figure(name, planning / wire, at_most=0.01, detail=f"{planning * 1000:.1f} ms for {pieces:,} pieces")


def main() -> None:
    print("| Planning / the wire | Ratio | Target | Detail |\n|---|---|---|---|")
    figures = [measure(*case) for case in CASES]
    print(*figures, sep="\n")
    sys.exit(not all(figure.met for figure in figures))


if __name__ == "__main__":
    main()
