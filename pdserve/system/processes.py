"""What each of our processes sets up: its lifetime, signals and limits."""

import asyncio
import contextlib
import ctypes
import gc
import os
import resource
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import NoReturn

PR_SET_PDEATHSIG = 1
LOW_PRIORITY = 15
_libc = ctypes.CDLL(None)


def die_with_parent(parent: int) -> None:
    """For a child, between fork and exec. The kernel then kills it when its parent dies, even of SIGKILL."""
    _libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def lower_priority(thread: int = 0) -> None:
    """Of one thread, by default the caller. Beside a busy one of its session it then gets a thirtieth of a core."""
    os.setpriority(os.PRIO_PROCESS, thread, max(LOW_PRIORITY, os.getpriority(os.PRIO_PROCESS, thread)))


class ShutdownSignals:
    """SIGTERM asks a process to drain. Ctrl-C, or a second SIGTERM, stops it, and sets both events."""

    def __init__(self) -> None:
        self.drain, self.stop, self._terminated = asyncio.Event(), asyncio.Event(), False
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._receive, number)

    def _receive(self, number: int) -> None:
        if self._terminated or number == signal.SIGINT:
            self.stop.set()
        self._terminated = True
        self.drain.set()


def raise_descriptor_limit() -> None:
    """The usual soft limit of 1,024 would be reached at about 300 requests, at three connections each."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def address_space_limit() -> int:
    """In bytes, as `ulimit -v` or `ulimit -d` set it."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=sys.maxsize)


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """The collector would take a fifth of the time, walking what has been imported again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def trim_and_freeze_heap() -> None:
    """Give back what loading left on the heap (100 MB with a large tokenizer), and keep the rest out of the
    collector's way: a full collection would otherwise walk every imported module in the middle of a stream."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    with contextlib.suppress(AttributeError):  # only glibc has it
        _libc.malloc_trim(0)


def crash(error: BaseException | None) -> NoReturn:
    """After a bug the ledger cannot be trusted. Dying is a failure that peers and clients know how to handle."""
    traceback.print_exception(error)
    os._exit(1)


def describe_exit(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
