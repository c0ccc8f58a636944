"""Runs a step of fetching or building a peer, and shows its output only if it fails."""

import subprocess
import sys


def run(*words: object) -> str:
    done = subprocess.run(list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout[-3000:]}\nerror: {' '.join(map(str, words))} failed. Is pdserve[bench] installed?")
    return done.stdout
