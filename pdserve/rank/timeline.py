"""Calls back when a device gets to a point in its work, so that the thread which gives it work never waits."""

import queue
import threading
from collections.abc import Callable
from typing import Any

import torch


class Timeline:
    def __init__(self, device: torch.device) -> None:
        self._gpu = None if device.type == "cpu" else torch.get_device_module(device)
        self._marks: queue.SimpleQueue[tuple[Any, Callable[[], None]]] = queue.SimpleQueue()
        if self._gpu is not None:
            threading.Thread(target=self._follow, args=(self._gpu, device), name="timeline", daemon=True).start()

    def then(self, callback: Callable[[], None]) -> None:
        """Once all that has been launched so far is done. Callbacks come in order."""
        if self._gpu is None:
            callback()
        else:
            self._marks.put((self._gpu.current_stream().record_event(), callback))

    def _follow(self, gpu: Any, device: torch.device) -> None:
        gpu.set_device(device)
        while True:
            event, callback = self._marks.get()
            event.synchronize()
            callback()
