"""The way in which the tests start their servers gives what a new interpreter would."""

import os
import subprocess

import psutil
import pytest

from tests.support.cluster import PDSERVE, body, run_pdserve, with_variables


@pytest.fixture(autouse=True)
def forking(monkeypatch):
    monkeypatch.delenv("PDSERVE_TEST_COLD_START", raising=False)


def is_forked(process):
    return "fork_server" in " ".join(process.cmdline())


def test_both_processes_of_a_worker_are_forked_and_the_engine_is_a_child_in_its_own_session(servers, tiny):
    """If this fails, all else may still pass, but several times more slowly."""
    worker = servers.start("serve", model=tiny, threads=1).wait()
    assert len(worker.generate(body("a"))["output_ids"]) == 8
    http_process, engine = worker.processes()
    assert is_forked(http_process) and is_forked(engine)
    assert engine.ppid() == http_process.pid
    assert os.getsid(engine.pid) == engine.pid


def test_a_command_has_the_status_and_output_of_one_that_is_not_forked():
    forked = run_pdserve("serve", "--absent")
    cold = subprocess.run([*PDSERVE, "serve", "--absent"], capture_output=True, text=True)
    assert (forked.returncode, forked.stdout, forked.stderr) == (cold.returncode, cold.stdout, cold.stderr)
    assert forked.returncode == 2


def test_a_variable_that_is_read_only_at_start_up_gets_a_new_interpreter(servers):
    lb = servers.start("lb", launcher=with_variables(PYTHONHASHSEED=1))
    assert not is_forked(psutil.Process(lb.process.pid))
