"""Admission and framing, which `tcp`, `shm` and the engines' side connections share."""

import contextlib
import select
import socket

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import transfer_backends
from tests.support.backends import protocol_for
from tests.support.cluster import free_port, in_background
from tests.support.needs import cases, need_backend
from tests.support.tcp_proxy import TcpProxy
from transfer_backends import Options, Pieces, Region, TransferError, copying
from transfer_backends.sockets.gate import GateTicket, dial
from transfer_backends.sockets.stream import ACK, PROGRESS, table

SIZE = 8 << 20
OLD, NEW, OTHER = b"old key", b"new key", b"other key"


def backend(name, fill=0, size=SIZE, **options):
    need_backend(name)
    region = Region(size)
    np.asarray(region.memory)[:] = fill
    return transfer_backends.load(name)(region, Options(protocol=protocol_for(name), **options))


def admitted(receiver):
    inlet = receiver.open_inlet("127.0.0.1")
    return inlet, dial(GateTicket.parse(inlet.ticket), receiver.options.keys)


def until_closed(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(4096):
            pass


@pytest.mark.parametrize("name", ["shm", "tcp", "mooncake"])
@pytest.mark.parametrize(
    ("sending", "receiving", "works"),
    [
        ((OLD,), (OLD,), True),
        ((OLD,), (NEW, OLD), True),
        ((NEW, OLD), (NEW,), True),
        ((NEW, OLD), (OLD, OTHER), True),
        ((OLD,), (NEW,), False),
        ((), (NEW,), False),
        ((NEW,), (), False),
    ],
)
def test_a_ticket_is_of_use_only_with_a_key_in_common(name, sending, receiving, works):
    sender, receiver = backend(name, 7, 4096, keys=sending), backend(name, 0, 4096, keys=receiving)
    inlet = receiver.open_inlet("127.0.0.1")
    if not works:
        with pytest.raises(TransferError, match="share no cluster key"):
            sender.connect(inlet.ticket)
        sender = backend(name, 7, 4096, keys=receiving)  # the stranger has not used the ticket up
    link = sender.connect(inlet.ticket)
    link.write(Pieces.of((0, 0, 4))).landed.result(10)
    assert receiver.region.memory[:5] == b"\7\7\7\7\0"
    link.close()
    inlet.close().result(10)


def test_shared_memory_is_not_lent_to_a_process_that_only_knows_its_socket():
    ticket = GateTicket.parse(backend("shm").open_inlet("").ticket)
    with pytest.raises(TransferError):
        backend("shm").connect(msgspec.msgpack.encode(msgspec.structs.replace(ticket, secret=bytes(32))))


def test_a_recorded_connection_is_of_no_use_even_while_its_ticket_is_unspent():
    receiver = backend("tcp", keys=(NEW,))
    ticket = GateTicket.parse(receiver.open_inlet("127.0.0.1").ticket)
    with socket.create_connection((ticket.host, ticket.port), 10) as first:
        challenge = first.recv(16)
        with socket.create_server(("127.0.0.1", 0)) as impostor:  # gets a true answer to that challenge
            elsewhere = msgspec.structs.replace(ticket, port=impostor.getsockname()[1])
            attempt = in_background(dial, elsewhere, (NEW,))
            with impostor.accept()[0] as caller:
                caller.sendall(challenge)
                recording = caller.recv(4096)
            assert isinstance(attempt.exception(10), TransferError)
        with socket.create_connection((ticket.host, ticket.port), 10) as second:
            second.sendall(recording)
            assert len(second.makefile("rb").read()) == 16  # its challenge, and no answer
        first.sendall(recording)
        assert len(first.recv(16)) == 16  # so it was the challenge alone that differed


def test_a_repeated_frame_ends_the_connection_and_is_not_written():
    inlet, stream = admitted(receiver := backend("tcp"))
    frame = stream.framed(table(0, *Pieces.of((0, 0, 2))[1:]))
    stream.connection.sendall(frame + b"ab")
    assert stream.receive() == ACK
    stream.connection.sendall(frame + b"cd")
    until_closed(stream.connection)
    assert (receiver.region.memory[:2], inlet.damaged) == (b"ab", True)


@pytest.fixture(scope="module", params=cases("tcp", rest=["mooncake"]))
def served(request):
    """A receiver, with an honest link that garbage from others must not disturb."""
    receiver = backend(request.param, size=1 << 16)
    link = backend(request.param, size=1 << 16).connect(receiver.open_inlet("127.0.0.1").ticket)
    yield receiver, link
    link.close()


def assert_unharmed(receiver, link):
    link.write(Pieces.of((0, 0, 64))).landed.result(10)
    assert not np.asarray(receiver.region.memory).any()


@given(st.binary(max_size=200), st.booleans())
def test_garbage_costs_its_sender_the_connection_and_nothing_else(served, garbage, enters):
    inlet = served[0].open_inlet("127.0.0.1")
    ticket = GateTicket.parse(inlet.ticket)
    connection = dial(ticket, ()).connection if enters else socket.create_connection((ticket.host, ticket.port), 10)
    with connection:
        connection.sendall(garbage)
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        until_closed(connection)
    inlet.close().result(10)
    assert_unharmed(*served)


def test_silent_strangers_make_way_for_a_ticket_holder(monkeypatch):
    monkeypatch.setattr("transfer_backends.sockets.gate.MOST_STRANGERS", 3)
    monkeypatch.setattr("transfer_backends.sockets.gate.CONNECT_SECONDS", 600)
    ticket = GateTicket.parse(backend("tcp").open_inlet("127.0.0.1").ticket)
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection((ticket.host, ticket.port), 10)) for _ in range(5)]
        dial(ticket, ()).connection.close()
        for connection in silent[:3]:
            until_closed(connection)


