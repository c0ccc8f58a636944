"""In an engine process, logs when the prefill worker's GPU ends a layer, and when the decode worker's gets a step."""

import os
import sys
import time
from collections.abc import Callable
from typing import Any


def logged(method: Callable[..., Any], file: int) -> Callable[..., Any]:
    def wrapper(*arguments: Any) -> Any:
        began, result = time.monotonic(), method(*arguments)
        os.write(file, f"{method.__name__} {began} {time.monotonic()}\n".encode())
        return result

    return wrapper


if "pdserve.engine" in sys.orig_argv:
    from pdserve.handover.data.transfers import TransferExecutor
    from pdserve.runner.cuda_graphs import CudaGraphRunner

    notes = os.open(os.environ["NOTES"], os.O_WRONLY | os.O_APPEND)
    for kind, name in ((TransferExecutor, "_layer_done"), (CudaGraphRunner, "replay")):
        setattr(kind, name, logged(vars(kind)[name], notes))
