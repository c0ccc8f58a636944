"""Backends on GPU memory, between real processes: with the real driver on a GPU, and otherwise with its stand-in."""

import contextlib
import os
import subprocess
import sys

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.backends import protocol_for
from tests.support.cuda_driver import GPU, cuda_driver
from tests.support.gpu import ON_GPU
from tests.support.needs import cases
from transfer_backends import Options, Region, TransferError, load
from transfer_backends.conformance import CHECKS, run
from transfer_backends.conformance.side import ConformanceSide
from transfer_backends.copying import portions
from transfer_backends.cuda_ipc import UNMAPPED, IpcDescriptor, ProcessIdentity
from transfer_backends.sockets.gate import GateTicket, dial_locally
from transfer_backends.staging import SLOT_BYTES, Slots

MIXES = [(GPU, GPU), (GPU, "cpu"), ("cpu", GPU)]
FENCES = [check for check in CHECKS if check.startswith(("nothing_lands", "a_killed"))]
QUICK_CHECKS = [CHECKS[0], *FENCES] if ON_GPU else FENCES[:1]  # the stand-in's further cases show little
FURTHER_MIX = () if ON_GPU else pytest.mark.matrix


@pytest.fixture(autouse=True)
def gpu():
    with cuda_driver():
        yield


@pytest.mark.parametrize("check", cases(*QUICK_CHECKS, rest=[c for c in CHECKS if c not in QUICK_CHECKS]))
def test_cuda_ipc_conforms(check):
    run(check, "cuda_ipc")


@pytest.mark.parametrize("devices", [MIXES[0], *(pytest.param(mix, marks=FURTHER_MIX) for mix in MIXES[1:])], ids=str)
def test_tcp_moves_bytes_between_any_memories(devices):
    run(CHECKS[0], "tcp", devices)


@pytest.mark.parametrize("check", cases(rest=CHECKS[1:]))
def test_tcp_conforms_between_gpus(check):
    run(check, "tcp", (GPU, GPU))


@pytest.mark.skipif(not ON_GPU, reason="the engines need the real driver")
@pytest.mark.parametrize("devices", MIXES, ids=str)
@pytest.mark.parametrize("engine", ["nixl", "mooncake"])
def test_an_engine_moves_gpu_memory(engine, devices):
    try:
        load(engine).check(Options(protocol="tcp"))
    except TransferError as error:
        pytest.skip(f"{engine}: {error}")
    run(CHECKS[0], engine, devices, protocol=protocol_for(engine))


@contextlib.contextmanager
def greeted(sender):
    """A receiver, the connection of a sender that says it is this process, and the answer that it got."""
    with ConformanceSide("cuda_ipc", GPU, {"role": "receiver"}, 60) as receiver:
        stream = dial_locally(GateTicket.parse(bytes.fromhex(receiver.call("open_inlet")[1])), ())
        with stream.connection:
            stream.send(msgspec.msgpack.encode(sender))
            yield receiver, stream, msgspec.msgpack.decode(stream.receive(), type=IpcDescriptor | str)


@pytest.mark.parametrize("says_so", [False, True])
def test_a_closed_socket_is_no_fence_until_the_sender_has_unmapped_or_its_last_thread_has_ended(says_so):
    lingers = "import ctypes, threading; threading.Thread(target=input).start(); ctypes.CDLL(None).pthread_exit(0)"
    with (
        subprocess.Popen([sys.executable, "-c", lingers], stdin=subprocess.PIPE) as process,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(process.kill)
        receiver, stream, descriptor = stack.enter_context(greeted(ProcessIdentity.find(process.pid)))
        assert isinstance(descriptor, IpcDescriptor)
        if says_so:
            stream.send(UNMAPPED)
        stream.connection.close()
        assert receiver.call("fence", 0, 30 if says_so else 0.3) == says_so
        process.kill()  # and nobody reaps it
        assert receiver.call("fence", 0, 30)


def test_a_sender_whose_exit_could_not_be_seen_gets_no_handle():
    with greeted(ProcessIdentity(os.getpid(), -1)) as (receiver, _, answer):
        assert "PID namespace" in answer
        assert receiver.call("fence", 0, 30)


def test_a_part_of_an_allocation_is_not_exported():
    code = (
        "from transfer_backends import Region, cuda; whole = cuda.allocate(8 << 20, 'cuda:0'); cuda.export(whole); "
        "print(whole.pci); cuda.export(Region.wrap(whole, whole.address, 100, whole.device))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (done.stdout.count(":"), "part of a larger allocation" in done.stderr) == (2, True), done


@pytest.mark.parametrize("breaks_at", [0, 1, 2, None])
@pytest.mark.parametrize("direction", ["gather", "scatter"])
def test_a_staging_buffer_is_never_on_the_wire_while_it_is_copied_and_no_copy_outlives_its_batch(direction, breaks_at):
    flying, moved = [], []

    def copy(*sides):
        flying.append(int(sides[direction == "scatter"][0]))
        return flying.clear

    def move(address, _):
        assert address not in flying
        if len(moved) == breaks_at:
            raise ConnectionError
        moved.append(len(flying))

    slots = Slots(Region.wrap(None, 1 << 40, 1 << 30, GPU), copy, 0, 0)
    with contextlib.nullcontext() if breaks_at is None else pytest.raises(ConnectionError):
        getattr(slots, direction)(np.array([5]), np.array([3 * SLOT_BYTES]), move)
    assert not flying
    assert breaks_at is not None or sum(moved) == 2  # all but one overlap a copy


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 20)), max_size=6), st.integers(1, 25))
def test_portions_hold_each_byte_once_and_in_order(pieces, size):
    found = []
    for addresses, places, lengths in portions(*np.array(pieces, np.int64).reshape(-1, 2).T, size):
        assert len(found) % size == 0 and lengths.min() > 0 and lengths.sum() <= size
        assert np.array_equal(places, np.cumsum(lengths) - lengths)
        found += [
            byte for start, length in zip(addresses, lengths, strict=True) for byte in range(start, start + length)
        ]
    assert found == [byte for start, length in pieces for byte in range(start, start + length)]
