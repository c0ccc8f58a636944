"""Run many seeds, and print those that fail and the totals of what happened."""

import argparse
import sys
import time
import traceback
from collections import Counter

from tests.support.simulation import Simulation


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.support.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many (default: %(default)s)")
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: %(default)s)")
    arguments = parser.parse_args()
    faults, outcomes, failing, began = Counter(), Counter(), [], time.monotonic()
    for done, seed in enumerate(range(arguments.first, arguments.first + arguments.seeds), 1):
        simulation = Simulation(seed)
        try:
            simulation.run()
        except Exception as error:
            print(f"seed {seed} fails at {simulation.world.now:.3f} s: {error!r}", flush=True)
            if not failing:
                traceback.print_exc()
            failing.append(seed)
        faults.update(simulation.world.faults)
        outcomes.update(simulation.world.outcomes)
        if done % 10_000 == 0:
            print(f"{done:,} seeds done", file=sys.stderr)
    for title, counts in ((f"{faults.total():,} faults", faults), ("outcomes", outcomes)):
        print(f"{title}:", *(f"{count:>12,} {name}" for name, count in sorted(counts.items())), sep="\n")
    print(f"{arguments.seeds:,} seeds in {time.monotonic() - began:.0f} s; failing: {failing or 'none'}")
    return bool(failing)


if __name__ == "__main__":
    sys.exit(main())
