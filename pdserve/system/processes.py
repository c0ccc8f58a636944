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
    """Makes a thread nice, by default the caller. Beside a busy one of its session it gets a thirtieth of a core."""
    os.setpriority(os.PRIO_PROCESS, thread, max(LOW_PRIORITY, os.getpriority(os.PRIO_PROCESS, thread)))


class ShutdownSignals:
    """SIGTERM asks a process to drain. Ctrl-C, or a second SIGTERM, stops it, and sets both events."""

    def __init__(self) -> None:
        self.drain = asyncio.Event()
        self.stop = asyncio.Event()
        self._signalled = False
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._receive, number)

    def _receive(self, number: int) -> None:
        if self._signalled or number == signal.SIGINT:
            self.stop.set()
        self._signalled = True
        self.drain.set()


def raise_descriptor_limit() -> None:
    """Lifts the soft limit on open files. The usual 1,024 is about 300 requests, at three connections each."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def address_space_limit() -> int:
    """The bytes that this process may map, as `ulimit -v` or `ulimit -d` limit them."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=sys.maxsize)


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """For heavy imports. The garbage collector would take a fifth of their time, walking them again and again."""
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
    trim_heap()


def trim_heap() -> None:
    """Returns the C heap's free pages to the operating system."""
    with contextlib.suppress(AttributeError):  # only glibc has it
        _libc.malloc_trim(0)


def crash(error: BaseException | None) -> NoReturn:
    """Exits at once for a bug. The ledger cannot be trusted then, and peers and clients know how to handle a death."""
    traceback.print_exception(error)
    os._exit(1)


def describe_exit(code: int) -> str:
    """How a process with this return code ended, to follow its name in a sentence."""
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
