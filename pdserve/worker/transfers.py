"""Carries out writes and verifications on a thread of their own, so that the step loop only signals."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import xxhash
from numpy.typing import NDArray

from pdserve.handover.actions import Placement, Session, Verify, Write
from pdserve.handover.plan import plan
from pdserve.state.layout import Layout, pages_for
from transfer_backends import Link, Region

BATCH_BYTES = 256 << 10
"""Layers of a short prompt go out together, since a batch costs about as much as copying this."""


@dataclass(eq=False)
class _Job:
    write: Write
    link: Link
    layers: tuple[int, ...]
    signalled: int = 0  # layers passed on by the step loop; all below belongs to the transfer thread
    started: int = 0
    unresolved: int = 0  # futures of its batches
    cut_short: bool = False
    nbytes: int = 0
    checksum: xxhash.xxh3_64 = field(default_factory=xxhash.xxh3_64)


class Transfers:
    def __init__(
        self,
        region: Region,
        layout: Layout,
        *,
        written: Callable[[Write, int | None, int], None],
        broken: Callable[[Session, str], None],
        checked: Callable[[Verify, bool, int], None],
    ) -> None:
        self._memory, self._layout = region.memory, layout
        self._written, self._broken, self._checked = written, broken, checked
        self._jobs: dict[Write, _Job] = {}
        self._in_step: list[_Job] = []
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="transfers", daemon=True).start()

    @property
    def awaits_layers(self) -> bool:
        return bool(self._in_step)

    def start(self, write: Write, link: Link) -> None:
        job = self._jobs[write] = _Job(write, link, self._layout.components[write.component].layers)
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

    def _work(self) -> None:
        while True:
            self._tasks.get()()

    def _send(self, job: _Job, layers: int) -> None:
        if job.cut_short:
            return
        write = job.write
        pieces = plan(
            write.source, write.destination, write.component, write.start, write.stop, range(job.started, layers)
        )
        batch = job.link.write(pieces)
        job.started, job.unresolved, job.nbytes = layers, job.unresolved + 2, job.nbytes + pieces.nbytes
        self._hash(job.checksum, pieces.source, pieces.length)
        for future in (batch.landed, batch.drained):
            future.add_done_callback(lambda done: self._tasks.put(partial(self._resolved, job, done)))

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
        if not job.unresolved and (job.cut_short or job.started == len(job.layers)):
            del self._jobs[job.write]
            self._written(job.write, None if job.cut_short else job.checksum.intdigest(), job.nbytes)

    def _verify(self, verify: Verify) -> None:
        intact, nbytes, theirs = True, 0, verify.session.layout
        for part in verify.parts:
            # Plan order needs the sender's page size, but not its page numbers.
            source = Placement(theirs, list(range(pages_for(part.stop, theirs.page_size))))
            layers = range(len(self._layout.components[part.component].layers))
            pieces = plan(source, verify.destination, part.component, part.start, part.stop, layers)
            checksum = xxhash.xxh3_64()
            self._hash(checksum, pieces.destination, pieces.length)
            intact, nbytes = intact and checksum.intdigest() == part.checksum, nbytes + pieces.nbytes
        self._checked(verify, intact, nbytes)

    def _hash(self, checksum: xxhash.xxh3_64, offsets: NDArray[np.int64], lengths: NDArray[np.int64]) -> None:
        for start, stop in zip(offsets.tolist(), (offsets + lengths).tolist(), strict=True):
            checksum.update(self._memory[start:stop])
