"""Finds the first position and layer at which two runs with --debug-dump-layers part. Give each one request."""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

Rows = dict[tuple[int, int, int], list[tuple[Path, NDArray[np.float32]]]]  # by position, layer and token


def read(folder: Path) -> Rows:
    rows: Rows = defaultdict(list)
    for path in sorted(folder.rglob("step-*.safetensors")):
        try:
            step = load_file(path)
            tokens, positions, outputs = (step.pop(name) for name in ("tokens", "positions", "outputs"))
        except (SafetensorError, KeyError) as error:
            sys.exit(f"error: {path} is not a dump of layers: {error}")
        for name, values in step.items():
            numbers = range(len(tokens)) if len(values) == len(tokens) else outputs  # the last layer has only those
            for row, value in zip(numbers, values, strict=True):
                rows[int(positions[row]), int(name.removeprefix("layer.")), int(tokens[row])].append((path, value))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs=2, type=Path, metavar="FOLDER")
    parser.add_argument("--tolerance", type=float, default=0.0, help="of the largest value in a row (default: 0)")
    options = parser.parse_args()
    first, second = map(read, options.folders)
    if not (shared := sorted(first.keys() & second.keys())):
        sys.exit("error: the folders have no token at the same position")
    for key in shared:
        (one, expected), *others = first[key] + second[key]
        for other, found in others:
            if found.shape != expected.shape:
                sys.exit(f"error: {one} and {other} are of different models")
            if not (gap := np.abs(found - expected).max()) <= options.tolerance * np.abs(expected).max():
                sys.exit(f"position {key[0]}, layer {key[1]}: they differ by {gap:.3g}\n  {one}\n  {other}")
    print(f"All {len(shared)} rows that both runs have agree.")


if __name__ == "__main__":
    main()
