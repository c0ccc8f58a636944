"""The choice of RDMA devices, on a made-up /sys, and what the engines are then told."""

import os
import subprocess
import sys

import pytest

from tests.support.needs import cases, need_backend
from transfer_backends import Options, Region, TransferError, cuda, load, mooncake, nixl
from transfer_backends.engines import rdma

GPU = "0000:83:00.0"
NICS = {  # NUMA node, bridge, state
    "mlx5_0": (0, "pci0000:00/0000:01:00.0", "4: ACTIVE"),
    "mlx5_1": (0, "pci0000:00/0000:02:00.0", "4: ACTIVE"),
    "mlx5_2": (1, "pci0000:80/0000:81:00.0", "4: ACTIVE"),
    "mlx5_3": (1, "pci0000:80/0000:82:00.0", "4: ACTIVE"),
    "mlx5_4": (0, "pci0000:00/0000:01:00.0", "1: DOWN"),
    "mlx5_5": (0, "pci0000:00/0000:01:00.0", "4: ACTIVE"),  # not given to this container
}


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    def put(path, text=""):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")

    for name, (node, bridge, state) in NICS.items():
        put(f"devices/{bridge}/{name}/numa_node", node)
        put(f"devices/{bridge}/{name}/infiniband_verbs/uverbs{name[-1]}")
        put(f"class/infiniband/{name}/ports/{2 if name == 'mlx5_1' else 1}/state", state)
        (tmp_path / f"class/infiniband/{name}/device").symlink_to(tmp_path / f"devices/{bridge}/{name}")
        put(f"dev/uverbs{min(name[-1], '4')}")
    put(f"devices/pci0000:80/0000:82:00.0/{GPU}/numa_node", 1)
    put("bus/pci/devices/.keep")
    (tmp_path / f"bus/pci/devices/{GPU}").symlink_to(tmp_path / f"devices/pci0000:80/0000:82:00.0/{GPU}")
    for cpu in os.sched_getaffinity(0):
        put(f"devices/system/cpu/cpu{cpu}/node0")
    monkeypatch.setattr(rdma, "SYS", tmp_path)
    monkeypatch.setattr(rdma, "NODES", tmp_path / "dev")
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.mark.parametrize(
    ("options", "pci", "chosen"),
    [
        ({}, None, "01"),
        ({"rank": 1, "ranks": 2}, None, "1"),
        ({"rank": 1, "ranks": 4}, None, "0"),
        ({}, GPU, "3"),
        ({"protocol": "tcp"}, None, ""),
        ({"ib_device": " mlx5_3, mlx5_0,"}, None, "30"),
        ({"ib_device": "mlx5_3,mlx5_0", "rank": 1, "ranks": 2}, GPU, "0"),
        ({"ib_device": "mlx5_2", "rank": 3, "ranks": 4}, None, "2"),
        ({"ib_device": '{"0": "mlx5_0", "1": "mlx5_2,mlx5_3"}', "rank": 1, "ranks": 2}, None, "23"),
    ],
)
def test_a_rank_gets_the_devices_named_for_it_or_the_nearest(options, pci, chosen):
    assert [nic.name for nic in rdma.choose(Options(**options), pci)] == [f"mlx5_{index}" for index in chosen]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ib_device": "mlx5_9"}, "no RDMA device 'mlx5_9'; this machine has mlx5_0, "),
        ({"ib_device": "mlx5_4"}, "no port of it is up"),
        ({"ib_device": "mlx5_5"}, "no usable file"),
        ({"ib_device": ","}, "empty"),
        ({"ib_device": "{0: 1}"}, "not valid JSON"),
        ({"ib_device": '{"1": "mlx5_0"}'}, "lack an entry"),
        ({"ib_traffic_class": 0, "protocol": "tcp"}, "but the protocol is tcp"),
    ],
)
def test_a_wrong_choice_names_its_cause(options, cause):
    with pytest.raises(TransferError, match=cause):
        rdma.choose(Options(**options))


