"""One rank. It decides nothing: it carries out commands, and replies from whichever thread finishes them."""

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
from pdserve.handover.data.commands import (
    AbandonWrite,
    ConnectLinks,
    DropLinks,
    FenceSession,
    KeepInlets,
    OpenInlets,
    StartWrite,
    VerifyChecksums,
)
from pdserve.handover.data.links import LinkManager
from pdserve.handover.data.transfers import TransferExecutor
from pdserve.ipc.messages import Fatal, SetProfiler, StartEngine
from pdserve.kernels.interface import BatchLimits, LayerDone
from pdserve.layers.decoder import Decoder
from pdserve.models.loading.fp8_cache import fp8_scales
from pdserve.parallel import distributed
from pdserve.parallel.group import LostRankError
from pdserve.runner.commands import (
    CacheReady,
    ForgetSequences,
    InitCache,
    LoadModel,
    RankCommand,
    RankNotice,
    ReplyCallback,
    ShardInfo,
)
from pdserve.runner.device_events import DeviceCallbacks
from pdserve.runner.load import load_shard, set_device
from pdserve.runner.model_runner import ModelRunner
from pdserve.runner.profiler import StepProfiler
from pdserve.runner.step_input import StepInput
from pdserve.state.pool import StatePool
from pdserve.system import machine
from pdserve.system.network import advertised_host
from pdserve.system.processes import trim_and_freeze_heap
from pdserve.system.topology import Topology

CAUSE_SECONDS = 1.0
"""When a collective fails, the leader gets this long to learn which rank is gone, and why."""