EDGES = st.sampled_from([-(2**63), -1, 0, 1, 4, 2**16 - 1, 2**16, 2**21 + 1, 2**62, 2**63 - 1])


@given(st.lists(EDGES, max_size=7), st.binary(max_size=3))
def test_a_sealed_table_of_any_numbers_stays_within_the_region(served, numbers, tail):
    inlet, stream = admitted(served[0])
    with stream.connection:
        stream.send(np.array(numbers, "<i8").tobytes() + tail)
        with contextlib.suppress(OSError):
            stream.connection.sendall(bytes(1 << 18))  # pieces that fit are zeros, and the rest is garbage
        until_closed(stream.connection)
    inlet.close().result(10)
    assert_unharmed(*served)


@pytest.mark.parametrize("piece", [(SIZE - 1, 2), (-8, 8), (0, 0), (2**63 - 1, 2**63 - 1)])
def test_the_tcp_receiver_checks_bounds_itself(piece):
    _, stream = admitted(receiver := backend("tcp"))
    stream.connection.sendall(stream.framed(table(0, *Pieces.of((0, 0, 1), (0, *piece))[1:])) + b"x" * 9)
    with pytest.raises(ConnectionError):
        stream.receive()
    assert not np.asarray(receiver.region.memory).any()


@given(
    st.binary(max_size=60)
    | st.dictionaries(st.sampled_from(GateTicket.__struct_fields__), EDGES).map(msgspec.msgpack.encode)
)
def test_a_malformed_ticket_is_a_transfer_error(served, ticket):
    with pytest.raises(TransferError):
        served[0].connect(ticket)


@pytest.mark.parametrize("size", [100, SIZE])
def test_a_tcp_batch_fails_when_its_link_stalls(size):
    with TcpProxy(free_port()) as relay:
        link = backend("tcp", timeout=0.3).connect(backend("tcp", port=relay.port).open_inlet(TcpProxy.HOST).ticket)
        relay.hold()
        batch = link.write(Pieces.of((0, 0, size)))
        assert "no progress" in str(batch.landed.exception(30))
        batch.drained.result(30)


def test_a_tcp_receiver_reports_progress_while_a_slow_frame_arrives():
    _, stream = admitted(backend("tcp"))
    stream.send(table(0, *Pieces.of((0, 0, 1000))[1:]))
    (answers := select.poll()).register(stream.connection, select.POLLIN)
    while not answers.poll(50):
        stream.connection.sendall(b"x")
    assert stream.receive() == PROGRESS


@pytest.mark.parametrize("native", [True, False])
@given(st.lists(st.tuples(st.integers(0, 70), st.integers(0, 70), st.integers(1, 3000)), max_size=5), st.booleans())
def test_pieces_are_copied_at_any_alignment(native, triples, read_soon):
    source = np.random.default_rng(0).integers(1, 256, 4000, np.uint8)
    target, expected = np.zeros((2, 20000), np.uint8)
    pieces = Pieces.of(*((start, 4000 * index + to, length) for index, (start, to, length) in enumerate(triples)))
    for start, to, length in zip(*pieces, strict=True):
        expected[to : to + length] = source[start : start + length]
    assert copying.MISSING is None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(copying, "MISSING", None if native else "no compiler")
        copying.copy(
            target.ctypes.data + pieces.destination, source.ctypes.data + pieces.source, pieces.length, read_soon
        )
    assert np.array_equal(target, expected)
