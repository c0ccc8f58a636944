"""Shows how far a run has come: as a bar in a terminal, and elsewhere as a line now and then."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from pdserve.loadgen.client import RunProgress

log = logging.getLogger(__name__)

BAR_SECONDS = 0.5
LINE_SECONDS = 10.0


@contextlib.asynccontextmanager
async def show_progress(progress: RunProgress, total: int) -> AsyncIterator[None]:
    async def show() -> None:
        task = bar.add_task("", total=total)
        while True:
            await asyncio.sleep(BAR_SECONDS if console.is_terminal else LINE_SECONDS)
            state = f"{progress.sent - progress.ended} open, {progress.failed} failed"
            if console.is_terminal:
                bar.update(task, completed=progress.ended, description=state, refresh=True)
            else:
                log.info("%d of %d requests have ended; %s", progress.ended, total, state)

    console = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True)
    with bar if console.is_terminal else contextlib.nullcontext():
        updating = asyncio.create_task(show())
        try:
            yield
        finally:
            updating.cancel()
