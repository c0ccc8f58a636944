"""The real cores of two prefill and two decode workers, in a seeded world that goes wrong in every way.

`python -m tests.support.simulation --seeds 100000` is the long run, and `--first N --seeds 1` replays one seed.
"""

from tests.support.simulation.cluster import Simulation

__all__ = ["Simulation"]
