"""What the backends on Mooncake and NIXL add to the engines."""

import contextlib
import threading

import numpy as np
import psutil
import pytest

from tests.support.cluster import wait_for
from tests.support.needs import need_backend
from transfer_backends import Options, Pieces, Region, TransferError, load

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


def test_sessions_that_end_leave_no_thread_descriptor_or_slot(pair):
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


def test_two_protocols_do_not_pair(pair):
    sender, receiver = pair
    sender.protocol = "rdma"
    inlet = receiver.open_inlet("127.0.0.1")
    with pytest.raises(TransferError, match="protocols differ: tcp to receive, rdma to send"):
        sender.connect(inlet.ticket)
    inlet.close().result(10)