class Spy:
    """A real engine on TCP, which notes what it was asked for. There is no device to give it."""

    def __init__(self, real, calls):
        self._real, self._calls = real, calls

    def __getattr__(self, name):
        return getattr(self._real, name)

    def initialize(self, host, metadata, protocol, devices):
        self._calls.append((protocol, devices, os.environ.pop("MC_FORCE_HCA"), os.environ.pop("MC_IB_TC")))
        os.environ["MC_FORCE_TCP"] = "1"
        return self._real.initialize(host, metadata, "tcp", "")

    def batch_register_memory(self, addresses, sizes, location):
        self._calls.append(location)
        return self._real.batch_register_memory(addresses, sizes)


def on_gpu():
    host = Region(4096)
    return Region.wrap(host, host.address, host.nbytes, "cuda:3", GPU)


def test_mooncake_is_told_the_device_the_class_and_where_the_memory_is(monkeypatch):
    need_backend("mooncake")
    library, calls = mooncake._library(), []
    with pytest.raises(TransferError, match="mooncake-cuda"):
        load("mooncake")(on_gpu(), Options())
    real = library.TransferEngine
    monkeypatch.setattr(library, "TransferEngine", lambda: Spy(real(), calls))
    monkeypatch.setattr(library, "SUPPORT_CUDA", True)
    monkeypatch.setattr(mooncake, "_recent_ports", [])  # so that its first engine is kept
    monkeypatch.setattr(cuda, "use", calls.append)
    load("mooncake")(on_gpu(), Options(ib_traffic_class=106)).close()
    assert calls == ["cuda:3", ("rdma", "mlx5_3", "1", "106"), "cuda:3"]


def test_nixl_is_told_the_device_the_class_and_where_the_memory_is(monkeypatch):
    need_backend("nixl")
    library, calls = nixl._library(), []

    class Agent:
        def __init__(self, *_):
            pass

        def createBackend(self, *_):
            calls.append([os.environ[f"UCX_{name}"] for name in ("TLS", "NET_DEVICES", "IB_TRAFFIC_CLASS")])

        def registerMem(self, described, _):
            calls.append((described.getType(), described[0][1:3]))

    monkeypatch.setattr(library, "nixlAgent", Agent)
    monkeypatch.setattr(cuda, "use", calls.append)
    load("nixl")(on_gpu(), Options(ib_device="mlx5_0,mlx5_1", ib_traffic_class=106)).close()
    assert calls == ["cuda:3", ["ib,cuda_copy", "mlx5_0:1,mlx5_1:2", "106"], (library.VRAM_SEG, (4096, 3))]


@pytest.mark.parametrize("name", cases("mooncake", rest=["nixl"]))
def test_a_real_engine_that_cannot_open_its_device_fails_and_does_not_turn_to_tcp(name, tmp_path):
    need_backend(name)
    code = f"""
from pathlib import Path
from transfer_backends import *
from transfer_backends.engines import rdma
rdma.SYS, rdma.NODES = Path("{tmp_path}"), Path("{tmp_path}/dev")
load("{name}")(Region(4096), Options(protocol="rdma", ib_device="mlx5_3"))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "TransferError" in done.stderr and "does not start" in done.stderr, done.stderr


def test_mooncake_is_configured_before_it_loads(tmp_path):
    (tmp_path / "mooncake").mkdir()
    (tmp_path / "mooncake/engine.py").write_text("import os; print(os.environ['MC_IB_TC'], os.environ['MC_USE_IPV6'])")
    (tmp_path / "mooncake/__init__.py").touch()
    code = f"""
from pathlib import Path
from transfer_backends import Options, load
from transfer_backends.engines import rdma
rdma.SYS, rdma.NODES = Path("{tmp_path}"), Path("{tmp_path}/dev")
load("mooncake").check(Options(host="::1", ib_traffic_class=106))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "106 1\n"


@pytest.mark.parametrize(("name", "device"), [("shm", "cuda:3"), ("tcp", "npu:1"), ("cuda_ipc", "cpu")])
def test_a_backend_refuses_memory_that_it_cannot_move(name, device):
    with pytest.raises(TransferError, match=f"the region is on {device}"):
        load(name)(Region.wrap(None, 4096, 4096, device), Options())
