"""In an engine process, notes when prefill's GPU ends a layer, and when decode's is given a step."""

import os
import sys
import time
from collections.abc import Callable
from typing import Any


def noting(method: Callable[..., Any], file: int) -> Callable[..., Any]:
    def noted(*arguments: Any) -> Any:
        began, result = time.monotonic(), method(*arguments)
        os.write(file, f"{method.__name__} {began} {time.monotonic()}\n".encode())
        return result

    return noted


if "pdserve.engine" in sys.orig_argv:
    from pdserve.handover.data.transfers import TransferExecutor
    from pdserve.runner.cuda_graphs import CudaGraphRunner

    notes = os.open(os.environ["NOTES"], os.O_WRONLY | os.O_APPEND)
    for kind, name in ((TransferExecutor, "_layer_done"), (CudaGraphRunner, "replay")):
        setattr(kind, name, noting(vars(kind)[name], notes))
