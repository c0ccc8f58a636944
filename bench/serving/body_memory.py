"""Peak memory of a worker's HTTP process and of the balancer under many large or stalled request bodies.

Each server may take 2 GB. Meanwhile a small request must still be answered.
"""

import argparse
import asyncio
import contextlib
import re
import resource
import subprocess
import sys
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web
from aiohttp.test_utils import TestServer

from bench.harness.serving import SMOL, free_port
from pdserve.system.processes import raise_descriptor_limit

MEMORY_CAP = 2_000_000_000
MB = 1_000_000
SPACES = b" " * 50_000
SMALL_REQUEST = {"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": 1}}
ANSWER_SECONDS = 10.0  # after its last byte, from which an upload counts as held


class WatchedServer:
    def __init__(self, name: str, port: int, pid: int, client: aiohttp.ClientSession) -> None:
        self.name, self.port, self.pid, self.client = name, port, pid, client

    def megabytes(self, field: str) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024 // MB

    async def small_request(self) -> int:
        async with self.client.post(f"http://127.0.0.1:{self.port}/generate", json=SMALL_REQUEST) as response:
            return response.status

    async def flood(self, what: str, count: int, size: int, *, stall: bool, path: str, header: str = "") -> None:
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")  # resets the peak
        before = self.megabytes("VmRSS")
        with contextlib.ExitStack() as connections:
            uploads = (self._upload(connections, size, stall, path, header) for _ in range(count))
            outcomes = dict(Counter(await asyncio.gather(*uploads)))
            status = await self.small_request()
            memory = f"{before} MB, at the peak {self.megabytes('VmHWM')} MB"
        print(f"{self.name}, {count:,} {what}: {memory}; {outcomes}; a small request got {status}", flush=True)
        await asyncio.sleep(2)  # for the server to see that the connections have closed

    async def _upload(self, connections: contextlib.ExitStack, size: int, stall: bool, path: str, header: str) -> str:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        connections.callback(writer.transport.abort)
        start, end = b'{"text": "', b'"}'
        length = len(start) + size + len(end)
        writer.write(f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n{header}\r\n".encode())
        writer.write(start)
        answer = asyncio.create_task(reader.readline())
        with contextlib.suppress(ConnectionError, RuntimeError):  # it has been refused, and closed
            for _ in range(size // len(SPACES)):
                if answer.done():
                    break
                writer.write(SPACES)
                await writer.drain()
                await asyncio.sleep(0)
            writer.write(b"" if stall else end)
        try:
            return (await asyncio.wait_for(answer, ANSWER_SECONDS))[9:12].decode() or "closed"
        except TimeoutError:
            return "held"
        except ConnectionError:
            return "closed"


def cap_memory() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


@contextlib.asynccontextmanager
async def started(client: aiohttp.ClientSession, *words: str) -> AsyncIterator[WatchedServer]:
    command = [sys.executable, "-m", "pdserve", *words, f"--port={(port := free_port())}", "--log-level=error"]
    with subprocess.Popen(command, preexec_fn=cap_memory) as process:
        server = WatchedServer(words[0], port, process.pid, client)
        try:
            while process.poll() is None:
                with contextlib.suppress(aiohttp.ClientError):
                    if await server.small_request() == 200:
                        break
                await asyncio.sleep(0.5)
            yield server
        finally:
            process.kill()


async def holding_worker(request: web.Request) -> web.Response:
    """It never reads a large body, so the balancer keeps all its copies."""
    if (request.content_length or 0) > 10_000:
        await asyncio.sleep(600)
    return web.json_response({})


async def measure(model: str, scale: int) -> None:
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", holding_worker)
    async with aiohttp.ClientSession() as client, TestServer(app) as mock:
        workers = f"--prefill={mock.make_url('/prefill')}", f"--decode={mock.make_url('/decode')}"
        async with started(client, "lb", *workers, "--heartbeat-timeout=60") as lb:
            await lb.flood("bodies of 30 MB", 48 * scale, 30 * MB, stall=False, path="/generate")
            await lb.flood("stalled bodies of 30 MB", 48 * scale, 30 * MB, stall=True, path="/generate")
            await lb.flood("stalled bodies of 1 MB", 200 * scale, MB, stall=True, path="/generate")
            await lb.flood("stalled bodies of 50 kB", 500 * scale, 50_000, stall=True, path="/register")
        async with started(client, "serve", f"--model={model}", "--threads=1", "--max-total-tokens=4096") as serve:
            notes = f"x-pdserve-notes: {250 * MB}\r\n"
            await serve.flood(
                "stalled notes of 250 MB", 5 * scale, 250 * MB, stall=True, path="/generate", header=notes
            )
            await serve.flood("bodies of 30 MB", 48 * scale, 30 * MB, stall=False, path="/generate")
            await serve.flood("stalled bodies of 1 MB", 200 * scale, MB, stall=True, path="/abort_request")
            await serve.flood("stalled bodies of 50 kB", 500 * scale, 50_000, stall=True, path="/generate")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--scale", type=int, default=10, help="multiplies the number of bodies")
    arguments = parser.parse_args()
    raise_descriptor_limit()
    uvloop.run(measure(arguments.model, arguments.scale))


if __name__ == "__main__":
    main()
