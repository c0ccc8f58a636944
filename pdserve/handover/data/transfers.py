"""Carries out one rank's writes and verifications on a thread of their own, so that the forward pass only signals.

A write that the next step computes is sent layer by layer: the step reports each finished layer, and this thread sends
those while the later ones are computed. State that crosses in another type is first packed into a staging buffer.
Otherwise the backend copies straight from pool to pool.
"""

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
from typing import NamedTuple

import torch

from pdserve.handover.data import wire
from pdserve.handover.data.checksums import Checksum, verify_ranges
from pdserve.handover.data.commands import LinkBroken, StartWrite, TransferResult, VerifyChecksums
from pdserve.handover.data.links import SessionLinks
from pdserve.handover.data.plan import TransferPlan
from pdserve.handover.data.streams import TransferStream, warm_up
from pdserve.handover.protocol.messages import LandedRange
from pdserve.handover.protocol.rank_paths import RankPath
from pdserve.kernels.interface import LayerDone
from pdserve.state.layout import STAGING_BUFFER_BYTES
from pdserve.state.ledger import StagingLedger
from pdserve.state.pool import StatePool
from pdserve.system import machine
from transfer_backends import Link, Pieces

MIN_BATCH_BYTES = 256 << 10
"""The layers of a short prompt go out together, since a batch costs about as much as copying this."""

MIN_BATCH_DIVISOR = 3
"""A batch has at least a third of the layers that are left. Few batches then hide a link that needs 2/3 of a step."""

TaskQueue = queue.SimpleQueue[Callable[[], None] | None]
OnResult = Callable[[TransferResult], None]


class _Slice(NamedTuple):
    """A part of a write that fits in one staging buffer."""

    layers: range
    rows: range  # of each of those layers


@dataclass(eq=False)
class _Write:
    """This rank's part of a StartWrite, until it has drained."""

    command: StartWrite
    session: SessionLinks
    on_result: OnResult
    path_writes: list["_PathWrite"] = field(default_factory=list)
    num_pending_futures: int = 0  # each batch has two: landed and drained
    is_cut_short: bool = False  # it was abandoned, or a batch has failed
    nbytes: int = 0
    seconds_in_flight: float = 0.0  # for which some batch was in flight
    timed_until: float = 0.0  # the time up to which that has been counted


@dataclass(eq=False)
class _PathWrite:
    """The part of a write that takes one rank path."""

    write: _Write
    path: RankPath
    link: Link
    model_layers: tuple[int, ...]  # the path's layers, as the model numbers them
    bytes_per_layer: int
    checksum: Checksum
    num_signalled_layers: int = 0  # that the step has passed on. All the fields below belong to the transfer thread.
    num_started_layers: int = 0
    plan: TransferPlan | None = None
    slices_to_pack: deque[_Slice] = field(default_factory=deque)  # they wait for a staging buffer

    @property
    def is_all_started(self) -> bool:
        return self.num_started_layers == len(self.model_layers) and not self.slices_to_pack


