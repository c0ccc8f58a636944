"""Carries out writes and verifications on a thread of their own, so that the step loop only signals."""

import queue
import threading
import time
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch

from pdserve import machine
from pdserve.handover.messages import Part
from pdserve.handover.plan import Plan
from pdserve.handover.routes import Route
from pdserve.kernels.interface import LayerDone
from pdserve.rank.checksums import Checksum, check_parts
from pdserve.rank.links import Partner
from pdserve.rank.orders import Answered, Broken, Check, Done, Send
from pdserve.rank.streams import Stream, warm_up
from pdserve.state import wire
from pdserve.state.layout import BUFFER_BYTES
from pdserve.state.ledger import Staging
from pdserve.state.pool import Pool
from transfer_backends import Link, Pieces

BATCH_BYTES = 256 << 10
"""Layers of a short prompt go out together, since a batch costs about as much as copying this."""
BATCH_SHARE = 3
"""A batch is a third of the layers that are left. Few batches then hide a link that needs 2/3 of the step's time."""

Tasks = queue.SimpleQueue[Callable[[], None] | None]
Slice = tuple[range, range]  # layers, and rows of each


@dataclass(eq=False)
class _Write:
    order: Send
    partner: Partner
    answered: Answered
    legs: list["_Leg"] = field(default_factory=list)
    unresolved: int = 0  # futures of its batches
    cut_short: bool = False
    nbytes: int = 0
    seconds: float = 0.0  # for which some batch was in flight
    timed: float = 0.0  # up to when that has been counted


@dataclass(eq=False)
class _Leg:
    """A write's share for one route."""

    write: _Write
    route: Route
    link: Link
    layers: tuple[int, ...]  # as the model numbers them
    layer_bytes: int
    checksum: Checksum
    signalled: int = 0  # layers passed on by the step loop; all below belongs to the transfer thread
    started: int = 0
    plan: Plan | None = None
    unpacked: deque[Slice] = field(default_factory=deque)  # waiting for a staging buffer


