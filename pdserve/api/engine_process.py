"""Starts the engine process. This module imports little, so that the engine can start before the HTTP server loads."""

import os
import signal
import socket
import subprocess
import sys
from functools import partial

from pdserve.system.processes import die_with_parent


class EngineProcess:
    """A running engine process and our end of the socket to it. It dies with this process."""

    def __init__(self, bootstrap_listener: socket.socket | None) -> None:
        """The engine runs the bootstrap server on `bootstrap_listener`, which stays open here for a restart."""
        self.bootstrap_listener = bootstrap_listener
        self.socket, engine_end = socket.socketpair()
        descriptors = [each.fileno() for each in (engine_end, bootstrap_listener) if each is not None]
        with engine_end:
            self._process = subprocess.Popen(
                # -P: a folder named like a module in the working directory must not shadow it.
                [sys.executable, "-P", "-m", "pdserve.engine", *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for this process, which then stops the engine
                preexec_fn=partial(_prepare_child, os.getpid()),
            )

    def wait(self) -> int:
        """Blocks until the process has ended, and returns its exit status."""
        return self._process.wait()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


def _prepare_child(parent_pid: int) -> None:
    die_with_parent(parent_pid)
    # A SIGTERM to all of a worker's processes, as systemd sends it, is to drain the worker like any other.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
