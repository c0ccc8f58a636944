"""Shows how far a run has come: as a bar in a terminal, and elsewhere as a line now and then."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from pdserve.loadgen.client import RunProgress

log = logging.getLogger(__name__)

BAR_SECONDS, LINE_SECONDS = 0.5, 10.0


@contextlib.asynccontextmanager
async def show_progress(tally: RunProgress, total: int) -> AsyncIterator[None]:
    async def show() -> None:
        task = bar.add_task("", total=total)
        while True:
            await asyncio.sleep(BAR_SECONDS if console.is_terminal else LINE_SECONDS)
            state = f"{tally.sent - tally.ended} open, {tally.failed} failed"
            if console.is_terminal:
                bar.update(task, completed=tally.ended, description=state, refresh=True)
            else:
                log.info("%d of %d requests have ended; %s", tally.ended, total, state)

    console, columns = (
        Console(stderr=True),
        (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"),
    )
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True)
    with bar if console.is_terminal else contextlib.nullcontext():
        shower = asyncio.create_task(show())
        try:
            yield
        finally:
            shower.cancel()
