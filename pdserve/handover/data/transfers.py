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

from pdserve.handover.data import wire
from pdserve.handover.data.checksums import Checksum, verify_ranges
from pdserve.handover.data.links import SessionLinks
from pdserve.handover.data.plan import TransferPlan
from pdserve.handover.data.streams import TransferStream, warm_up
from pdserve.handover.protocol.messages import LandedRange
from pdserve.handover.protocol.rank_paths import RankPath
from pdserve.kernels.interface import LayerDone
from pdserve.runner.commands import LinkBroken, ReplyCallback, StartWrite, TransferResult, VerifyChecksums
from pdserve.state.layout import STAGING_BUFFER_BYTES
from pdserve.state.ledger import StagingLedger
from pdserve.state.pool import StatePool
from pdserve.system import machine
from transfer_backends import Link, Pieces

BATCH_BYTES = 256 << 10
"""Layers of a short prompt go out together, since a batch costs about as much as copying this."""
BATCH_SHARE = 3
"""A batch is a third of the layers that are left. Few batches then hide a link that needs 2/3 of the step's time."""

Tasks = queue.SimpleQueue[Callable[[], None] | None]
Slice = tuple[range, range]  # layers, and rows of each


@dataclass(eq=False)
class _Write:
    order: StartWrite
    partner: SessionLinks
    answered: ReplyCallback
    legs: list["_RouteWrite"] = field(default_factory=list)
    unresolved: int = 0  # futures of its batches
    cut_short: bool = False
    nbytes: int = 0
    seconds: float = 0.0  # for which some batch was in flight
    timed: float = 0.0  # up to when that has been counted


@dataclass(eq=False)
class _RouteWrite:
    """A write's share for one route."""

    write: _Write
    route: RankPath
    link: Link
    layers: tuple[int, ...]  # as the model numbers them
    layer_bytes: int
    checksum: Checksum
    signalled: int = 0  # layers passed on by the step loop; all below belongs to the transfer thread
    started: int = 0
    plan: TransferPlan | None = None
    unpacked: deque[Slice] = field(default_factory=deque)  # waiting for a staging buffer


