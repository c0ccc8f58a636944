"""Starts `python -m pdserve ...` by forking a process that has done the imports already.

A worker's two processes spend five seconds of CPU time on importing torch, transformers and FastAPI, and well under one
on all else that a tiny model needs. The fork server pays for the imports once. What it forks is a process of its own,
with the command's arguments, environment, folder and network namespace, and it runs the command's real `__main__`.

    pytest ── fork server ── monitor ── HTTP process ── engine process

The monitor tells pytest the exit status. The engine is the HTTP process's own child, as it is outside the tests.

`popen` starts a command in the ordinary way where a fork would behave differently. It does so for every command if
PDSERVE_TEST_COLD_START is set, and on a GPU.
"""

import contextlib
import ctypes
import fcntl
import functools
import gc
import importlib
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pdserve.system.processes import die_with_parent
from tests.support.gpu import ON_GPU

PDSERVE = [sys.executable, "-m", "pdserve"]
ENGINE_MODULE = "pdserve.engine"
WORKER_COMMANDS = ("serve", "prefill", "decode")

PRELOADED_WITHOUT_TORCH = (
    "uvloop",
    "pdserve.cli",
    "pdserve.api.server",
    "router.app",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.configuration_llama",
)
PRELOADED_WITH_TORCH = ("pdserve.engine.leader", "pdserve.runner.follower")

READ_AT_START_UP = ("PYTHON", "LD_", "OMP_", "OPENBLAS_", "HF_", "CUDA_", "TORCH_", "TRITON_", "HOME", "XDG_", "LC_")
"""Prefixes of the variables that the interpreter and the preloaded libraries read once. PYTHONPATH is not one."""

CLONE_NEWNET = 0x40000000
MAX_MESSAGE_BYTES = 1 << 17
MAX_DESCRIPTORS = 8
FIRST_SPARE_DESCRIPTOR = 500


class Launch(NamedTuple):
    """A `python -m` command. Its descriptors travel beside it."""

    module: str
    arguments: list[str]
    environment: dict[str, str]
    folder: str
    descriptor_numbers: list[int]  # that the command expects them to have
    start_new_session: bool = False
    preexec_fn: Callable[[], None] | None = None


class ForkedProcess:
    """The part of `subprocess.Popen` that is used on a server."""

    def __init__(self, pid, wait_for_exit):
        self.pid = pid
        self.returncode = None
        self._waiter = threading.Thread(target=self._record_exit, args=[wait_for_exit], daemon=True)
        self._waiter.start()

    def _record_exit(self, wait_for_exit):
        self.returncode = wait_for_exit()

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._waiter.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


# In the test's process


def popen(command, *, stdout, stderr, cwd=None):
    """Like `subprocess.Popen`, with files for the output. It can fork `[env NAME=VALUE ...] python -m pdserve ...`."""
    words = list(map(str, command))
    environment = dict(os.environ)
    if words[0] == "env":
        del words[0]
        while "=" in words[0]:
            name, _, value = words.pop(0).partition("=")
            environment[name] = value

    cold = ON_GPU or os.environ.get("PDSERVE_TEST_COLD_START")
    if cold or words[: len(PDSERVE)] != PDSERVE or _start_up_state(environment) != _STATE_AT_IMPORT:
        return subprocess.Popen(command, stdout=stdout, stderr=stderr, cwd=cwd)
    launch = Launch("pdserve", words[len(PDSERVE) :], environment, str(cwd or Path.cwd()), [1, 2])
    return _fork(launch, [stdout.fileno(), stderr.fileno()])


def _start_up_state(environment):
    """What a forked process could not take over from its command."""
    names = {name for name in environment if name.startswith(READ_AT_START_UP)} - {"PYTHONPATH"}
    return {name: environment[name] for name in names}, os.sched_getaffinity(0)


_ENVIRONMENT_AT_IMPORT = dict(os.environ)
_STATE_AT_IMPORT = _start_up_state(_ENVIRONMENT_AT_IMPORT)
_server_lock = threading.Lock()


