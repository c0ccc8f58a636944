"""Carries out writes and verifications on a thread of their own, so that the step loop only signals."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

from pdserve.handover.actions import Session, Verify, Write
from pdserve.handover.plan import packed_plan, plan
from pdserve.state import wire
from pdserve.state.layout import BUFFER_BYTES, pages_for
from pdserve.state.ledger import Ledger
from pdserve.state.pool import Pool
from pdserve.worker.checksums import Checksum, check_parts
from transfer_backends import Link, Pieces

BATCH_BYTES = 256 << 10
"""Layers of a short prompt go out together, since a batch costs about as much as copying this."""

Slice = tuple[range, range]  # layers, and tokens


@dataclass(eq=False)
class _Job:
    write: Write
    link: Link
    layers: tuple[int, ...]
    checksum: Checksum
    signalled: int = 0  # layers passed on by the step loop; all below belongs to the transfer thread
    started: int = 0
    unpacked: deque[Slice] = field(default_factory=deque)  # waiting for a staging buffer
    unresolved: int = 0  # futures of its batches
    cut_short: bool = False
    nbytes: int = 0


class Transfers:
    def __init__(
        self,
        pool: Pool,
        *,
        ledger: Callable[[], AbstractContextManager[Ledger]],
        written: Callable[[Write, int | None, int], None],
        broken: Callable[[Session, str], None],
        checked: Callable[[Verify, bool, int], None],
    ) -> None:
        self._pool, self._memory, self._layout, self._ledger = pool, pool.region.memory, pool.layout, ledger
        self._written, self._broken, self._checked = written, broken, checked
        self._jobs: dict[Write, _Job] = {}
        self._in_step: list[_Job] = []
        self._packing: dict[_Job, None] = {}  # those with slices left, oldest first
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="transfers", daemon=True).start()

    @property
    def awaits_layers(self) -> bool:
        return bool(self._in_step)

    def start(self, write: Write, link: Link) -> None:
        layers = self._layout.components[write.component].layers
        job = self._jobs[write] = _Job(write, link, layers, Checksum(self._memory, len(layers), write.session.verify))
        if write.ready:
            self._tasks.put(partial(self._send, job, len(job.layers)))
        else:
            self._in_step.append(job)

    def layer_done(self, layer: int) -> None:
        for job in self._in_step:
            write, done = job.write, job.signalled
            while done < len(job.layers) and job.layers[done] <= layer:
                done += 1
            layer_bytes = (
                (write.stop - write.start) * self._layout.page_bytes(write.component) // self._layout.page_size
            )
            if done == len(job.layers) or (done - job.signalled) * layer_bytes >= BATCH_BYTES:
                job.signalled = done
                self._tasks.put(partial(self._send, job, done))
        self._in_step = [job for job in self._in_step if job.signalled < len(job.layers)]

    def abandon(self, write: Write) -> None:
        self._tasks.put(partial(self._abandon, write))

    def verify(self, verify: Verify) -> None:
        self._tasks.put(partial(self._verify, verify))

    def release_buffer(self, buffer: int) -> None:
        """From any thread. It goes to the oldest write that waits for one."""
        self._tasks.put(partial(self._release_buffer, buffer))

    def _work(self) -> None:
        while True:
            self._tasks.get()()

    def _send(self, job: _Job, done: int) -> None:
        if job.cut_short:
            return
        write, layers, job.started = job.write, range(job.started, done), done
        if write.session.wire is None:
            self._begin(
                job, layers, plan(write.source, write.destination, write.component, write.start, write.stop, layers)
            )
        else:
            job.unpacked += _slices(
                layers,
                range(write.start, write.stop),
                self._layout.wire_token_bytes(write.component, write.session.wire),
            )
            self._packing[job] = None
            self._pack_waiting()

    def _pack_waiting(self) -> None:
        for job in list(self._packing):
            while job.unpacked and not job.cut_short:
                with self._ledger() as ledger:
                    buffer = ledger.take_buffer(job.write.session)
                if buffer is None:
                    break
                self._pack(job, buffer, *job.unpacked.popleft())
            else:
                del self._packing[job]

    def _pack(self, job: _Job, buffer: int, layers: range, tokens: range) -> None:
        write, size, offset = job.write, self._layout.page_size, self._layout.buffer_offset(buffer)
        assert write.session.wire is not None
        start, stop = tokens.start - write.source.first, tokens.stop - write.source.first
        pages, within = write.source.pages[start // size : pages_for(stop, size)], start % size
        out = self._pool.bytes[
            offset : offset
            + len(layers) * len(tokens) * self._layout.wire_token_bytes(write.component, write.session.wire)
        ]
        wire.pack(
            self._pool, write.component, layers, pages, range(within, within + len(tokens)), write.session.wire, out
        )
        pieces = packed_plan(
            offset, write.destination, write.component, tokens.start, tokens.stop, layers, write.session.wire
        )
        self._begin(job, layers, pieces, buffer)

    def _begin(self, job: _Job, layers: range, pieces: Pieces, buffer: int | None = None) -> None:
        batch = job.link.write(pieces)
        job.unresolved, job.nbytes = job.unresolved + 2, job.nbytes + pieces.nbytes
        job.checksum.add(layers, pieces.source, pieces.length)
        if buffer is not None:
            batch.drained.add_done_callback(lambda _: self.release_buffer(buffer))
        for future in (batch.landed, batch.drained):
            future.add_done_callback(lambda done: self._tasks.put(partial(self._resolved, job, done)))

    def _release_buffer(self, buffer: int) -> None:
        with self._ledger() as ledger:
            ledger.release_buffer(buffer)
        self._pack_waiting()

    def _resolved(self, job: _Job, future: Future[None]) -> None:
        job.unresolved -= 1
        if (error := future.exception()) is not None:
            job.cut_short = True
            self._broken(job.write.session, f"a write failed ({error})")
        self._finish(job)

    def _abandon(self, write: Write) -> None:
        if (job := self._jobs.get(write)) is not None:
            job.cut_short = True
            self._finish(job)

    def _finish(self, job: _Job) -> None:
        if not job.unresolved and (job.cut_short or (job.started == len(job.layers) and not job.unpacked)):
            del self._jobs[job.write]
            self._written(job.write, None if job.cut_short else job.checksum.value, job.nbytes)

    def _verify(self, verify: Verify) -> None:
        intact, nbytes = check_parts(self._memory, verify)
        if intact and verify.session.wire is not None:
            for component in range(len(self._layout.components)):
                wire.unpack(self._pool, component, verify.destination.pages, verify.session.wire)
        self._checked(verify, intact, nbytes)


def _slices(layers: range, tokens: range, token_bytes: int) -> Iterator[Slice]:
    """In plan order, each small enough for a buffer: several whole layers, or a part of one."""
    most_tokens = BUFFER_BYTES // token_bytes
    most_layers = max(1, most_tokens // len(tokens))
    for layer in range(0, len(layers), most_layers):
        for token in range(0, len(tokens), most_tokens):
            yield layers[layer : layer + most_layers], tokens[token : token + most_tokens]
