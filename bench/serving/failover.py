"""How long a stream stands still when its decode worker is killed, and when it drains."""

import argparse
import asyncio
import itertools
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import uvloop

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])

from bench.chaos.cluster import LocalCluster, RunAbortedError, ServerProcess, wait_until
from bench.harness.figures import Figure
from bench.harness.serving import SMOL
from bench.harness.tiny_model import CONTEXT, save_tiny

COMPUTED = ("prefill_tokens", "recomputed_tokens")
SETTLED = 20  # tokens of each stream, before a fault and after it
LONGEST = 7200.0  # seconds for anything
KILL_SECONDS, DRAIN_SECONDS = 1.0, 0.25


class TimedStream:
    def __init__(self, lb: ServerProcess, prompt: list[int], most: int) -> None:
        self.times: list[float] = []  # of each token
        self.task = asyncio.create_task(self._read(lb, prompt, most))

    async def _read(self, lb: ServerProcess, prompt: list[int], most: int) -> None:
        async with lb.client.post(f"{lb.url}/generate", json=_body(prompt, most) | {"stream": True}) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    if "error" in (event := msgspec.json.decode(line[6:])):
                        raise RunAbortedError(f"a stream failed: {event['error']}")
                    self.times += [time.monotonic()] * len(event["output_ids"])

    def gaps(self, start: float, end: float) -> list[float]:
        return [later - at for at, later in itertools.pairwise(self.times) if start < later <= end and later > at]


class FailoverCluster:
    """The streams begin on one decode worker, and the other joins just before the fault."""

    def __init__(self, cluster: LocalCluster, context: int) -> None:
        self._cluster, self._context, self._chance = cluster, context, random.Random(0)
        self._prefill, self._victim, self._heir = cluster.workers

    async def kill(self, tokens: int) -> Figure:
        (stream,) = streams = await self._begin(1, tokens, SETTLED)
        # Its prompt is in the prefill worker's cache, and that is not to help.
        await self._post(self._prefill, "/flush_cache?timeout=10", {})
        length, struck = tokens + len(stream.times), time.monotonic()
        self._victim.process.kill()
        gap, usual = await self._outlast(streams, struck)
        began = time.monotonic()
        await self._post(self._cluster.lb, "/generate", _body(self._prompt(length), 1))
        cold = time.monotonic() - began
        detail = f"A cold prefill of {length:,} tokens takes {cold:.3f} s. {usual}"
        return Figure(f"SIGKILL, a prompt of {tokens:,}", gap, at_most=cold + KILL_SECONDS, detail=detail)

    async def drain(self, count: int, tokens: int, generated: int) -> list[Figure]:
        streams = await self._begin(count, tokens, generated)
        before, struck = await self._counts(), time.monotonic()
        name = f"Drain, {count} x ({tokens:,} of prompt + {min(len(s.times) for s in streams):,} generated)"
        self._victim.process.terminate()
        gap, usual = await self._outlast(streams, struck)
        added = await self._counts() - before
        if (code := self._victim.process.returncode) or added["moved_in"] != count:
            raise RunAbortedError(f"{added['moved_in']} of {count} streams moved, and the worker exited with {code}")
        return [
            Figure(name, gap, at_most=DRAIN_SECONDS, detail=usual),
            Figure("and tokens computed again", sum(added[kind] for kind in COMPUTED), at_most=0),
        ]

    async def _begin(self, count: int, tokens: int, generated: int) -> list[TimedStream]:
        lb = self._cluster.lb
        await self._cluster.recover()
        entry = next(w for w in (await lb.get("/workers"))["workers"] if w["url"] == self._heir.address)
        async with lb.client.delete(f"{lb.url}/workers/{entry['id']}") as response:
            response.raise_for_status()
        streams = [TimedStream(lb, self._prompt(tokens), self._context - tokens) for _ in range(count)]
        await _until_each_has(streams, generated, 0)
        await self._post(lb, "/workers", {"url": self._heir.address, "worker_type": "decode"})
        await self._cluster.recover()
        await _until_each_has(streams, SETTLED, time.monotonic())
        return streams

    async def _outlast(self, streams: list[TimedStream], struck: float) -> tuple[float, str]:
        """The longest gap of any stream since then, and words on the gaps just before."""
        await self._victim.wait_exited()
        await _until_each_has(streams, SETTLED, time.monotonic())
        for stream in streams:
            stream.task.cancel()
        start = max([at for at in stream.times if at < struck][-SETTLED] for stream in streams)
        usual = [gap for stream in streams for gap in stream.gaps(start, struck)]
        words = f"Just before: median {statistics.median(usual):.4f} s, longest {max(usual):.4f} s."

        async def idle() -> bool:
            return not (await self._heir.metrics())["requests"]

        await wait_until(idle, "the streams to end")
        return max(gap for stream in streams for gap in stream.gaps(struck, time.monotonic())), words

    async def _counts(self) -> Counter[str]:
        return await self._prefill.metrics() + await self._heir.metrics()

    async def _post(self, server: ServerProcess, path: str, body: dict[str, Any]) -> None:
        async with server.client.post(server.url + path, json=body) as response:
            response.raise_for_status()
            await response.read()

    def _prompt(self, tokens: int) -> list[int]:
        return self._chance.choices(range(20, 250), k=tokens)


