"""Calls back when a device gets to a point in its work, so that the thread which gives it work never waits."""

import queue
import threading
from collections.abc import Callable

import torch


def record_event(device: torch.device) -> Callable[[], None]:
    """Marks the work that the device has been given so far. The result waits for that work, and raises if it failed."""
    if device.type == "cpu":
        return lambda: None
    wait: Callable[[], None] = torch.get_device_module(device).current_stream(device).record_event().synchronize
    return wait


class DeviceCallbacks:
    """Runs callbacks on a thread of its own as a device makes progress. On a CPU they run at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        if device.type != "cpu":
            threading.Thread(target=self._run_callbacks, name="device-events", daemon=True).start()

    def when_done(self, callback: Callable[[], None]) -> None:
        """Calls back once all that has been launched so far is done. Callbacks come in order."""
        if self._device.type == "cpu":
            callback()
        else:
            self._calls.put(record_event(self._device))
            self._calls.put(callback)

    def _run_callbacks(self) -> None:
        torch.get_device_module(self._device).set_device(self._device)
        while True:
            self._calls.get()()
