"""What the backends on Mooncake and NIXL add to the engines."""

import contextlib
import socket
import threading

import msgspec
import numpy as np
import psutil
import pytest

from tests.support.cluster import wait_for
from tests.support.needs import cases, need_backend
from transfer_backends import Options, Pieces, Region, TransferError, load
from transfer_backends.engines.base import EndpointDescriptor
from transfer_backends.sockets.gate import GateTicket, dial

SIZE = 16 << 20


@pytest.fixture(params=["mooncake", "nixl"])
def pair(request):
    need_backend(request.param)
    sender, receiver = (load(request.param)(Region(SIZE), Options(protocol="tcp")) for _ in range(2))
    sender.region.memory[:] = np.random.default_rng(0).bytes(SIZE)
    with contextlib.closing(sender), contextlib.closing(receiver):
        yield sender, receiver


def test_thousands_of_pieces_go_unstaged_as_they_would_over_rdma(pair):
    sender, receiver = pair
    sender._stage_below = 0
    inlet = receiver.open_inlet("127.0.0.1")
    link, index = sender.connect(inlet.ticket), np.arange(4096)
    link.write(Pieces(index * 4096, index[::-1] * 4096, np.full(4096, 4096))).landed.result(60)
    sent, landed = (np.asarray(side.region.memory).reshape(4096, 4096) for side in pair)
    assert np.array_equal(sent[::-1], landed)
    link.close()
    inlet.close().result(10)


@pytest.mark.parametrize("pair", cases("mooncake", rest=["nixl"]), indirect=True)
def test_sessions_that_end_leave_no_thread_descriptor_or_staging_buffer(pair):
    sender, receiver = pair

    def session():
        inlet = receiver.open_inlet("127.0.0.1")
        link = sender.connect(inlet.ticket)
        link.write(Pieces.of((0, 0, 100), (0, 100, 1 << 20))).landed.result(10)
        link.close()
        inlet.close().result(10)
        assert isinstance(link.write(Pieces.of()).landed.exception(10), TransferError)

    def holdings():
        return np.array([psutil.Process().num_fds(), psutil.Process().num_threads(), threading.active_count()])

    session()
    before = holdings()
    for _ in range(10):
        session()
    wait_for(lambda: (holdings() <= before).all(), 10)


def descriptor_of(receiver):
    """What a sender learns, and keeps if it freezes. The inlet is then fenced."""
    inlet = receiver.open_inlet("127.0.0.1")
    stream = dial(GateTicket.parse(inlet.ticket), ())
    with stream.connection:
        descriptor = msgspec.msgpack.decode(stream.receive(), type=EndpointDescriptor)
        yield descriptor
    inlet.close().result(30)


def test_mooncake_refuses_a_fenced_senders_addresses_at_a_port_that_a_new_engine_has():
    need_backend("mooncake")
    receiver, source = load("mooncake")(Region(SIZE), Options(protocol="tcp")), Region(SIZE)
    source.memory[:] = b"x" * SIZE
    (old,), living = descriptor_of(receiver), descriptor_of(receiver)
    new = next(living)
    with contextlib.closing(receiver._endpoint("127.0.0.1", "127.0.0.1", False)) as woken:
        woken.register(source)
        woken.meet(new.name)

        def write(address):
            poll = woken.start(("cpu", "cpu"), *np.array([[source.address], [address], [4096]]))
            wait_for(poll)

        for address in (old.address, old.slots):
            with pytest.raises(TransferError):
                write(address)
        assert not np.asarray(receiver.region.memory).any()
        write(new.address)
        assert receiver.region.memory[:4096] == b"x" * 4096
    list(living)


@pytest.mark.matrix
def test_mooncake_gives_memory_that_it_cannot_map_twice_fresh_ports():
    need_backend("mooncake")
    host = Region(4096)
    receiver = load("mooncake")(Region.wrap(host, host.address, 4096), Options(protocol="tcp"))
    names = [descriptor.name for _ in range(100) for descriptor in descriptor_of(receiver)]
    assert len(set(names)) == 100


def test_a_silent_caller_on_mooncakes_port_does_not_hold_up_the_fence():
    need_backend("mooncake")
    living = descriptor_of(load("mooncake")(Region(4096), Options(protocol="tcp")))
    with socket.create_connection(("127.0.0.1", int(next(living).name.rpartition(b":")[2])), 10) as silent:
        list(living)
        assert silent.recv(1) == b""


def test_two_protocols_do_not_pair(pair):
    sender, receiver = pair
    sender.protocol = "rdma"
    inlet = receiver.open_inlet("127.0.0.1")
    with pytest.raises(TransferError, match="protocols differ: tcp to receive, rdma to send"):
        sender.connect(inlet.ticket)
    inlet.close().result(10)
