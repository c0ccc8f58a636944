"""One rank's pool, transfers and backends in a process of its own, on a GPU or on the driver's stand-in."""

import asyncio
import dataclasses
import multiprocessing
import queue
import socket
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from pdserve.config import WorkerConfig
from pdserve.doctor.link_probe.server import LinkProbeServer
from pdserve.handover.control.bootstrap import BootstrapServer
from pdserve.handover.data.backend_startup import start_backends
from pdserve.handover.data.links import LinkManager
from pdserve.handover.data.transfers import TransferExecutor
from pdserve.state import pool
from tests.support.gpu import ON_GPU

_end = None


class RemoteEnd(ProcessPoolExecutor):
    def __init__(self):
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.started = self.submit(_prepare)

    def call(self, method, *arguments, **named):
        """A method of `End`."""
        self.started.result(120)
        return self.submit(_call, method, arguments, named).result(120)


def _prepare():
    global _end
    _end = End()
    torch.set_num_threads(1)
    if not ON_GPU:
        from triton.runtime.interpreter import InterpretedFunction

        run, turn = InterpretedFunction.run, threading.Lock()

        def one_at_a_time(*arguments, **named):  # the interpreter's state is global
            with turn:
                return run(*arguments, **named)

        InterpretedFunction.run = one_at_a_time
        pool._tensor_over = lambda region: torch.frombuffer(
            region.wrap(region, region.address, region.nbytes).memory, dtype=torch.uint8
        )


def _call(method, arguments, named):
    return getattr(_end, method)(*arguments, **named)


class End:
    def __init__(self):
        self.answers, self.backends, self.events = queue.Queue(), {}, asyncio.new_event_loop()
        threading.Thread(target=self.events.run_forever, daemon=True).start()

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.events).result()

    def start(self, layout, device, **flags):
        """Its pages hold the same random numbers on any device."""
        for backend in self.backends.values():
            backend.close()
        self.pool = pool.StatePool(layout, buffers=True, device=torch.device(device))
        assert not self.pool.bytes.any()
        # Triton's interpreter can keep a link silent for seconds on a busy machine.
        config = WorkerConfig("prefill", device=torch.device(device).type, heartbeat_timeout=60)
        self.config = dataclasses.replace(config, **flags)
        for index in range(len(layout.components)):
            for layer, pages in enumerate(self.pool.component(index)):
                numbers = torch.randn(pages[-200:].shape, generator=torch.Generator().manual_seed(layer))
                pages[-200:] = (3 * numbers).to(pages.dtype)
        self.settle()
        self.transfers = TransferExecutor(self.pool, self.answers.put)
        self.backends = start_backends(self.config, (), self.pool.region, self.transfers, 0, 1)
        self.links = LinkManager(layout, 0, self.backends, self.answers.put)
        return self.pool.region.pci

    def settle(self):
        if self.pool.bytes.is_cuda:
            torch.cuda.synchronize()

    def open(self, command):
        return self.links.open(command, "127.0.0.1")

    def connect(self, command):
        return self.run(self.links.connect(command))

    def send(self, command, pause=0.0):
        """The answer, and the seconds to it from the last layer."""
        self.transfers.start_write(command, self.links.sessions[0], self.answers.put)
        layer_done, began = self.transfers.take_layer_callback(), time.monotonic()
        for layer in range(1 + max(max(c.layers) for c in self.pool.layout.components)) if layer_done else ():
            time.sleep(pause)
            began = time.monotonic()
            layer_done(layer)
        return self.answers.get(timeout=100), time.monotonic() - began

    def check(self, command):
        began = time.monotonic()
        self.transfers.verify(command, self.links.sessions[0], self.answers.put)
        return self.answers.get(timeout=100), time.monotonic() - began

    def flip(self, layer, page):
        self.pool.component(0)[layer, page, 0, 0, 0].view(torch.uint8)[1] ^= 1
        self.settle()

    def pages(self, component, layers=slice(None), pages=slice(None)):
        return self.pool.component(component).view(torch.uint8)[layers][:, pages].cpu().numpy()

    def drop(self):
        self.links.drop(0)

    def fence(self):
        return self.run(self.links.fence(0))

    def staged(self):
        with self.transfers.staging() as staging:
            return staging.nbytes

    def serve_surveys(self):
        """Start a bootstrap server for the doctor's link probe, and return its port."""
        listener = socket.create_server(("127.0.0.1", 0))
        services = {"/measure": LinkProbeServer(self.config, self).serve}
        self.server = BootstrapServer(None, 30, (), services, (1, 1, 1))
        self.run(self.server.start(listener))
        return listener.getsockname()[1]
