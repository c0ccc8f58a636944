import re

import pytest

from tests.support.cluster import free_port, run_pdserve
from tests.support.cuda_driver import cuda_driver
from tests.support.needs import need_backend


def doctor(*words, **variables):
    done = run_pdserve("doctor", *words, env=variables)
    return done, dict(re.findall(r"^  (\S+) +(.*)", done.stdout, re.MULTILINE))


def test_it_tries_a_backend_and_the_kernels():
    done, lines = doctor("--transfer-backend", "shm")
    assert (done.returncode, done.stderr) == (0, "")
    assert all(lines[name].startswith("yes") for name in ("shm", "cpu", "portable", "reference"))


@pytest.mark.matrix
def test_it_says_what_works_and_what_to_install_for_the_rest(tmp_path):
    need_backend("nixl")
    (tmp_path / "mooncake").mkdir()
    (tmp_path / "mooncake/__init__.py").write_text("raise ImportError('libnuma.so.1: cannot open shared object file')")
    done, lines = doctor("--transfer-protocol", "tcp", PYTHONPATH=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert all(lines[name].startswith("yes") for name in ("shm", "tcp", "nixl", "fake", "cpu", "portable", "reference"))
    assert re.match("no .*system package libnuma1", lines["mooncake"])
    assert re.match(r"no .*(Ascend driver|pdserve\[ascend\])", lines["ascend"])
    assert re.match("no .*needs an NVIDIA GPU", lines["cuda_ipc"])


@pytest.mark.matrix
def test_it_tries_gpu_memory_where_there_is_some():
    with cuda_driver():
        assert doctor("--transfer-backend", "tcp")[1]["tcp"].endswith("in host memory and in GPU memory")


def test_it_fails_when_the_backend_asked_for_does_not_work():
    done, lines = doctor("--transfer-backend", "tcp", "--transfer-protocol", "rdma")
    assert (done.returncode, "no protocol 'rdma'" in lines["tcp"], "shm" in lines) == (1, True, False)


def test_a_peer_that_is_not_there_is_one_line():
    done, _ = doctor("--peer", f"127.0.0.1:{free_port()}")
    assert (done.returncode, done.stderr.count("\n"), "nothing can be reached" in done.stderr) == (1, 1, True)
