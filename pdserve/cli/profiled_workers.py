"""The workers that `pdserve plan profile` starts, one of each size in turn."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import aiohttp

from pdserve.cli.children import pass_keys, spawn
from pdserve.errors import StartupError
from pdserve.planner.probes import keep_busy
from pdserve.system import devices, machine
from pdserve.system.network import listen

log = logging.getLogger(__name__)

DEFAULT_SIZES = 3  # all the devices, a half and a quarter
NEIGHBOUR = {"max_total_tokens": 1024, "max_running_requests": 1, "max_mamba_cache_size": None}


class ProfiledWorkers:
    """Starts a decode worker on each number of cores or GPUs in `sizes`."""

    def __init__(self, flags: dict[str, Any], keys: tuple[bytes, ...], sizes: list[int] | None) -> None:
        config = devices.resolve_config("decode", flags)
        self.config = config
        self._cores = machine.physical_cores()[: machine.default_threads()]
        self._on_cpu = config.device == "cpu"
        available = len(self._cores) if self._on_cpu else devices.count_devices(config.device) - config.base_gpu_id
        self.sizes = sizes or sorted({max(1, available >> halvings) for halvings in range(DEFAULT_SIZES)})
        if max(self.sizes) > available:
            raise StartupError(f"--sizes {max(self.sizes)} is more than this machine's {available}")
        pass_keys(keys, config.api_key)
        self._flags = flags | {"device": config.device, "api_key": None, "cluster_key_file": None, "log_level": "error"}
        # A drafter is timed on random text, where it would soon stop drafting.
        self._flags["disable_adaptive_speculation"] = config.speculative_algorithm not in ("auto", "none", "NGRAM")

    async def start_each(self) -> AsyncGenerator[str, None]:
        """Yields each worker's URL. It runs until the next is asked for. A size that fails to start is left out."""
        failures = 0
        for size in self.sizes:
            log.info("timing a worker of size %d", size)
            own_cores, other_cores = (self._cores[:size], self._cores[size:]) if self._on_cpu else (self._cores, [])
            async with contextlib.AsyncExitStack() as stack:
                try:
                    flags = {"threads" if self._on_cpu else "tp_size": size}
                    url = await stack.enter_async_context(self._started(flags, own_cores))
                except StartupError as error:
                    failures += 1
                    if failures == len(self.sizes):
                        raise
                    log.warning("size %d is left out: %s", size, error)
                    continue
                if other_cores:
                    await self._occupy_other_cores(stack, other_cores)
                yield url

    async def _occupy_other_cores(self, stack: contextlib.AsyncExitStack, cores: list[set[int]]) -> None:
        """Cores share their memory's bandwidth, so a worker is timed as it will run: beside others."""
        try:
            url = await stack.enter_async_context(self._started(NEIGHBOUR | {"threads": len(cores)}, cores))
        except StartupError as error:
            log.warning("the other cores stay idle, so this size will look too fast: %s", error)
        else:
            stack.callback(asyncio.create_task(keep_busy(url, self.config.api_key)).cancel)

    @contextlib.asynccontextmanager
    async def _started(self, flags: dict[str, Any], cores: list[set[int]]) -> AsyncIterator[str]:
        """Runs a worker on a free port, and gives its URL once it is healthy."""
        with listen("127.0.0.1", 0, "--port") as probe:
            port = probe.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        child = await spawn("decode", self._flags | flags | {"port": port}, set().union(*cores))
        try:
            while not await _is_up(url):
                if child.ended.done():
                    raise StartupError(child.ended.result())
                await asyncio.sleep(0.1)
            yield url
        finally:
            await child.stop()


async def _is_up(url: str) -> bool:
    with contextlib.suppress(aiohttp.ClientError):
        async with aiohttp.request("GET", f"{url}/health") as response:
            return response.ok
    return False