@functools.cache
def _server():
    """The server's process and its socket. It ends when this process does, and takes what it has forked with it."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as server; server.main({theirs.fileno()})"],
            cwd=Path(__file__).parents[2],
            env=_ENVIRONMENT_AT_IMPORT,
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
    return process, ours


def _fork(launch, descriptors):
    status, monitors_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with _server_lock, monitors_end, Path("/proc/thread-self/ns/net").open() as network:
        _, control = _server()
        socket.send_fds(control, [pickle.dumps(launch)], [monitors_end.fileno(), network.fileno(), *descriptors])
    pid = status.recv(32)
    assert pid, "the fork server has ended. Its traceback is in the output of the first test that used it."

    def wait_for_exit():
        with status:
            return int(status.recv(32) or -signal.SIGKILL)

    return ForkedProcess(int(pid), wait_for_exit)


# In the fork server, and in what it forks


def main(control_descriptor):
    _preload()
    launch = _serve(socket.socket(fileno=control_descriptor))
    if launch.arguments and launch.arguments[0] in WORKER_COMMANDS:
        launch = _fork_engine_in_advance() or launch
    _run(launch)


def _preload():
    """transformers is imported as an HTTP process imports it: in the belief that there is no torch."""
    gc.disable()
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules["torch"] = None
    for module in PRELOADED_WITHOUT_TORCH:
        importlib.import_module(module)
    del sys.modules["torch"]
    for module in PRELOADED_WITH_TORCH:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    # After loading, both processes collect the whole heap. Here that would copy every page that holds an import.
    gc.unfreeze = lambda: None


def _serve(control):
    """Forks a monitor for each launch. Returns only in a process that is to run one."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the monitors
    while True:
        launch, descriptors = _receive(control)
        if _fork_child() == 0:
            break
        for descriptor in descriptors:
            os.close(descriptor)

    control.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    status, network, *descriptors = descriptors
    _enter_network_namespace(network)
    if pid := _fork_child():
        with contextlib.suppress(OSError):
            os.write(status, b"%d" % pid)
            os.write(status, b"%d" % _wait_for_child(pid))
        os._exit(0)
    os.close(status)
    _take_over(launch, descriptors)
    return launch


def _fork_engine_in_advance():
    """Returns None in the HTTP process, and in its child the engine's launch, once the HTTP process asks for that.

    The child is forked now, because by then the HTTP process has sockets, signal handlers and a running event loop.
    An engine that is restarted later starts in the ordinary way.
    """
    ours, engines_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    pid = _fork_child()
    if pid == 0:
        ours.close()
        with engines_end:
            launch, descriptors = _receive(engines_end)
        _take_over(launch, descriptors)
        return launch
    engines_end.close()
    real_popen = subprocess.Popen

    class Popen(real_popen):
        def __new__(cls, command, *arguments, **options):
            if ENGINE_MODULE not in command:
                return real_popen(command, *arguments, **options)
            subprocess.Popen = real_popen
            launch = Launch(
                ENGINE_MODULE,
                command[command.index(ENGINE_MODULE) + 1 :],
                dict(options.get("env") or os.environ),
                str(Path.cwd()),
                list(options["pass_fds"]),
                options["start_new_session"],
                options["preexec_fn"],
            )
            with ours:
                socket.send_fds(ours, [pickle.dumps(launch)], launch.descriptor_numbers)
            return ForkedProcess(pid, functools.partial(_wait_for_child, pid))

    subprocess.Popen = Popen
    return None


def _receive(connection):
    message, descriptors, _, _ = socket.recv_fds(connection, MAX_MESSAGE_BYTES, MAX_DESCRIPTORS)
    if not message:
        os._exit(0)
    return pickle.loads(message), descriptors


def _fork_child():
    parent = os.getpid()
    pid = os.fork()
    if pid == 0:
        die_with_parent(parent)
    return pid


def _wait_for_child(pid):
    _, status = os.waitpid(pid, 0)
    return os.waitstatus_to_exitcode(status)


def _enter_network_namespace(descriptor):
    if os.fstat(descriptor).st_ino != Path("/proc/self/ns/net").stat().st_ino:
        assert ctypes.CDLL(None).setns(descriptor, CLONE_NEWNET) == 0
    os.close(descriptor)


def _take_over(launch, descriptors):
    """Sets this process up as `subprocess.Popen` would have."""
    # One descriptor may have arrived under the number that another needs, so all first move out of the way.
    spares = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, FIRST_SPARE_DESCRIPTOR) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for spare, number in zip(spares, launch.descriptor_numbers, strict=True):
        os.dup2(spare, number)
        os.close(spare)
    os.environ.clear()
    os.environ.update(launch.environment)
    os.chdir(launch.folder)
    if launch.start_new_session:
        os.setsid()
    if launch.preexec_fn is not None:
        launch.preexec_fn()


def _run(launch):
    """Does what a new interpreter would have done for `python -m`."""
    sys.orig_argv = [sys.executable, "-m", launch.module, *launch.arguments]
    sys.argv = [launch.module, *launch.arguments]
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    new_folders = [folder for folder in folders if folder not in sys.path]
    sys.path[:0] = new_folders
    if any(Path(folder, "sitecustomize.py").exists() for folder in new_folders):
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("sitecustomize")
    runpy.run_module(launch.module, run_name="__main__", alter_sys=True)
