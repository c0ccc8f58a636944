"""Runs one part in processes of its own, and ends them all when its time is up."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil
import pytest

from bench.gpu.check.parts import CheckPart, ModuleRun, PytestRun
from bench.gpu.check.results import FAILED, HUNG, PASSED, SKIPPED, UNFINISHED, CheckResults

ROOT = Path(__file__).parents[3]
OUTPUT_CHARACTERS = 6000
REHEARSAL_SLOWNESS = 4  # the interpreter gets this many times the time


class PartRunner:
    def __init__(self, results: CheckResults, rehearsal: bool, deadline: float, root: Path = ROOT) -> None:
        """`deadline` is the end of the whole run, on the monotonic clock."""
        self._results, self._rehearsal, self._deadline, self._root = results, rehearsal, deadline, root
        self._slowness = REHEARSAL_SLOWNESS if rehearsal else 1

    def run(self, part: CheckPart) -> None:
        result, work = self._results.parts[part.name], part.rehearsed if self._rehearsal else part.on_gpu
        if work is None:
            result.status = SKIPPED
            self._results.save()
            return
        result.status, result.output = UNFINISHED, ""
        self._results.save()
        began = time.monotonic()
        hung_at = began + part.seconds * self._slowness - result.seconds  # earlier tries count
        try:
            with tempfile.TemporaryDirectory() as scratch:
                if isinstance(work, PytestRun):
                    result.status = self._run_tests(part.name, work, Path(scratch), min(hung_at, self._deadline))
                else:
                    result.status = self._run_program(part.name, work, Path(scratch), min(hung_at, self._deadline))
        except subprocess.TimeoutExpired:
            result.status = HUNG if hung_at < self._deadline else UNFINISHED
        finally:
            result.seconds += time.monotonic() - began
            self._results.save()

    def _run_tests(self, name: str, tests: PytestRun, scratch: Path, until: float) -> str:
        """xdist replaces a process that crashes, or that pytest-timeout ends, and goes on with the next test."""
        finished = scratch / "finished.json"
        finished.write_text(json.dumps(list(self._results.tests(name))))
        processes = 1 if self._rehearsal else min(tests.processes, len(os.sched_getaffinity(0)))
        command = [
            *("pytest", *tests.paths, "-k", tests.selection),
            *("-p", "xdist.plugin", f"--numprocesses={processes}", "--dist=worksteal", "--max-worker-restart=1000"),
            *(
                "-p",
                "pytest_timeout",
                f"--timeout={tests.seconds_per_test * self._slowness}",
                "--timeout-method=thread",
            ),
            *("-p", "bench.gpu.check.plugin", f"--check-part={name}", f"--check-finished={finished}"),
            *(f"--check-results={self._results.tests_path}", f"--basetemp={scratch / 'tests'}"),
            *("-p", "no:cacheprovider", "--continue-on-collection-errors", "--verbose", "--tb=short", "--no-summary"),
        ]
        if self._rehearsal:
            command.append("--check-few-cases")
        with self._results.log_path.open("a") as log:
            code = self._call(command, log, log, until)
        counts = self._results.counts(name)
        ended_well = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
        if code not in ended_well or not counts:
            self._results.parts[name].output = f"pytest ended with status {code}. {self._end_of_log()}"
            return FAILED
        return (
            FAILED if counts[FAILED] or code == pytest.ExitCode.TESTS_FAILED else PASSED if counts[PASSED] else SKIPPED
        )

    def _run_program(self, name: str, program: ModuleRun, scratch: Path, until: float) -> str:
        result, printed = self._results.parts[name], scratch / "printed"
        try:
            with printed.open("w") as output, self._results.log_path.open("a") as log:
                code = self._call(list(program.command), output, log, until)
        finally:
            result.output = printed.read_text()[-OUTPUT_CHARACTERS:]
        if code:
            result.output += f"\nIt ended with status {code}. {self._end_of_log()}"
        return FAILED if code else PASSED

    def _call(self, command: list[str], output: IO[str], log: IO[str], until: float) -> int:
        print(f"\n== python -m {' '.join(command)}", file=log, flush=True)
        process = subprocess.Popen(
            [sys.executable, "-m", *command],
            cwd=self._root,
            env=os.environ | self._variables(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=log,
            start_new_session=True,
        )
        try:
            return process.wait(max(0.0, until - time.monotonic()))
        finally:
            _end_with_descendants(process)

    def _variables(self) -> dict[str, str]:
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH")))),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # whatever else the machine has installed
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1" if self._rehearsal else "2",
            "PDSERVE_TEST_DEVICE": "cpu" if self._rehearsal else "cuda",
        }
        return variables | ({"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if self._rehearsal else {})

    def _end_of_log(self) -> str:
        log = self._results.log_path.read_text(errors="replace")
        return f"The log ends:\n\n```\n{log.rpartition('== python -m')[2][-OUTPUT_CHARACTERS:]}\n```"


def _end_with_descendants(process: subprocess.Popen[bytes]) -> None:
    """Those that a crashed test left behind are still in the process group. Some servers start groups of their own."""
    descendants = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()
