"""The Ascend backend on a stand-in, and the stand-in against the real library."""

import inspect
import json
import re
import socket
import struct
import subprocess
import sys

import msgspec
import pytest

from tests.support.backends import injection
from tests.support.injected import memfabric_hybrid as stand_in
from tests.support.needs import need
from transfer_backends import Options, Pieces, Region, TransferError, load
from transfer_backends.sockets.gate import GateTicket, dial


@pytest.fixture
def calls(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "memfabric_hybrid", stand_in)
    for name, value in injection(tmp_path).items():
        monkeypatch.setenv(name, str(value))
    return lambda: [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]


def ascend(role, device="cpu", **options):
    host = Region(4096)
    return load("ascend")(Region.wrap(host, host.address, 4096, device), Options(role=role, **options))


def with_real_library(code):
    """In a process of its own, since it loads native libraries for good."""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    need("No module named 'memfabric_hybrid'" not in done.stderr, "pip install 'pdserve[ascend]'")
    return done


def test_the_stand_in_has_the_signatures_of_the_real_library():
    methods = [name for name, member in vars(stand_in.TransferEngine).items() if inspect.isfunction(member)][1:]
    code = f"""
import json, memfabric_hybrid as m
docs = {{name: getattr(m.TransferEngine, name).__doc__ for name in {methods}}}
operations = {{name: member.value for name, member in m.TransferEngine.TransDataOpType.__members__.items()}}
print(json.dumps([docs | {{"create_config_store": m.create_config_store.__doc__}}, operations]))
"""
    docs, operations = json.loads(with_real_library(code).stdout.splitlines()[-1])
    assert len(docs) == 7
    for name, doc in docs.items():
        real = re.findall(r"[( ](\w+): (?:[\w.\[\]]+)(?: = (<.*?>|[^,)]+))?[,)]", doc.partition(" -> ")[0])
        parameters = inspect.signature(
            getattr(stand_in.TransferEngine, name, None) or getattr(stand_in, name)
        ).parameters
        assert real == [(p.name, "" if p.default is p.empty else repr(p.default)) for p in parameters.values()]
    assert {member.name: member.value for member in stand_in.TransDataOpType}.items() <= operations.items()


def test_the_real_library_takes_our_arguments_and_stops_at_its_driver(monkeypatch):
    monkeypatch.setenv("ASCEND_MF_STORE_URL", "tcp://127.0.0.1:1")
    code = (
        "import memfabric_hybrid; from transfer_backends import *; load('ascend')(Region(8), Options(role='receiver'))"
    )
    assert "does not start (code -1): there is no Ascend driver" in with_real_library(code).stderr


def test_device_rdma_starts_the_collectives_then_the_store_then_the_engine(calls, monkeypatch):
    monkeypatch.setenv("ASCEND_MF_TRANSFER_PROTOCOL", "Device_RDMA")
    ascend("sender", "npu:5", start_collectives=lambda: stand_in._record("all_gather"))
    (first,), (second, url), third = calls()
    assert (first, second) == ("all_gather", "create_config_store")
    assert third == ["initialize", url, "127.0.0.1:0", "Prefill", 5, "DEVICE_RDMA"]


def test_sdma_is_the_default_with_a_warning_and_needs_no_collectives(calls, caplog):
    ascend("receiver", start_collectives=pytest.fail)
    assert [call[3:] for call in calls()] == [["Decode", 0, "SDMA"]]
    assert "uses sdma" in caplog.text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ASCEND_MF_STORE_URL", ""),
        ("ASCEND_MF_STORE_URL", "127.0.0.1:80"),
        ("ASCEND_MF_STORE_URL", "tcp://127.0.0.1:x"),
        ("ASCEND_MF_TRANSFER_PROTOCOL", "rdma"),
        ("ENABLE_ASCEND_TRANSFER_WITH_MOONCAKE", "true"),
    ],
)
def test_a_wrong_variable_is_named(calls, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(TransferError, match=name):
        ascend("sender")


@pytest.mark.parametrize("protocol", ["sdma", "device_rdma"])
def test_a_failed_write_drains_only_once_the_engine_is_destroyed_and_other_links_go_on(calls, protocol):
    sender, gone, healthy = (ascend(role, "npu:0", protocol=protocol) for role in ("sender", "receiver", "receiver"))
    links = [sender.connect(receiver.open_inlet("127.0.0.1").ticket) for receiver in (gone, healthy)]
    gone._engine._native._file.unlink()
    batch = links[0].write(Pieces.of((0, 0, 4)))
    assert "cannot write" in str(batch.landed.exception(10))
    batch.drained.result(10)
    assert calls()[-2:] == [["destroy"], ["unInitialize"]]
    sender.region._owner.memory[:4] = b"moon"
    links[1].write(Pieces.of((0, 8, 4))).landed.result(10)
    assert healthy.region._owner.memory[8:12] == b"moon"


def test_neither_role_can_play_the_other_and_two_protocols_do_not_pair(calls):
    sender, receiver = ascend("sender", protocol="sdma"), ascend("receiver", protocol="device_rdma")
    ticket = receiver.open_inlet("127.0.0.1").ticket
    for action, cause in [
        (lambda: sender.open_inlet(""), "cannot also receive"),
        (lambda: receiver.connect(ticket), "cannot also send"),
        (lambda: sender.connect(ticket), "protocols differ"),
    ]:
        with pytest.raises(TransferError, match=cause):
            action()


def test_a_reset_connection_is_no_fence_but_a_farewell_is(calls):
    inlet = ascend("receiver").open_inlet("127.0.0.1")
    stream = dial(GateTicket.parse(inlet.ticket), ())
    descriptor = msgspec.msgpack.decode(stream.receive())
    stream.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    stream.connection.close()
    with pytest.raises(TimeoutError):
        inlet.close().result(0.5)
    dial(GateTicket.parse(descriptor["farewell"]), ()).connection.close()
    inlet.close().result(10)