class TransferExecutor:
    def __init__(self, pool: StatePool, broken: Callable[[LinkBroken], None]) -> None:
        self.pool, self._layout, self._broken, self._stream = pool, pool.layout, broken, TransferStream(pool.device)
        self._staging, self._lock = StagingLedger(), threading.Lock()
        self._writes: dict[int, _Write] = {}
        self._awaiting_step: list[_RouteWrite] = []
        self._packing: dict[_RouteWrite, None] = {}  # those with slices left, oldest first
        self._tasks: Tasks = queue.SimpleQueue()
        threading.Thread(target=_work, args=(self._tasks, self._stream), name="transfers", daemon=True).start()
        weakref.finalize(self, self._tasks.put, None)

    @contextmanager
    def staging(self) -> Iterator[StagingLedger]:
        with self._lock:
            yield self._staging

    def warm_up(self) -> None:
        with self._stream.current():
            warm_up(self.pool)

    def fill_buffer(self, buffer: int, content: bytes) -> int:
        """From any thread that holds the buffer. Returns its offset."""
        offset = self._layout.staging_buffer_offset(self.pool.rank, buffer)
        with self._stream.current():
            self.pool.bytes[offset : offset + len(content)] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
            self._stream.record_event()()
        return offset

    def start_write(self, order: StartWrite, partner: SessionLinks, answered: ReplyCallback) -> None:
        write = self._writes[order.write_id] = _Write(order, partner, answered)
        for route in partner.routes:
            component, block = self._layout.components[route.component], self.pool.shards[route.component]
            if component.state.cache_group is order.source.cache_group:
                layers = tuple(component.layers[position] for position in route.layers)
                nbytes = (order.source.stop - order.source.start) * len(route.heads) * block.sides * block.row_bytes
                checksum = Checksum.create(self.pool, len(layers), partner.terms)
                write.legs.append(_RouteWrite(write, route, partner.links[route.receiver], layers, nbytes, checksum))
        if order.ready or not write.legs:
            self._tasks.put(partial(self._send_whole, write))
        else:
            self._awaiting_step += write.legs

    def take_layer_callback(self) -> LayerDone | None:
        """What the step that computes the waiting writes must call."""
        legs, self._awaiting_step = self._awaiting_step, []
        return partial(self._layer_done, legs) if legs else None

    def abandon(self, write: int) -> None:
        self._tasks.put(partial(self._abandon, write))

    def verify(self, check: VerifyChecksums, partner: SessionLinks, answered: ReplyCallback) -> None:
        self._tasks.put(lambda: answered(self._verify(check, partner)))

    def release_buffer(self, buffer: int) -> None:
        """From any thread. It goes to the oldest write that waits for one."""
        self._tasks.put(partial(self._release_buffer, buffer))

    def _layer_done(self, legs: list[_RouteWrite], layer: int) -> None:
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

    def _send(self, leg: _RouteWrite, done: int) -> None:
        order, partner = leg.write.order, leg.write.partner
        if leg.write.cut_short:
            return
        layers, leg.started = range(leg.started, done), done
        leg.plan = leg.plan or TransferPlan(leg.route, self._layout, partner.layout, order.source, order.destination)
        if (packing := partner.terms.wire_dtype_of(order.source.cache_group)) is None:
            for some in leg.plan.batches(layers):
                self._begin(leg, some, leg.plan.pieces(some))
        else:
            row_bytes = self.pool.shards[leg.route.component].wire_row_bytes(packing)
            leg.unpacked += _slices(layers, range(leg.plan.rows_per_layer), row_bytes)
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

    def _pack(self, leg: _RouteWrite, buffer: int, layers: range, rows: range) -> None:
        packing, offset = leg.write.partner.terms.wire_dtype, self._layout.staging_buffer_offset(self.pool.rank, buffer)
        assert packing is not None and leg.plan is not None
        pieces = leg.plan.packed_pieces(offset, layers, rows, packing)
        numbers, out = leg.plan.source_rows(layers, rows), self.pool.bytes[offset : offset + pieces.nbytes]
        wire.pack(self.pool, leg.route.component, torch.from_numpy(numbers), packing, out)
        self._stream.record_event()()  # backends read it from other streams and devices
        self._begin(leg, layers, pieces, buffer)

    def _begin(self, leg: _RouteWrite, layers: range, pieces: Pieces, buffer: int | None = None) -> None:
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
            self._broken(LinkBroken(write.order.session, f"a write failed ({error})"))
        self._finish(write)

    def _abandon(self, number: int) -> None:
        if (write := self._writes.get(number)) is not None:
            write.cut_short = True
            self._finish(write)

    def _finish(self, write: _Write) -> None:
        begun = all(leg.started == len(leg.layers) and not leg.unpacked for leg in write.legs)
        if not write.unresolved and (write.cut_short or begun):
            sent = self._writes.pop(write.order.write_id).order.source
            parts = [LandedRange(*leg.route[:3], sent.start, sent.stop, leg.checksum.value) for leg in write.legs]
            write.answered(TransferResult(not write.cut_short, write.nbytes, parts, write.seconds))

    def _verify(self, check: VerifyChecksums, partner: SessionLinks) -> TransferResult:
        done = verify_ranges(self.pool, partner.layout, partner.terms, check)
        granted = {extent.cache_group: extent.pages for extent in check.granted}
        for index, component in enumerate(self._layout.components):
            pages, packing = (
                granted.get(component.state.cache_group),
                partner.terms.wire_dtype_of(component.state.cache_group),
            )
            if check.last and done.intact and pages and packing is not None:
                wire.unpack(self.pool, index, pages, packing)
        self._stream.record_event()()
        return done


def _work(tasks: Tasks, stream: TransferStream) -> None:
    machine.unpin_thread()
    with stream.current():
        while (task := tasks.get()) is not None:
            task()
            del task  # it would keep its pool alive


def _slices(layers: range, rows: range, row_bytes: int) -> Iterator[Slice]:
    """In plan order, each small enough for a buffer: several whole layers, or a part of one."""
    most_rows = STAGING_BUFFER_BYTES // row_bytes
    most_layers = max(1, most_rows // len(rows))
    for layer in range(0, len(layers), most_layers):
        for row in range(0, len(rows), most_rows):
            yield layers[layer : layer + most_layers], rows[row : row + most_rows]