class Rank:
    """A shard of the model and of the pool, on one device. It is what vLLM calls a worker.

    Commands that touch the model run in order on its step thread. Writes and checksums run on the transfer executor's
    thread, and links are set up on the event loop.
    """

    def __init__(
        self, start: StartEngine, rank: int, notify: Callable[[RankNotice], None], host: str | None = None
    ) -> None:
        """`host` is the address at which other nodes reach this rank, unless it is on node 0."""
        self._start = start
        self._config = start.config
        self._rank = rank
        self._notify = notify
        self._host = host
        self._event_loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._step_queue: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._label = f"{start.config.name} rank {rank}".replace(" ", "-")  # for file names
        self._profiler = StepProfiler(self._label)
        self.ready = False  # it has its model and its pool
        threading.Thread(target=self._run_step_thread, name="steps", daemon=True).start()

    @property
    def staging_bytes(self) -> int:
        if not self.ready:
            return 0
        with self.transfers.staging() as staging:
            return staging.nbytes

    @property
    def kernel_seconds(self) -> float | None:
        return self._model.decoder.kernels.kernel_seconds if self.ready else None

    def submit(self, command: RankCommand, on_reply: ReplyCallback | None = None) -> None:
        """Starts a command. It never waits, and never calls `on_reply` on the caller's stack. One caller at a time."""
        match command:
            case StepInput():
                self._step_queue.put(partial(self._step, command, self.transfers.take_layer_callback(), on_reply))
            case ForgetSequences():
                self._step_queue.put(partial(self._runner.forget, command.seq_ids))
            case AbandonWrite():
                self.transfers.abandon(command.write_id)
            case KeepInlets():
                self._links.keep(command)
            case DropLinks():
                self._links.drop(command.session)
            case _:
                assert on_reply is not None
                self._submit_rpc(command, on_reply)

    def _step(self, step: StepInput, layer_done: LayerDone | None, on_reply: ReplyCallback | None) -> None:
        """Launches a step. Only the rank that samples replies. Callbacks wait for the device."""
        when_done = self._device_callbacks.when_done
        after_layer = None if layer_done is None else lambda layer: when_done(partial(layer_done, layer))
        with self._profiler.step(step):
            read_output = self._runner.execute(step, after_layer)
        if on_reply is not None:
            when_done(lambda: on_reply(read_output()))

    def _submit_rpc(self, command: RankCommand, on_reply: ReplyCallback) -> None:
        """Starts a command that always has a reply."""
        match command:
            case StartWrite():
                self.transfers.start_write(command, self._links.sessions[command.session], on_reply)
            case VerifyChecksums():
                self.transfers.verify(command, self._links.sessions[command.session], on_reply)
            case LoadModel():
                self._step_queue.put(lambda: on_reply(self._load_model(command)))
            case InitCache():
                self._step_queue.put(lambda: on_reply(self._init_cache(command)))
            case SetProfiler():
                self._step_queue.put(lambda: on_reply(self._profiler.switch(command.settings)))
            case OpenInlets() | ConnectLinks() | FenceSession():
                self._run_in_background(self._manage_links(command, on_reply))

    async def _manage_links(self, command: OpenInlets | ConnectLinks | FenceSession, on_reply: ReplyCallback) -> None:
        match command:
            case OpenInlets():
                advertised = advertised_host(self._config.host, self._config.advertise_host)
                on_reply(self._links.open(command, advertised or self._host or command.host))
            case ConnectLinks():
                on_reply(await self._links.connect(command))
                await self._links.watch(command.session)
            case FenceSession():
                on_reply(await self._links.fence(command.session))

    def _run_in_background(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = self._event_loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)
        task.add_done_callback(asyncio.Task.result)  # a bug must surface

    def _run_step_thread(self) -> None:
        """Runs queued commands for ever. An error that has a known cause ends the worker with a message."""
        try:
            while True:
                self._step_queue.get()()
        except StartupError as error:
            self._notify(Fatal(str(error)))
        except torch.OutOfMemoryError as error:
            way_out = "Lower --mem-fraction-static or --chunked-prefill-size, or raise --tp-size."
            self._notify(Fatal(f"rank {self._rank} is out of memory: {one_line(error)} {way_out}"))
        except LostRankError as error:
            time.sleep(CAUSE_SECONDS)
            self._notify(Fatal(f"rank {self._rank} has lost another rank: {error}"))

    def _load_model(self, command: LoadModel) -> ShardInfo:
        self._device = set_device(self._config, self._rank)
        own_host = self._host or command.host
        parallel = distributed.init_distributed(self._config, self._rank, command.host, command.store_port, own_host)
        folder = Path(self._start.folder)
        self._model, self._drafter, shard_info = load_shard(
            self._config, folder, self._start.model_config, self._start.draft_files, parallel, self._device
        )
        return shard_info

    def _init_cache(self, command: InitCache) -> CacheReady:
        """Allocates the pool, and makes all that works on it: the model runner, and what hand-overs need."""
        config = self._config
        topology = Topology.from_config(config)
        hands_over = config.role != "colocated"
        rank_in_replica = topology.rank_in_replica(self._rank)
        decoder = self._model.decoder
        scales = fp8_scales(decoder) if isinstance(decoder, Decoder) else None
        self.pool = StatePool(
            command.layout,
            rank_in_replica,
            buffers=hands_over,
            private=not hands_over,
            device=self._device,
            fp8_scales=scales,
        )
        if config.commit_pool and self._device.type == "cpu":
            self.pool.bytes[:: mmap.PAGESIZE] = 0  # touches every page of memory

        self._runner = ModelRunner(
            decoder,
            self.pool,
            BatchLimits(**command.limits),
            drafter=self._drafter,
            use_cuda_graphs=command.use_cuda_graphs,
            dump_path=Path(config.debug_dump_layers, self._label) if config.debug_dump_layers else None,
        )
        self._device_callbacks = DeviceCallbacks(self._device)

        self.transfers = TransferExecutor(self.pool, self._notify)
        self.backends = {}
        if hands_over:
            local_rank = self._rank % topology.ranks_per_node
            self.backends = start_backends(
                config, self._start.keys, self.pool.region, self.transfers, local_rank, topology.ranks_per_node
            )
        self._links = LinkManager(command.layout, self.pool.rank, self.backends, self._notify)
        self._event_loop.call_soon_threadsafe(machine.unpin_thread)  # the links' threads start from there
        trim_and_freeze_heap()
        self.ready = True
        return CacheReady()
