"""Builds a model without its weights, and prints why it is refused, if it is. Its arguments are a folder and overrides.

The HTTP process loads no torch, so `loading/hub.py` runs this before it fetches the weights of a family that we lack.
"""

import sys
from pathlib import Path

from pdserve.errors import StartupError
from pdserve.models.generic.build import prepare
from pdserve.models.loading.config import read_config
from pdserve.parallel.parallel_state import ParallelState

if __name__ == "__main__":
    folder, overrides = sys.argv[1:]
    try:
        prepare(read_config(Path(folder), overrides or None), ParallelState())
    except StartupError as error:
        print(error)
        sys.exit(1)
