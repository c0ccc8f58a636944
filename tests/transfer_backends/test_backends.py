import multiprocessing
import select
import socket
import struct

import numpy as np
import pytest

import transfer_backends
from tests.support.cluster import free_port
from tests.support.relay import Relay
from transfer_backends import Options, Pieces, Region, TransferError
from transfer_backends.sockets import Ticket

SIZE = 8 << 20


def pieces(*triples):
    return Pieces(*np.array(triples, dtype=np.int64).reshape(-1, 3).T)


def backend(name, seed=None):
    region = Region(SIZE)
    if seed is not None:
        region.memory[:] = np.random.default_rng(seed).bytes(SIZE)
    return transfer_backends.load(name)(region, Options())


@pytest.fixture(params=["shm", "tcp"])
def name(request):
    return request.param


@pytest.fixture
def pair(name):
    sender, receiver = backend(name, seed=1), backend(name)
    inlet = receiver.open_inlet("127.0.0.1")
    link = sender.connect(inlet.ticket)
    yield sender, receiver, inlet, link
    link.close()
    inlet.close().result(10)
    sender.close()
    receiver.close()


def test_scattered_pieces_of_every_size_land_and_nothing_else_changes(pair):
    sender, receiver, _, link = pair
    small = [(SIZE - 100 * index - 100, 77 * index, 1 + index % 70) for index in range(3000)]
    batches = [small, [(5, 1 << 20, 6 << 20)], []]
    for batch in [link.write(pieces(*triples)) for triples in batches]:
        batch.landed.result(10)
        batch.drained.result(10)
    expected = bytearray(SIZE)
    for source, destination, length in (triple for triples in batches for triple in triples):
        expected[destination : destination + length] = sender.region.memory[source : source + length]
    assert receiver.region.memory == expected


@pytest.mark.parametrize("piece", [(0, SIZE - 1, 2), (SIZE, 0, 1), (0, -1, 1), (0, 0, -5), (0, 2**63 - 1, 2**63 - 1)])
def test_a_piece_out_of_bounds_fails_its_batch_and_writes_nothing(pair, piece):
    _, receiver, _, link = pair
    batch = link.write(pieces((0, 0, 8), piece))
    assert "outside the region" in str(batch.landed.exception(10))
    batch.drained.result(10)
    assert receiver.region.memory == bytes(SIZE)


def test_a_ticket_admits_one_link_and_a_closed_one_none(pair):
    sender, receiver, inlet, _ = pair
    unused = receiver.open_inlet("127.0.0.1")
    assert unused.close().done()
    for ticket in (inlet.ticket, unused.ticket, b"junk"):
        with pytest.raises(TransferError):
            sender.connect(ticket)


def test_nothing_lands_after_a_fence(pair):
    _, receiver, inlet, link = pair
    batches = [link.write(pieces((index, 0, 4 << 20))) for index in range(30)]
    fence = inlet.close()
    batches.append(link.write(pieces((0, 0, 64))))
    fence.result(10)
    receiver.region.memory[:] = bytes(SIZE)
    for batch in batches:
        batch.drained.result(10)
    assert isinstance(batches[-1].landed.exception(10), TransferError)
    assert receiver.region.memory == bytes(SIZE)


def hold_link(name, ticket, pipe):
    backend(name, seed=2).connect(ticket).write(pieces((0, 0, 64))).landed.result()
    pipe.send("landed")
    pipe.recv()


def test_another_process_writes_and_only_its_death_fences_shared_memory():
    receiver, (ours, theirs) = backend("shm"), multiprocessing.Pipe()
    inlet = receiver.open_inlet("")
    code = "from tests.transfer_backends.test_backends import hold_link; hold_link(*arguments)"
    child = multiprocessing.get_context("spawn").Process(
        target=exec, args=(code, {"arguments": ("shm", inlet.ticket, theirs)})
    )
    child.start()
    try:
        assert ours.poll(60)
        assert receiver.region.memory[:64] == np.random.default_rng(2).bytes(SIZE)[:64]
        with pytest.raises(TimeoutError):
            inlet.close().result(0.2)
    finally:
        child.kill()
        child.join()
    inlet.close().result(10)


@pytest.mark.parametrize(
    "frame", [struct.pack("<Q", 2**60), struct.pack("<3q", 1, SIZE - 1, 2), struct.pack("<3q", 1, -8, 8)]
)
def test_the_tcp_receiver_checks_frames_itself(frame):
    receiver = backend("tcp")
    ticket = Ticket.parse(receiver.open_inlet("127.0.0.1").ticket)
    with socket.create_connection((ticket.host, ticket.port), 10) as connection:
        connection.sendall(ticket.secret + frame)
        assert connection.makefile("rb").read() == b"\1"  # the greeting, and then the end
    assert receiver.region.memory == bytes(SIZE)


@pytest.mark.parametrize("size", [100, SIZE])
def test_a_tcp_batch_fails_when_its_link_stalls(size):
    with Relay(free_port()) as relay:
        receiver = transfer_backends.load("tcp")(Region(SIZE), Options(port=relay.port))
        sender = transfer_backends.load("tcp")(Region(SIZE), Options(timeout=0.3))
        link = sender.connect(receiver.open_inlet(Relay.HOST).ticket)
        relay.hold()
        batch = link.write(pieces((0, 0, size)))
        assert "no progress" in str(batch.landed.exception(30))
        batch.drained.result(30)


def test_a_tcp_receiver_reports_progress_while_a_slow_frame_arrives():
    ticket = Ticket.parse(backend("tcp").open_inlet("127.0.0.1").ticket)
    with socket.create_connection((ticket.host, ticket.port), 10) as connection:
        connection.sendall(ticket.secret + struct.pack("<3q", 1, 0, 1000))
        assert connection.recv(1) == b"\1"
        while not select.select([connection], [], [], 0.05)[0]:
            connection.sendall(b"x")
        assert connection.recv(1) == b"\0"


def test_the_fake_backend_lands_at_once_and_moves_nothing():
    sender, receiver = backend("fake", seed=1), backend("fake")
    batch = sender.connect(receiver.open_inlet("").ticket).write(pieces((0, 0, 64)))
    assert batch.landed.done() and batch.drained.done()
    assert receiver.region.memory == bytes(SIZE)
