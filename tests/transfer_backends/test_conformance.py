"""Ours pass the suite that we ship, a third party's is found and checked, and broken ones fail it."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.backends import MOVING, injection, private_network, protocol_for
from tests.support.cluster import Servers, body
from tests.support.models import prompt
from tests.support.needs import need_backend
from transfer_backends import TransferError, load
from transfer_backends.conformance import CHECKS, ConformanceError, run

GUIDE = Path(__file__).parents[2] / "docs/guides/writing-a-backend.md"

further = functools.partial(pytest.param, marks=pytest.mark.matrix)


@pytest.fixture(autouse=True)
def stand_in(monkeypatch, tmp_path):
    for name, value in injection(tmp_path).items():
        monkeypatch.setenv(name, str(value))


QUICK_CHECKS = {  # every check on some backend, and every backend that moves bytes in some check
    "shm": ("a_ticket_admits", "a_piece_out_of_bounds"),
    "tcp": ("a_killed_sender", "a_drained_source", "a_frozen_receiver", "a_dead_receiver"),
    "mooncake": ("a_frozen_sender",),
    "nixl": ("nothing_lands",),
    "ascend": ("pieces_of_every_size",),
}


@pytest.mark.parametrize(
    ("backend", "check"),
    [
        pytest.param(
            backend, check, marks=() if check.startswith(QUICK_CHECKS.get(backend, ())) else pytest.mark.matrix
        )
        for backend in (*MOVING, "fake")
        for check in CHECKS
    ],
)
def test_our_backends_conform(backend, check):
    need_backend(backend)
    with private_network():
        run(check, backend, protocol=protocol_for(backend))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a module a backend called `mine`, as installing its package would."""

    def install(source, name):
        (tmp_path / "my_backend.py").write_text(source)
        (about := tmp_path / "my_backend-1.dist-info").mkdir()
        (about / "METADATA").write_text("Name: my-backend\nVersion: 1\n")
        (about / "entry_points.txt").write_text(f"[pdserve.transfer_backends]\nmine = my_backend:{name}\n")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("my_backend", None)


def guides_backend():
    return re.search(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1]


@pytest.mark.matrix
def test_the_backend_of_the_guide_passes_from_the_command_line_without_torch_or_pdserve(install, tmp_path):
    install(guides_backend(), "PlainBackend")
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules.update(torch=None, pdserve=None)")
    command = [sys.executable, "-m", "transfer_backends.conformance", "mine"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.count("ok  ")) == (0, len(CHECKS)), done.stdout + done.stderr


def test_the_backend_of_the_guide_is_found_and_moves_bytes(install):
    install(guides_backend(), "PlainBackend")
    run(CHECKS[0], "mine")


@pytest.mark.matrix
def test_the_backend_of_the_guide_serves_a_cluster(install, tiny):
    install(guides_backend(), "PlainBackend")
    with Servers() as servers:
        result = servers.start("up", model=tiny, transfer_backend="mine").wait().generate(body(prompt(200)))
    assert result["meta_info"]["timings"]["transfer_backend"] == "mine"


BROKEN = """
import os, threading, time
from concurrent.futures import Future
from transfer_backends import Batch, Pieces
from transfer_backends.shm import ShmBackend, _ShmLink
from transfer_backends.tcp import TcpBackend, _TcpLink
from transfer_backends.sockets.gate import _GateInlet
done = Future(); done.set_result(None)
"""


@pytest.mark.parametrize(
    ("base", "defect", "check", "promise"),
    [
        further("ShmBackend", "_GateInlet.close = lambda _: done", "a_frozen_sender", "after the fence"),
        further(
            "TcpBackend",
            "write = _TcpLink.write; _TcpLink.close = lambda _: None\n"
            "_TcpLink.write = lambda link, pieces: Batch(write(link, pieces).landed, done)",
            "a_drained_source",
            "must not be read",
        ),
        (
            "ShmBackend",
            "copy = _ShmLink._copy; _ShmLink._copy = lambda link, p: copy(link, Pieces(*(c[:4096] for c in p)))",
            "pieces_of_every_size",
            "must be readable",
        ),
        further("ShmBackend", "_ShmLink._copy = lambda *_: os._exit(3)", "pieces_of_every_size", "the sender died"),
    ],
)
def test_the_suite_catches_a_broken_backend(install, base, defect, check, promise):
    install(BROKEN + (f"if 'conformance.side' in ' '.join(__import__('sys').orig_argv): exec({defect!r})"), base)
    with pytest.raises(ConformanceError, match=promise):
        run(next(name for name in CHECKS if name.startswith(check)), "mine")


@pytest.mark.parametrize(("source", "cause"), [("import absent", "does not load"), ("Mine = 5", "not a subclass")])
def test_an_entry_point_that_is_no_backend_says_so(install, source, cause):
    install(source, "Mine")
    with pytest.raises(TransferError, match=cause):
        load("mine")


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        further("raise ModuleNotFoundError(name='mooncake')", "pip install 'pdserve[mooncake]'"),
        ("raise ImportError('libibverbs.so.1: cannot open shared object file')", "system package libibverbs1"),
        further("raise ImportError('libcuda.so.1: cannot open shared object file')", "This build needs CUDA"),
    ],
)
def test_a_library_that_does_not_load_names_what_to_install(tmp_path, source, remedy):
    (tmp_path / "mooncake").mkdir()
    (tmp_path / "mooncake/__init__.py").write_text(source)
    command, variables = (
        [sys.executable, "-m", "transfer_backends.conformance", "mooncake"],
        {"PYTHONPATH": str(tmp_path)},
    )
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert (done.returncode, remedy in done.stderr) == (2, True)
