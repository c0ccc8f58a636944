"""Checks and measures pdserve on this machine's GPU. It needs no network and no checkpoint.

Run it again with the same --output to go on where it stopped.
The exit status is 0 if all has passed, 1 if something failed or hung, and 3 if there is more to run.
"""

import argparse
import hashlib
import math
import signal
import subprocess
import sys
import time
from pathlib import Path

from bench.gpu.check.parts import PARTS
from bench.gpu.check.results import FAILED, HUNG, REHEARSAL_NOTICE, CheckResults, CheckResultsError, forget
from bench.gpu.check.running import ROOT, PartRunner

SOURCE_FOLDERS = ("bench", "pdserve", "router", "tests", "transfer_backends")
MORE_TO_RUN = 3


def main() -> int:
    began = time.monotonic()
    parser = _parser()
    options = parser.parse_args()
    if not options.time_limit > 0:
        parser.error("--time-limit must be a positive number of seconds")
    if not options.rehearse and not _has_gpu():
        parser.error("this needs an NVIDIA GPU, and `nvidia-smi` lists none. Without one, pass --rehearse.")
    folder = options.output.resolve()
    try:
        if options.restart:
            forget(folder)
        results = CheckResults(folder, source_digest(), options.rehearse)
    except (CheckResultsError, OSError) as error:
        parser.error(str(error))
    if options.rehearse:
        print(REHEARSAL_NOTICE, flush=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    deadline = began + options.time_limit
    runner, parts = PartRunner(results, options.rehearse, deadline), {part.name: part for part in PARTS}
    try:
        for name in options.parts:
            if not results.parts[name].is_final and time.monotonic() < deadline:
                print(f"{name}: {parts[name].description}", flush=True)
                runner.run(parts[name])
                print(f"{name}: {results.parts[name].status}", flush=True)
    except KeyboardInterrupt:
        print("Interrupted.")
    results.save()

    print(f"\n{results.summary()}\n\nThe report is {results.report_path}.")
    left = [name for name in options.parts if not results.parts[name].is_final]
    if left:
        print(f"To go on with {', '.join(left)}, run the same command again.")
    if any(results.parts[name].status in (FAILED, HUNG) or results.counts(name)[FAILED] for name in options.parts):
        return 1
    return MORE_TO_RUN if left else 0


def source_digest() -> str:
    """Results of different code must not be mixed."""
    digest = hashlib.sha256()
    for path in sorted(path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _has_gpu() -> bool:
    """Asked without torch, which takes seconds to import. The first part asks torch."""
    try:
        return b"GPU" in subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False


def _parser() -> argparse.ArgumentParser:
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser(
        prog="gpu-check",
        description=__doc__,
        epilog="parts, in their default order:\n" + "\n".join(f"  {p.name:18}{p.description}" for p in PARTS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=names, default=names, metavar="PART", help="run these, in this order")
    add("--output", type=Path, default=Path("gpu-check-results"), metavar="FOLDER", help="default: %(default)s")
    add("--time-limit", type=float, default=math.inf, metavar="SECONDS", help="stop after this long")
    add("--restart", action="store_true", help="forget the results that the folder holds")
    add("--rehearse", action="store_true", help="with no GPU: run a few cases of each part in Triton's interpreter")
    return parser


if __name__ == "__main__":
    sys.exit(main())
