"""Hand-overs between two processes whose pools are on a GPU, or on the driver's stand-in with interpreted kernels."""

import random
import statistics
import subprocess
import sys

import numpy as np
import pytest
import torch

from pdserve.config import WorkerConfig
from pdserve.errors import StartupError
from pdserve.handover.data import backend_choice
from pdserve.handover.data.commands import ConnectLinks, OpenInlets, StartWrite, VerifyChecksums
from pdserve.handover.protocol import messages as m
from pdserve.state.layout import CacheGroup, Component, Extent, StateLayout, StateSpec
from pdserve.state.pool import NPU_BLOCK, StatePool
from tests.support.cluster import wait_for
from tests.support.cuda_driver import GPU, cuda_driver
from tests.support.ends import RemoteEnd
from tests.support.gpu import ON_GPU
from tests.support.layouts import extents, plain
from tests.support.needs import cases

FP8, TOKENS = "float8_e4m3fn", 12  # whole pages, since unwritten rows may unpack to different NaNs
COMPONENTS = (
    Component(StateSpec("attention", 2, 2, 24), (0, 2)),
    Component(StateSpec("ssm", 2, 1, 5, recurrent=True), (1,)),
)


@pytest.fixture(scope="module")
def pair():
    with cuda_driver("STAND_IN_VISIBLE"), RemoteEnd() as sender, RemoteEnd() as receiver:
        yield sender, receiver


def link(pair, layouts, devices, wire="auto"):
    """Returns the backend that they chose."""
    hellos = [
        m.Hello(m.PROTOCOL_VERSION, "", {}, layout, wire=wire, device=torch.device(device).type)
        for layout, device in zip(layouts, devices, strict=True)
    ]
    assert m.describe_mismatch(*hellos) is None
    for end, layout, device in zip(pair, layouts, devices, strict=True):
        assert (end.call("start", layout, device) is None) == (device == "cpu")
    offered = pair[1].call("open", OpenInlets(0, layouts[0], m.negotiate_terms(*hellos), "")).tickets
    linked = pair[0].call("connect", ConnectLinks(0, layouts[1], m.negotiate_terms(*hellos), offered))
    assert linked.failure is None
    return linked.tickets[0].backend


def part(pair):
    pair[0].call("drop")
    assert pair[1].call("fence").intact
    wait_for(lambda: [end.call("staged") for end in pair] == [0, 0])


def hand_over(pair, devices, dtypes=("float16",) * 2, sizes=(4, 4), wire="auto"):
    """The backend, and the receiver's whole pool afterwards."""
    layouts = [StateLayout(COMPONENTS, dtype, size, (7, 0, 3)) for dtype, size in zip(dtypes, sizes, strict=True)]
    backend, parts = link(pair, layouts, devices, wire), []
    (tokens, recurrent), granted = (
        extents(layout, 0, TOKENS, random.Random(seed)) for seed, layout in enumerate(layouts)
    )
    writes = [(tokens.cut(*span, sizes[0]), granted[0].cut(*span, sizes[1])) for span in ((0, 5), (5, TOKENS))]
    for number, sides in enumerate([*writes, (recurrent, granted[1])]):
        parts += pair[0].call("send", StartWrite(number, 0, *sides, already_computed=number == 0))[0].ranges
    for intact in (False, True):
        pair[1].call("flip", 1, granted[0].pages[1])
        assert pair[1].call("check", VerifyChecksums(0, granted, parts))[0].intact == intact
    part(pair)
    return backend, [pair[1].call("pages", component) for component in range(2)]


@pytest.mark.parametrize(
    "case",
    cases(
        ((GPU, GPU), "cuda_ipc", {}),
        ((GPU, "cpu"), "tcp", {"dtypes": ("float16", FP8), "sizes": (3, 4)}),
        rest=[
            (("cpu", GPU), "tcp", {"dtypes": (FP8, "float16")}),
            ((GPU, GPU), "cuda_ipc", {"wire": "int8", "sizes": (4, 3)}),
            ((GPU, GPU), "cuda_ipc", {"dtypes": (FP8, FP8), "wire": "int8"}),
            ((GPU, GPU), "cuda_ipc", {"dtypes": (FP8, "float32")}),
            ((GPU, "cpu"), "tcp", {"wire": "int8"}),
            (("cpu", GPU), "tcp", {"dtypes": ("float16", "float32")}),
        ],
    ),
    ids=str,
)
def test_a_pool_on_a_gpu_sends_and_receives_what_one_on_the_host_would_and_damage_is_found(pair, case):
    devices, backend, settings = case
    used, landed = hand_over(pair, devices, **settings)
    assert used == backend
    for ours, expected in zip(landed, hand_over(pair, ("cpu", "cpu"), **settings)[1], strict=True):
        assert np.array_equal(ours, expected)


