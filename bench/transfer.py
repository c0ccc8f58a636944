"""How fast state crosses, as ratios to a peer in the same run. It fails if a ratio misses its target.

It runs in a network namespace of its own, where it can shape the loopback link and nobody else reaches the engines.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

if not __package__:  # run as a file
    sys.path[0] = str(Path(__file__).parents[1])

from bench.handover import bandwidth, cluster
from bench.harness.figures import Figure
from bench.harness.serving import SMOL
from pdserve.models.loading.hub import locate_model

FORMAT = 1
INSIDE = "PDSERVE_BENCH_MODEL_FOLDER"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=41, help="of each bandwidth case")
    parser.add_argument("--only", choices=["bandwidth", "handover"])
    parser.add_argument("--output", type=Path, help="save the figures as JSON")
    arguments = parser.parse_args()
    if INSIDE not in os.environ:
        os.environ[INSIDE] = "" if arguments.only == "bandwidth" else str(locate_model(arguments.model))
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.orig_argv[1:]])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    figures: list[Figure] = []
    if arguments.only != "handover":
        figures += bandwidth.measure(arguments.rounds)
    if arguments.only != "bandwidth":
        figures += cluster.measure(os.environ[INSIDE])
    print("\n| Figure | Measured | Target | |\n|---|---|---|---|", *figures, sep="\n")
    if arguments.output:
        arguments.output.write_text(json.dumps({"format": FORMAT, "figures": [f._asdict() for f in figures]}, indent=1))
    sys.exit(not all(figure.met for figure in figures))


if __name__ == "__main__":
    main()
