"""Shows how far the weights have loaded, and stops early if the rest will not fit in memory."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from rich.console import Console
from rich.progress import Progress

from pdserve.errors import StartupError
from pdserve.system import machine

log = logging.getLogger(__name__)


@contextmanager
def load_progress(total_bytes: int, stored_as: str, device: torch.device) -> Iterator[Callable[[int], None]]:
    """Yields a function that is to be told how many bytes each read keeps. `stored_as` names their type or format.

    Free memory is checked all along, since other ranks load into the same memory.
    """
    if device.type == "meta":  # an estimate builds the shapes, and loads nothing
        yield lambda _: None
        return
    loaded_bytes = 0
    shown_percent = 0

    def check_free_memory() -> None:
        needed = total_bytes - loaded_bytes
        free = _free_bytes(device)
        if needed > free:
            more = " more" if loaded_bytes else ""
            where = "" if device.type == "cpu" else f" on {device}"
            raise StartupError(
                f"the weights need {machine.format_bytes(needed)}{more} in {stored_as}, "
                f"but only {machine.format_bytes(free)} of memory is free{where}"
            )

    def on_read(nbytes: int) -> None:
        nonlocal loaded_bytes, shown_percent
        loaded_bytes += nbytes
        percent = min(99, loaded_bytes * 100 // max(1, total_bytes))  # the total is an estimate
        if percent > shown_percent:
            check_free_memory()
            shown_percent = percent
            show(percent)

    check_free_memory()
    with _percent_display() as show:
        yield on_read
        show(100)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return machine.available_memory()
    gpu = torch.get_device_module(device)
    return int(gpu.mem_get_info(device)[0] + gpu.memory_reserved(device) - gpu.memory_allocated(device))


@contextmanager
def _percent_display() -> Iterator[Callable[[int], None]]:
    """Shows percentages: as a bar on a terminal, and as a line for each quarter in a log."""
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("loading weights", total=100)
            yield lambda percent: bar.update(task, completed=percent)
        return
    logged_quarters = {0}

    def show(percent: int) -> None:
        if percent // 25 not in logged_quarters:
            logged_quarters.add(percent // 25)
            log.info("loading weights: %d%%", percent)

    yield show