@pytest.mark.matrix
@pytest.mark.skipif(ON_GPU, reason="it takes two GPUs with no way between them")
def test_gpus_without_peer_access_go_on_to_tcp(pair):
    with cuda_driver("STAND_IN_APART"), RemoteEnd() as sender:
        assert hand_over((sender, pair[1]), (GPU, GPU))[0] == "tcp"  # and the inlet that it tried is fenced


@pytest.mark.matrix
def test_the_doctor_measures_the_links_from_a_pool_on_a_gpu(pair):
    pair[0].call("start", plain(heads=8, dim=128, page_size=64, pages=2), GPU)
    command = [sys.executable, "-m", "pdserve", "doctor", "--peer", f"127.0.0.1:{pair[0].call('serve_surveys')}"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert [line.split()[:2] for line in done.stdout.splitlines()[1:]] == [["cuda_ipc", "yes"], ["tcp", "yes"]], done


def test_a_pool_too_large_for_its_gpu_names_the_flags(pair):
    with pytest.raises(StartupError, match=r"on cuda:0 .*out of memory.*--max-total-tokens"):
        pair[0].call("start", plain(dim=1 << 20, pages=1 << 20), GPU)


def test_a_pool_on_another_device_is_whole_blocks():
    pool = StatePool(plain(), device=torch.device("meta"))
    assert (pool.region.nbytes, len(pool.bytes)) == (NPU_BLOCK, plain().nbytes(0))


@pytest.mark.parametrize(
    ("device", "backend", "words"),
    [
        ("cuda", "shm", "moves cpu memory, and the pool is on --device cuda. Leave --transfer-backend out"),
        ("cpu", "cuda_ipc", "moves cuda memory, and the pool is on --device cpu"),
        ("npu", "auto", "Choose ascend"),
        ("npu", "tcp", "Choose ascend"),
    ],
)
def test_a_backend_that_cannot_move_the_pool_is_refused_before_a_model_loads(device, backend, words):
    with pytest.raises(StartupError, match=words):
        backend_choice.choose_backends(WorkerConfig("prefill", device=device, transfer_backend=backend))
    assert list(backend_choice.choose_backends(WorkerConfig("prefill", device=device, transfer_backend="fake"))) == [
        "fake"
    ]


@pytest.mark.skipif(not ON_GPU, reason="too slow interpreted")
@pytest.mark.parametrize("devices", [(GPU, GPU), (GPU, "cpu"), ("cpu", GPU)], ids=str)
def test_8192_tokens_of_an_8b_model_cross_between_pools_of_over_4_gib(pair, devices):
    """With -s it shows how long the last layer takes to land, and the whole to be checked."""
    layouts = [plain(range(32), 8, 128, page_size=64, pages=200 if device == "cpu" else 600) for device in devices]
    backend, seconds = link(pair, layouts, devices), []
    sides = [
        Extent(CacheGroup.FULL, 0, 8192, random.Random(seed).sample(range(layout.pages[0])[-200:], 128))
        for seed, layout in enumerate(layouts)
    ]
    for number in range(3):
        sent, landing = pair[0].call("send", StartWrite(number, 0, *sides, already_computed=False), pause=0.005)
        checked, checking = pair[1].call("check", VerifyChecksums(0, sides[1:], sent.ranges))
        assert checked.intact
        seconds.append((landing, checking))
    print(backend, devices, [f"{1000 * statistics.median(column):.2f} ms" for column in zip(*seconds, strict=True)])
    assert np.array_equal(*(end.call("pages", 0, [0, 31], side.pages) for end, side in zip(pair, sides, strict=True)))
    part(pair)
