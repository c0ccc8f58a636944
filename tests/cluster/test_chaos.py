"""The short form of bench/chaos.py."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench/chaos.py"


def chaos(logs, *words):
    command = [sys.executable, BENCH, "--short", "--logs", logs, *words]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=550)
    for log in sorted(logs.glob("*.log")):
        print(log.name, log.read_text(), sep="\n")
    return run


def test_no_answer_changes_while_workers_are_cut_off_frozen_drained_and_killed(tmp_path):
    run = chaos(tmp_path / "logs")
    assert run.returncode == 0, run.stdout


@pytest.mark.matrix
def test_the_run_fails_if_the_balancer_does_not_try_again(tmp_path):
    run = chaos(tmp_path / "logs", "--lb-flags=--attempts 1")
    assert (run.returncode, "it failed: " in run.stdout) == (1, True), run.stdout
