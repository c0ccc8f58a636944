"""Workers as child processes of a command."""

import asyncio
import contextlib
import os
import signal
import sys

from pdserve.config import API_KEY_VARIABLE, flag_name
from pdserve.system.cluster_key import CLUSTER_KEY_VARIABLE
from pdserve.system.machine import SHARED_CPUS_VARIABLE
from pdserve.system.processes import describe_exit, die_with_parent

STOP_SECONDS = 5.0


class ChildWorker:
    """A worker's process. Its log passes through, bar its last error, which is ours to report once."""

    def __init__(self, role: str, process: asyncio.subprocess.Process) -> None:
        self.role = role
        self.process = process
        self.ended = asyncio.create_task(self._relay_log())  # its result says why the worker ended

    @property
    def crashed(self) -> bool:
        """Whether it has ended, and not because it was told to drain or stop."""
        return self.process.returncode not in (None, 0, 130, -signal.SIGTERM, -signal.SIGINT)

    async def _relay_log(self) -> str:
        assert self.process.stderr is not None
        error = None
        async for line in self.process.stderr:
            if line.startswith(b"error: "):
                error = line.decode(errors="replace").removeprefix("error: ").strip()
            else:
                with contextlib.suppress(BrokenPipeError):
                    os.write(sys.stderr.fileno(), line)
        code = await self.process.wait()
        return error or f"the {self.role} worker with pid {self.process.pid} {describe_exit(code)}"

    async def drain(self) -> None:
        await self._signal([signal.SIGTERM], None)

    async def stop(self) -> None:
        # SIGINT alone would make one that is still importing print a traceback.
        await self._signal([signal.SIGTERM, signal.SIGINT], STOP_SECONDS)
        await self._signal([signal.SIGKILL], STOP_SECONDS)

    async def _signal(self, numbers: list[signal.Signals], timeout: float | None) -> None:
        """Sends the signals, and waits for the worker to end."""
        with contextlib.suppress(ProcessLookupError):
            for number in numbers:
                self.process.send_signal(number)
        await asyncio.wait([self.ended], timeout=timeout)


def pass_keys(cluster_keys: tuple[bytes, ...], api_key: str | None) -> None:
    """Hands the keys to later children in their environment, since any user can read a command line."""
    if cluster_keys:
        os.environ[CLUSTER_KEY_VARIABLE] = b",".join(cluster_keys).decode()
    if api_key is not None:
        os.environ[API_KEY_VARIABLE] = api_key


async def spawn(role: str, settings: dict[str, object], cpus: set[int]) -> ChildWorker:
    """Starts `pdserve ROLE` with these flags, pinned to `cpus`. It dies with this process."""
    words = [
        flag_name(name) if value is True else f"{flag_name(name)}={value}"
        for name, value in settings.items()
        if value is not None and value is not False
    ]
    parent = os.getpid()

    def prepare() -> None:
        die_with_parent(parent)
        os.sched_setaffinity(0, cpus)

    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "pdserve", role, *words),
        stdin=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
        env=os.environ | {SHARED_CPUS_VARIABLE: ",".join(map(str, os.sched_getaffinity(0)))},
        limit=1 << 24,
        start_new_session=True,  # Ctrl-C is for this process, which stops the workers in order
        preexec_fn=prepare,
    )
    return ChildWorker(role, process)
