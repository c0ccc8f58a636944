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

from pdserve import machine
from pdserve.errors import StartupError, one_line
from pdserve.kernels.interface import LayerDone, Limits
from pdserve.network import named_host
from pdserve.parallel import world
from pdserve.parallel.group import LostRankError
from pdserve.parallel.shape import Shape
from pdserve.processes import tidy_after_loading
from pdserve.protocol import Fatal, Profile, Start
from pdserve.rank import orders as o
from pdserve.rank.backends import start_backends
from pdserve.rank.links import Links
from pdserve.rank.profiler import Profiler
from pdserve.rank.runner import Runner
from pdserve.rank.share import enter_device, load_share
from pdserve.rank.timeline import Timeline
from pdserve.rank.transfers import Transfers
from pdserve.state.pool import Pool

CAUSE_SECONDS = 1.0
"""When a collective fails, the leader gets this long to learn which rank is gone, and why."""


class Rank:
    def __init__(self, start: Start, number: int, notify: Callable[[o.Notice], None], host: str | None = None) -> None:
        """`host` is the address at which other nodes reach this rank, unless it is on node 0."""
        self._start, self._config, self._number, self._notify, self._host = start, start.config, number, notify, host
        self._events = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._steps: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._label = f"{start.config.name} rank {number}".replace(" ", "-")
        self._profiler = Profiler(self._label)
        self.prepared = False
        threading.Thread(target=self._work, name="steps", daemon=True).start()

    @property
    def staging_bytes(self) -> int:
        if not self.prepared:
            return 0
        with self.transfers.staging() as staging:
            return staging.nbytes

    @property
    def kernel_seconds(self) -> float | None:
        return self._model.decoder.kernels.seconds if self.prepared else None

    def order(self, order: o.Order, answered: o.Answered | None = None) -> None:
        """It never waits, and answers only once it has returned. One caller at a time."""
        match order:
            case o.Work():
                self._steps.put(partial(self._step, order, self.transfers.next_step(), answered))
            case o.Abandon():
                self.transfers.abandon(order.write)
            case o.Keep():
                self._links.keep(order)
            case o.Drop():
                self._links.drop(order.session)
            case _:
                assert answered is not None
                self._ask(order, answered)

    def _ask(self, order: o.Order, answered: o.Answered) -> None:
        match order:
            case o.Send():
                self.transfers.start(order, self._links.partners[order.session], answered)
            case o.Check():
                self.transfers.verify(order, self._links.partners[order.session], answered)
            case o.LoadModel():
                self._steps.put(lambda: answered(self._load(order)))
            case o.Prepare():
                self._steps.put(lambda: answered(self._prepare(order)))
            case Profile():
                self._steps.put(lambda: answered(self._profiler.switch(order.settings)))
            case o.Open() | o.Connect() | o.Fence():
                self._in_background(self._link(order, answered))

    async def _link(self, order: o.Open | o.Connect | o.Fence, answered: o.Answered) -> None:
        match order:
            case o.Open():
                named = named_host(self._config.host, self._config.advertise_host)
                answered(self._links.open(order, named or self._host or order.host))
            case o.Connect():
                answered(await self._links.connect(order))
                await self._links.watch(order.session)
            case o.Fence():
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

    def _load(self, order: o.LoadModel) -> o.Loaded:
        self._device = enter_device(self._config, self._number)
        place = world.enter(self._config, self._number, order.host, order.store_port, self._host or order.host)
        self._model, loaded = load_share(
            self._config, Path(self._start.folder), self._start.model_config, place, self._device
        )
        return loaded

    def _prepare(self, order: o.Prepare) -> o.Done:
        config, shape, hands_over = self._config, Shape.of(self._config), self._config.role != "colocated"
        self.pool = Pool(order.layout, shape.within_replica(self._number), buffers=hands_over, device=self._device)
        if config.commit_pool and self._device.type == "cpu":
            self.pool.bytes[:: mmap.PAGESIZE] = 0
        dump = Path(config.debug_dump_layers, self._label) if config.debug_dump_layers else None
        self._runner = Runner(self._model.decoder, self.pool, Limits(*order.limits), graphs=order.graphs, dump=dump)
        self._timeline = Timeline(self._device)
        self.transfers, self.backends = Transfers(self.pool, self._notify), {}
        if hands_over:
            place = self._number % shape.per_node, shape.per_node
            self.backends = start_backends(config, self._start.keys, self.pool.region, self.transfers, *place)
        self._links = Links(order.layout, self.pool.rank, self.backends, self._notify)
        self._events.call_soon_threadsafe(machine.roam)  # the links' threads start from there
        tidy_after_loading()
        self.prepared = True
        return o.Done()

    def _step(self, work: o.Work, layer_done: LayerDone | None, answered: o.Answered | None) -> None:
        then = self._timeline.then
        with self._profiler.step(work):
            logits = self._runner.launch(work, layer_done and (lambda layer: then(partial(layer_done, layer))))
            drawn = self._runner.draw(work, logits) if answered else None
        if answered and drawn:
            then(lambda: answered(drawn()))
