"""Faults inside an engine process, switched by files in the folder FAULTS. The backends under them are the real ones.

`hold`: a link's thread stalls between taking a batch and moving it, and leaves `holding`.
`flip`: one byte of the next batch lands wrong.
`no-quarantine`, at start-up: granted pages are freed as soon as their request ends.
`slow`: each step takes this many seconds more.
`poison`: a step with this token kills the engine.
`withhold`: zeros cross in place of the component that it names.
Pools start full of NaN. Each batch's size is added to `batches`.
"""

import contextlib
import os
import sys
import time
from pathlib import Path


def with_faults(send, folder):
    def faulty(link, pieces, batch):
        if pieces.nbytes:
            with (folder / "batches").open("a") as file:
                print(pieces.nbytes, file=file)
            while (folder / "hold").exists():
                (folder / "holding").touch()
                time.sleep(0.01)
            if (folder / "flip").exists():
                (folder / "flip").unlink()
                send(link, pieces, type(batch)())
                region = link._ends.region if hasattr(link, "_ends") else link._region
                memory, start = region.memory if region.kind == "cpu" else cuda.read(region), int(pieces.source[0])
                other = next(at for at in range(start, len(memory)) if memory[at] != memory[start])
                pieces = pieces.of((other, int(pieces.destination[0]), 1))
        send(link, pieces, batch)

    return faulty


def withholding(begin, file):
    def faulty(transfers, path_write, layers, pieces, *rest):
        pool = transfers.pool
        if file.exists() and file.read_text() == pool.layout.components[path_write.path.component].state.name:
            pieces = pieces._replace(source=pieces.source * 0 + pool.layout.staging_buffer_offset(pool.rank, 0))
        begin(transfers, path_write, layers, pieces, *rest)

    return faulty


def disturbed(step, folder):
    def faulty(rank, step_input, *rest):
        with contextlib.suppress(FileNotFoundError, ValueError):
            time.sleep(float((folder / "slow").read_text()))
        with contextlib.suppress(FileNotFoundError):
            if int((folder / "poison").read_text()) in step_input.input_ids:
                os._exit(1)
        step(rank, step_input, *rest)

    return faulty


def dirty(create):
    def faulty(pool, layout, rank, **rest):
        create(pool, layout, rank, **rest)
        pool.bytes[: layout.nbytes(rank)] = 0xFF

    return faulty


if "FAULTS" in os.environ and "pdserve.engine" in sys.orig_argv:
    from pdserve.handover.data.transfers import TransferExecutor
    from pdserve.runner.rank import Rank
    from pdserve.state.ledger import Ledger
    from pdserve.state.pool import StatePool
    from transfer_backends import cuda, tcp
    from transfer_backends.engines.base import _EngineLink
    from transfer_backends.sockets.links import MappedLink

    StatePool.__init__ = dirty(StatePool.__init__)
    Rank._step = disturbed(Rank._step, Path(os.environ["FAULTS"]))
    TransferExecutor._begin = withholding(TransferExecutor._begin, Path(os.environ["FAULTS"], "withhold"))
    for kind in (MappedLink, tcp._TcpLink, _EngineLink):
        kind._send = with_faults(kind._send, Path(os.environ["FAULTS"]))
    if Path(os.environ["FAULTS"], "no-quarantine").exists():
        Ledger.quarantine = Ledger.lift_quarantine = lambda *_: None
