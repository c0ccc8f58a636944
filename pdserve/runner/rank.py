"""One rank. It decides nothing: it carries out orders, and answers from whichever thread finishes them."""

import asyncio
import mmap
import queue
import threading
import time
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pdserve.errors import StartupError, one_line
from pdserve.handover.data.backend_startup import start_backends
from pdserve.handover.data.links import LinkManager
from pdserve.handover.data.transfers import TransferExecutor
from pdserve.ipc.messages import Fatal, SetProfiler, StartEngine
from pdserve.kernels.interface import BatchLimits, LayerDone
from pdserve.parallel import distributed
from pdserve.parallel.group import LostRankError
from pdserve.parallel.topology import Topology
from pdserve.runner import commands as o
from pdserve.runner.device_events import DeviceCallbacks
from pdserve.runner.load import load_shard, set_device
from pdserve.runner.model_runner import ModelRunner
from pdserve.runner.profiler import StepProfiler
from pdserve.state.pool import StatePool
from pdserve.system import machine
from pdserve.system.network import advertised_host
from pdserve.system.processes import trim_and_freeze_heap

CAUSE_SECONDS = 1.0
"""When a collective fails, the leader gets this long to learn which rank is gone, and why."""


class Rank:
    def __init__(
        self, start: StartEngine, number: int, notify: Callable[[o.RankNotice], None], host: str | None = None
    ) -> None:
        """`host` is the address at which other nodes reach this rank, unless it is on node 0."""
        self._start, self._config, self._number, self._notify, self._host = start, start.config, number, notify, host
        self._events = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._steps: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._label = f"{start.config.name} rank {number}".replace(" ", "-")
        self._profiler = StepProfiler(self._label)
        self.ready = False
        threading.Thread(target=self._work, name="steps", daemon=True).start()

    @property
    def staging_bytes(self) -> int:
        if not self.ready:
            return 0
        with self.transfers.staging() as staging:
            return staging.nbytes

    @property
    def kernel_seconds(self) -> float | None:
        return self._model.decoder.kernels.kernel_seconds if self.ready else None

    def submit(self, order: o.RankCommand, answered: o.ReplyCallback | None = None) -> None:
        """It never waits, and answers only once it has returned. One caller at a time."""
        match order:
            case o.StepInput():
                self._steps.put(partial(self._step, order, self.transfers.take_layer_callback(), answered))
            case o.AbandonWrite():
                self.transfers.abandon(order.write_id)
            case o.KeepInlets():
                self._links.keep(order)
            case o.DropLinks():
                self._links.drop(order.session)
            case _:
                assert answered is not None
                self._ask(order, answered)

    def _ask(self, order: o.RankCommand, answered: o.ReplyCallback) -> None:
        match order:
            case o.StartWrite():
                self.transfers.start_write(order, self._links.sessions[order.session], answered)
            case o.VerifyChecksums():
                self.transfers.verify(order, self._links.sessions[order.session], answered)
            case o.LoadModel():
                self._steps.put(lambda: answered(self._load(order)))
            case o.InitCache():
                self._steps.put(lambda: answered(self._prepare(order)))
            case SetProfiler():
                self._steps.put(lambda: answered(self._profiler.switch(order.settings)))
            case o.OpenInlets() | o.ConnectLinks() | o.FenceSession():
                self._in_background(self._link(order, answered))

    async def _link(self, order: o.OpenInlets | o.ConnectLinks | o.FenceSession, answered: o.ReplyCallback) -> None:
        match order:
            case o.OpenInlets():
                named = advertised_host(self._config.host, self._config.advertise_host)
                answered(self._links.open(order, named or self._host or order.host))
            case o.ConnectLinks():
                answered(await self._links.connect(order))
                await self._links.watch(order.session)
            case o.FenceSession():
                answered(await self._links.fence(order.session))

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := self._events.create_task(work))
        task.add_done_callback(self._tasks.remove)
        task.add_done_callback(asyncio.Task.result)  # a bug must surface

    def _work(self) -> None:
        try:
            while True:
                self._steps.get()()
        except StartupError as error:
            self._notify(Fatal(str(error)))
        except torch.OutOfMemoryError as error:
            way_out = "Lower --mem-fraction-static or --chunked-prefill-size, or raise --tp-size."
            self._notify(Fatal(f"rank {self._number} is out of memory: {one_line(error)} {way_out}"))
        except LostRankError as error:
            time.sleep(CAUSE_SECONDS)
            self._notify(Fatal(f"rank {self._number} has lost another rank: {error}"))

    def _load(self, order: o.LoadModel) -> o.ShardInfo:
        self._device = set_device(self._config, self._number)
        place = distributed.init_distributed(
            self._config, self._number, order.host, order.store_port, self._host or order.host
        )
        self._model, loaded = load_shard(
            self._config, Path(self._start.folder), self._start.model_config, place, self._device
        )
        return loaded

    def _prepare(self, order: o.InitCache) -> o.TransferResult:
        config, shape, hands_over = self._config, Topology.from_config(self._config), self._config.role != "colocated"
        self.pool = StatePool(
            order.layout, shape.rank_in_replica(self._number), buffers=hands_over, device=self._device
        )
        if config.commit_pool and self._device.type == "cpu":
            self.pool.bytes[:: mmap.PAGESIZE] = 0
        dump = Path(config.debug_dump_layers, self._label) if config.debug_dump_layers else None
        self._runner = ModelRunner(
            self._model.decoder, self.pool, BatchLimits(*order.limits), graphs=order.use_cuda_graphs, dump=dump
        )
        self._timeline = DeviceCallbacks(self._device)
        self.transfers, self.backends = TransferExecutor(self.pool, self._notify), {}
        if hands_over:
            place = self._number % shape.ranks_per_node, shape.ranks_per_node
            self.backends = start_backends(config, self._start.keys, self.pool.region, self.transfers, *place)
        self._links = LinkManager(order.layout, self.pool.rank, self.backends, self._notify)
        self._events.call_soon_threadsafe(machine.unpin_thread)  # the links' threads start from there
        trim_and_freeze_heap()
        self.ready = True
        return o.TransferResult()

    def _step(self, work: o.StepInput, layer_done: LayerDone | None, answered: o.ReplyCallback | None) -> None:
        then = self._timeline.when_done
        with self._profiler.step(work):
            logits = self._runner.forward(work, layer_done and (lambda layer: then(partial(layer_done, layer))))
            drawn = self._runner.sample(work, logits) if answered else None
        if answered and drawn:
            then(lambda: answered(drawn()))