class TransferExecutor:
    """The transfer thread of one rank. Its public methods queue work for that thread, and never wait for a peer."""

    def __init__(self, pool: StatePool, on_broken: Callable[[LinkBroken], None]) -> None:
        self.pool = pool
        self._layout = pool.layout
        self._on_broken = on_broken
        self._stream = TransferStream(pool.device)
        self._staging = StagingLedger()
        self._staging_lock = threading.Lock()
        self._writes: dict[int, _Write] = {}  # by id
        self._awaiting_step: list[_PathWrite] = []
        self._awaiting_buffers: dict[_PathWrite, None] = {}  # those with slices to pack, oldest first

        # The thread has no reference to this object, and ends when it is collected.
        self._tasks: TaskQueue = queue.SimpleQueue()
        threading.Thread(target=_run_tasks, args=(self._tasks, self._stream), name="transfers", daemon=True).start()
        weakref.finalize(self, self._tasks.put, None)

    def warm_up(self) -> None:
        """Compile the transfer kernels, so that no request waits for that."""
        with self._stream.current():
            warm_up(self.pool)

    # The leader's commands.

    def start_write(self, command: StartWrite, session: SessionLinks, on_result: OnResult) -> None:
        """Start a write at once if its source is computed, and otherwise leave it for the next step to signal."""
        write = _Write(command, session, on_result)
        self._writes[command.write_id] = write
        for path in session.paths:
            if self._layout.components[path.component].state.cache_group is command.source.cache_group:
                write.path_writes.append(self._path_write(write, path))
        if command.already_computed or not write.path_writes:
            self._tasks.put(partial(self._send_all_layers, write))
        else:
            self._awaiting_step += write.path_writes

    def abandon(self, write_id: int) -> None:
        """Start no further batch of a write."""
        self._tasks.put(partial(self._abandon, write_id))

    def verify(self, command: VerifyChecksums, session: SessionLinks, on_result: OnResult) -> None:
        """Compare checksums, and after the last comparison unpack what has crossed in another type."""
        self._tasks.put(lambda: on_result(self._verify(command, session)))

    def _path_write(self, write: _Write, path: RankPath) -> _PathWrite:
        source = write.command.source
        shard = self.pool.shards[path.component]
        component_layers = self._layout.components[path.component].layers
        return _PathWrite(
            write=write,
            path=path,
            link=write.session.links[path.receiver],
            model_layers=tuple(component_layers[index] for index in path.layers),
            bytes_per_layer=(source.stop - source.start) * len(path.heads) * shard.sides * shard.row_bytes,
            checksum=Checksum.create(self.pool, len(path.layers), write.session.terms),
        )

    # The forward pass.

    def take_layer_callback(self) -> LayerDone | None:
        """The function that the next step must call after each layer, if any write waits for that step."""
        path_writes = self._awaiting_step
        self._awaiting_step = []
        return partial(self._layer_done, path_writes) if path_writes else None

    def _layer_done(self, path_writes: list[_PathWrite], layer: int) -> None:
        """Pass the finished layers on to the transfer thread, once they are worth a batch."""
        for path_write in path_writes:
            num_done = bisect_right(path_write.model_layers, layer)
            num_new = num_done - path_write.num_signalled_layers
            if not num_new:
                continue
            num_unsignalled = len(path_write.model_layers) - path_write.num_signalled_layers
            is_large = num_new * path_write.bytes_per_layer >= MIN_BATCH_BYTES
            if num_new == num_unsignalled or (is_large and num_new * MIN_BATCH_DIVISOR >= num_unsignalled):
                path_write.num_signalled_layers = num_done
                self._tasks.put(partial(self._send_layers, path_write, num_done))

    # Staging buffers, from any thread.

    @contextmanager
    def staging(self) -> Iterator[StagingLedger]:
        """The staging ledger, under its lock."""
        with self._staging_lock:
            yield self._staging

    def fill_buffer(self, buffer: int, content: bytes) -> int:
        """Copy bytes into a staging buffer that the caller holds, and return its offset in the pool."""
        offset = self._layout.staging_buffer_offset(self.pool.rank, buffer)
        with self._stream.current():
            self.pool.bytes[offset : offset + len(content)] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
            self._stream.synchronize()
        return offset

    def release_buffer(self, buffer: int) -> None:
        """Give a staging buffer back. It goes to the oldest write that waits for one."""
        self._tasks.put(partial(self._release_buffer, buffer))

    # All the rest runs on the transfer thread.

    def _send_all_layers(self, write: _Write) -> None:
        for path_write in write.path_writes:
            self._send_layers(path_write, len(path_write.model_layers))
        self._finish_if_drained(write)

    def _send_layers(self, path_write: _PathWrite, stop: int) -> None:
        """Send a path's layers up to `stop`, from where the last call left off."""
        write = path_write.write
        if write.is_cut_short:
            return
        command = write.command
        layers = range(path_write.num_started_layers, stop)
        path_write.num_started_layers = stop
        if path_write.plan is None:
            path_write.plan = TransferPlan(
                path_write.path, self._layout, write.session.peer_layout, command.source, command.destination
            )
        plan = path_write.plan

        wire_dtype = self._wire_dtype(path_write)
        if wire_dtype is None:
            for batch_layers in plan.batches(layers):
                self._begin(path_write, batch_layers, plan.pieces(batch_layers))
        else:
            packed_row_bytes = self.pool.shards[path_write.path.component].wire_row_bytes(wire_dtype)
            path_write.slices_to_pack += _buffer_slices(layers, range(plan.rows_per_layer), packed_row_bytes)
            self._awaiting_buffers[path_write] = None
            self._pack_waiting_slices()

    def _wire_dtype(self, path_write: _PathWrite) -> str | None:
        spec = self._layout.components[path_write.path.component].state
        return path_write.write.session.terms.wire_dtype_of(spec)

    def _pack_waiting_slices(self) -> None:
        """Pack and send as many slices as there are staging buffers for, oldest write first."""
        for path_write in list(self._awaiting_buffers):
            write = path_write.write
            while path_write.slices_to_pack and not write.is_cut_short:
                with self.staging() as staging:
                    buffer = staging.take_buffer(write.session)
                if buffer is None:
                    break
                self._pack_and_send(path_write, path_write.slices_to_pack.popleft(), buffer)
            if not path_write.slices_to_pack or write.is_cut_short:
                del self._awaiting_buffers[path_write]

    def _pack_and_send(self, path_write: _PathWrite, part: _Slice, buffer: int) -> None:
        plan = path_write.plan
        wire_dtype = self._wire_dtype(path_write)
        assert plan is not None and wire_dtype is not None
        offset = self._layout.staging_buffer_offset(self.pool.rank, buffer)
        pieces = plan.packed_pieces(offset, part.layers, part.rows, wire_dtype)
        row_indexes = torch.from_numpy(plan.source_rows(part.layers, part.rows))
        packed = self.pool.bytes[offset : offset + pieces.nbytes]
        wire.pack(self.pool, path_write.path.component, row_indexes, wire_dtype, packed)
        self._stream.synchronize()  # backends read the buffer from other streams and devices
        self._begin(path_write, part.layers, pieces, buffer)

    def _begin(self, path_write: _PathWrite, layers: range, pieces: Pieces, buffer: int | None = None) -> None:
        """Give one batch to the link, and take its checksum while it is on the wire. It may come from a `buffer`."""
        write = path_write.write
        began = time.monotonic()
        batch = path_write.link.write(pieces)
        write.num_pending_futures += 2
        write.nbytes += pieces.nbytes
        path_write.checksum.add(layers, pieces.source, pieces.length)

        def on_done(future: Future[None]) -> None:  # on the backend's thread
            self._tasks.put(partial(self._on_future_done, write, future, began, time.monotonic()))

        if buffer is not None:
            batch.drained.add_done_callback(lambda _: self.release_buffer(buffer))
        batch.landed.add_done_callback(on_done)
        batch.drained.add_done_callback(on_done)

    def _release_buffer(self, buffer: int) -> None:
        with self.staging() as staging:
            staging.release_buffer(buffer)
        self._pack_waiting_slices()

    def _on_future_done(self, write: _Write, future: Future[None], began: float, ended: float) -> None:
        """A batch has landed, failed or drained."""
        write.num_pending_futures -= 1
        # Batches overlap, so only the time that has not been counted yet is added.
        write.seconds_in_flight += max(0.0, ended - max(began, write.timed_until))
        write.timed_until = max(write.timed_until, ended)
        error = future.exception()
        if error is not None:
            write.is_cut_short = True
            self._on_broken(LinkBroken(write.command.session, f"a write failed ({error})"))
        self._finish_if_drained(write)

    def _abandon(self, write_id: int) -> None:
        write = self._writes.get(write_id)
        if write is not None:
            write.is_cut_short = True
            self._finish_if_drained(write)

    def _finish_if_drained(self, write: _Write) -> None:
        """Report a write's result, once it has no batch in flight and none to come."""
        if write.num_pending_futures:
            return
        if not write.is_cut_short and not all(path_write.is_all_started for path_write in write.path_writes):
            return
        del self._writes[write.command.write_id]
        source = write.command.source
        ranges = [
            LandedRange(*path_write.path.key, source.start, source.stop, path_write.checksum.value)
            for path_write in write.path_writes
        ]
        write.on_result(TransferResult(not write.is_cut_short, write.nbytes, ranges, write.seconds_in_flight))

    def _verify(self, command: VerifyChecksums, session: SessionLinks) -> TransferResult:
        result = verify_ranges(self.pool, session.peer_layout, session.terms, command)
        if command.last and result.intact:
            granted_pages = {extent.cache_group: extent.pages for extent in command.granted}
            for index, component in enumerate(self._layout.components):
                pages = granted_pages.get(component.state.cache_group)
                wire_dtype = session.terms.wire_dtype_of(component.state)
                if pages and wire_dtype is not None:
                    wire.unpack(self.pool, index, pages, wire_dtype)
        self._stream.synchronize()
        return result


def _run_tasks(tasks: TaskQueue, stream: TransferStream) -> None:
    """The body of the transfer thread."""
    machine.unpin_thread()
    with stream.current():
        while (task := tasks.get()) is not None:
            task()
            del task  # it would keep its pool alive


def _buffer_slices(layers: range, rows: range, packed_row_bytes: int) -> Iterator[_Slice]:
    """Cut layers into slices that fit in a staging buffer, in plan order: several whole layers, or a part of one."""
    rows_per_slice = STAGING_BUFFER_BYTES // packed_row_bytes
    layers_per_slice = max(1, rows_per_slice // len(rows))
    for layer in range(0, len(layers), layers_per_slice):
        for row in range(0, len(rows), rows_per_slice):
            yield _Slice(layers[layer : layer + layers_per_slice], rows[row : row + rows_per_slice])