class Transfers:
    def __init__(self, pool: Pool, broken: Callable[[Broken], None]) -> None:
        self.pool, self._layout, self._broken, self._stream = pool, pool.layout, broken, Stream(pool.device)
        self._staging, self._lock = Staging(), threading.Lock()
        self._writes: dict[int, _Write] = {}
        self._awaiting_step: list[_Leg] = []
        self._packing: dict[_Leg, None] = {}  # those with slices left, oldest first
        self._tasks: Tasks = queue.SimpleQueue()
        threading.Thread(target=_work, args=(self._tasks, self._stream), name="transfers", daemon=True).start()
        weakref.finalize(self, self._tasks.put, None)

    @contextmanager
    def staging(self) -> Iterator[Staging]:
        with self._lock:
            yield self._staging

    def warm_up(self) -> None:
        with self._stream.current():
            warm_up(self.pool)

    def fill_buffer(self, buffer: int, content: bytes) -> int:
        """From any thread that holds the buffer. Returns its offset."""
        offset = self._layout.buffer_offset(self.pool.rank, buffer)
        with self._stream.current():
            self.pool.bytes[offset : offset + len(content)] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
            self._stream.mark()()
        return offset

    def start(self, order: Send, partner: Partner, answered: Answered) -> None:
        write = self._writes[order.write] = _Write(order, partner, answered)
        for route in partner.routes:
            component, block = self._layout.components[route.component], self.pool.blocks[route.component]
            if component.state.arena is order.source.arena:
                layers = tuple(component.layers[position] for position in route.layers)
                nbytes = (order.source.stop - order.source.start) * len(route.heads) * block.sides * block.row_bytes
                checksum = Checksum.of(self.pool, len(layers), partner.terms)
                write.legs.append(_Leg(write, route, partner.links[route.receiver], layers, nbytes, checksum))
        if order.ready or not write.legs:
            self._tasks.put(partial(self._send_whole, write))
        else:
            self._awaiting_step += write.legs

    def next_step(self) -> LayerDone | None:
        """What the step that computes the waiting writes must call."""
        legs, self._awaiting_step = self._awaiting_step, []
        return partial(self._layer_done, legs) if legs else None

    def abandon(self, write: int) -> None:
        self._tasks.put(partial(self._abandon, write))

    def verify(self, check: Check, partner: Partner, answered: Answered) -> None:
        self._tasks.put(lambda: answered(self._verify(check, partner)))

    def release_buffer(self, buffer: int) -> None:
        """From any thread. It goes to the oldest write that waits for one."""
        self._tasks.put(partial(self._release_buffer, buffer))

    def _layer_done(self, legs: list[_Leg], layer: int) -> None:
        for leg in legs:
            fresh = (done := bisect_right(leg.layers, layer)) - leg.signalled
            worth_it = fresh * leg.layer_bytes >= BATCH_BYTES and fresh * BATCH_SHARE >= len(leg.layers) - leg.signalled
            if fresh and (done == len(leg.layers) or worth_it):
                leg.signalled = done
                self._tasks.put(partial(self._send, leg, done))

    def _send_whole(self, write: _Write) -> None:
        for leg in write.legs:
            self._send(leg, len(leg.layers))
        self._finish(write)

    def _send(self, leg: _Leg, done: int) -> None:
        order, partner = leg.write.order, leg.write.partner
        if leg.write.cut_short:
            return
        layers, leg.started = range(leg.started, done), done
        leg.plan = leg.plan or Plan(leg.route, self._layout, partner.layout, order.source, order.destination)
        if (packing := partner.terms.wire_of(order.source.arena)) is None:
            for some in leg.plan.batches(layers):
                self._begin(leg, some, leg.plan.pieces(some))
        else:
            row_bytes = self.pool.blocks[leg.route.component].wire_row_bytes(packing)
            leg.unpacked += _slices(layers, range(leg.plan.rows), row_bytes)
            self._packing[leg] = None
            self._pack_waiting()

    def _pack_waiting(self) -> None:
        for leg in list(self._packing):
            while leg.unpacked and not leg.write.cut_short:
                with self.staging() as staging:
                    buffer = staging.take_buffer(leg.write.partner)
                if buffer is None:
                    break
                self._pack(leg, buffer, *leg.unpacked.popleft())
            else:
                del self._packing[leg]

    def _pack(self, leg: _Leg, buffer: int, layers: range, rows: range) -> None:
        packing, offset = leg.write.partner.terms.wire, self._layout.buffer_offset(self.pool.rank, buffer)
        assert packing is not None and leg.plan is not None
        pieces = leg.plan.packed_pieces(offset, layers, rows, packing)
        numbers, out = leg.plan.source_rows(layers, rows), self.pool.bytes[offset : offset + pieces.nbytes]
        wire.pack(self.pool, leg.route.component, torch.from_numpy(numbers), packing, out)
        self._stream.mark()()  # backends read it from other streams and devices
        self._begin(leg, layers, pieces, buffer)

    def _begin(self, leg: _Leg, layers: range, pieces: Pieces, buffer: int | None = None) -> None:
        began, batch, write = time.monotonic(), leg.link.write(pieces), leg.write
        write.unresolved, write.nbytes = write.unresolved + 2, write.nbytes + pieces.nbytes
        leg.checksum.add(layers, pieces.source, pieces.length)
        if buffer is not None:
            batch.drained.add_done_callback(lambda _: self.release_buffer(buffer))
        for future in (batch.landed, batch.drained):
            future.add_done_callback(
                lambda done: self._tasks.put(partial(self._resolved, write, done, began, time.monotonic()))
            )

    def _release_buffer(self, buffer: int) -> None:
        with self.staging() as staging:
            staging.release_buffer(buffer)
        self._pack_waiting()

    def _resolved(self, write: _Write, future: Future[None], began: float, ended: float) -> None:
        write.unresolved -= 1
        write.seconds += max(0.0, ended - max(began, write.timed))
        write.timed = max(write.timed, ended)
        if (error := future.exception()) is not None:
            write.cut_short = True
            self._broken(Broken(write.order.session, f"a write failed ({error})"))
        self._finish(write)

    def _abandon(self, number: int) -> None:
        if (write := self._writes.get(number)) is not None:
            write.cut_short = True
            self._finish(write)

    def _finish(self, write: _Write) -> None:
        begun = all(leg.started == len(leg.layers) and not leg.unpacked for leg in write.legs)
        if not write.unresolved and (write.cut_short or begun):
            sent = self._writes.pop(write.order.write).order.source
            parts = [Part(*leg.route[:3], sent.start, sent.stop, leg.checksum.value) for leg in write.legs]
            write.answered(Done(not write.cut_short, write.nbytes, parts, write.seconds))

    def _verify(self, check: Check, partner: Partner) -> Done:
        done = check_parts(self.pool, partner.layout, partner.terms, check)
        granted = {extent.arena: extent.pages for extent in check.granted}
        for index, component in enumerate(self._layout.components):
            pages, packing = granted.get(component.state.arena), partner.terms.wire_of(component.state.arena)
            if check.last and done.intact and pages and packing is not None:
                wire.unpack(self.pool, index, pages, packing)
        self._stream.mark()()
        return done


def _work(tasks: Tasks, stream: Stream) -> None:
    machine.roam()
    with stream.current():
        while (task := tasks.get()) is not None:
            task()
            del task  # it would keep its pool alive


def _slices(layers: range, rows: range, row_bytes: int) -> Iterator[Slice]:
    """In plan order, each small enough for a buffer: several whole layers, or a part of one."""
    most_rows = BUFFER_BYTES // row_bytes
    most_layers = max(1, most_rows // len(rows))
    for layer in range(0, len(layers), most_layers):
        for row in range(0, len(rows), most_rows):
            yield layers[layer : layer + most_layers], rows[row : row + most_rows]