def _body(prompt: list[int], most: int) -> dict[str, Any]:
    return {"input_ids": prompt, "sampling_params": {"max_new_tokens": most, "ignore_eos": True, "sampling_seed": 0}}


async def _until_each_has(streams: list[TimedStream], tokens: int, since: float) -> None:
    async def have() -> bool:
        for stream in streams:
            if stream.task.done():
                raise RunAbortedError(
                    f"a stream ended too soon to be measured: {stream.task.exception() or 'it is whole'}"
                )
        return all(len(stream.times) >= tokens and stream.times[-tokens] > since for stream in streams)

    await wait_until(have, f"{tokens} tokens of each stream", LONGEST)


async def _measure(options: argparse.Namespace, folder: Path) -> list[Figure]:
    this = asyncio.current_task()
    assert this is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, this.cancel)
    figures = []
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(total=LONGEST)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as client:

        def rig(cluster: LocalCluster, model: str, context: int, streams: int) -> FailoverCluster:
            flags = [f"--model={model}", f"--threads={options.threads}", "--incremental-streaming-output"]
            flags += [f"--max-total-tokens={context * (streams + 1)}", f"--transfer-backend={options.transfer_backend}"]
            cluster.start(["prefill", "decode", "decode"], flags, [], relayed=False)
            return FailoverCluster(cluster, context)

        with LocalCluster(client, folder) as cluster:
            real = rig(cluster, options.model, options.prompt + options.answer, options.streams)
            figures.append(await real.kill(options.prompt))
            for count, tokens in (1, options.prompt), *((options.streams, options.prompt // part) for part in (4, 1)):
                figures += await real.drain(count, tokens, SETTLED)
        if options.generated:
            with LocalCluster(client, folder) as cluster:
                tiny = rig(cluster, str(save_tiny(folder / "tiny")), CONTEXT, 1)
                first, second = await tiny.drain(1, 100, options.generated)
                figures += [first._replace(name=f"{first.name}, tiny model"), second]
    for traceback in cluster.tracebacks():
        raise RunAbortedError(traceback)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--prompt", type=int, default=2000, help="tokens of each prompt")
    parser.add_argument("--answer", type=int, default=4000, help="the most tokens that a stream may need to last")
    parser.add_argument("--streams", type=int, default=16, help="that are drained together")
    parser.add_argument("--generated", type=int, default=4000, help="tokens before a tiny model's drain; 0 skips it")
    parser.add_argument("--threads", type=int, default=1, help="of each worker")
    parser.add_argument("--transfer-backend", default="auto")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            figures = uvloop.run(_measure(options, Path(folder)))
        except RunAbortedError as error:
            sys.exit(str(error))
        except (KeyboardInterrupt, asyncio.CancelledError):
            sys.exit("interrupted")
    print("| Longest gap, in seconds | Measured | Target | |\n|---|---|---|---|", *figures, sep="\n")
    sys.exit(not all(figure.met for figure in figures))


if __name__ == "__main__":
    main()
