"""Measures the link to a `pdserve doctor`, by writing random bytes from a staging buffer. No page is touched."""

import asyncio
import contextlib
import os
import statistics
import time
from collections import deque

import numpy as np
import xxhash

from pdserve.config import WorkerConfig
from pdserve.doctor.link_probe.messages import SCRATCH_BYTES, LinkProbeOffer, LinkProbeResult, LinkProbeTickets
from pdserve.handover.control.channel import Channel, ChannelError
from pdserve.runner.rank import Rank
from pdserve.state.layout import STAGING_BUFFER_BYTES
from transfer_backends import Batch, Link, Pieces, TransferError

SECONDS = 1.0
ROUND_TRIPS = 9
IN_FLIGHT = 4


class LinkProbeServer:
    def __init__(self, config: WorkerConfig, rank: Rank) -> None:
        self._backends, self._pool, self._transfers = rank.backends, rank.pool, rank.transfers
        moving, token_bytes = (
            [name for name, kind in rank.backends.items() if kind.moves_bytes],
            rank.pool.layout.bytes_per_token,
        )
        self._menu = LinkProbeOffer(config.role, moving, config.transfer_protocol, token_bytes)
        self._turn = asyncio.Lock()

    async def serve(self, channel: Channel, _: str) -> None:
        with contextlib.suppress(ChannelError):
            channel.send(self._menu)
            offer: LinkProbeTickets = await channel.receive(LinkProbeTickets)
            for name in (name for name in offer.tickets if name in self._backends):
                async with self._turn:
                    channel.send(await asyncio.to_thread(self._survey, name, offer.tickets[name]))

    def _survey(self, name: str, ticket: bytes) -> LinkProbeResult:
        with self._transfers.staging() as staging:
            buffer = staging.take_buffer(self)
        if buffer is None:
            return LinkProbeResult("the worker has no staging buffer free")
        batches: list[Batch] = []
        try:
            with contextlib.closing(self._backends[name].connect(ticket)) as link:
                return self._measure(link, buffer, batches)
        except TransferError as error:
            return LinkProbeResult(str(error))
        finally:
            for batch in batches:
                batch.drained.result()
            self._transfers.release_buffer(buffer)

    def _measure(self, link: Link, buffer: int, batches: list[Batch]) -> LinkProbeResult:
        size = min(self._pool.shards[0].page_bytes, STAGING_BUFFER_BYTES)
        index = np.arange(STAGING_BUFFER_BYTES // size)
        content = os.urandom(size * len(index))
        offset = self._transfers.fill_buffer(buffer, content)

        def write(pieces: Pieces) -> Batch:
            batches.append(link.write(pieces))
            return batches[-1]

        def round_trip() -> float:
            began = time.monotonic()
            write(Pieces.of((offset, 0, 1))).landed.result()
            return time.monotonic() - began

        def stream(seconds: float) -> tuple[int, float]:
            flying: deque[Batch] = deque()
            count, began = 0, time.monotonic()
            while flying or not count:
                if len(flying) < IN_FLIGHT and (not count or time.monotonic() - began < seconds):
                    base = count % laps * 2 * len(content)
                    flying.append(
                        write(Pieces(offset + index * size, base + 2 * index * size, np.full_like(index, size)))
                    )
                    count += 1
                else:
                    flying.popleft().landed.result()
            return count, time.monotonic() - began

        laps = SCRATCH_BYTES // (2 * STAGING_BUFFER_BYTES)
        latency = statistics.median(round_trip() for _ in range(ROUND_TRIPS))
        stream(SECONDS / 4)  # touches the memory, and opens the congestion window
        count, seconds = stream(SECONDS)
        written = min(count, laps)
        checksum = xxhash.xxh3_64_intdigest(content * written)
        return LinkProbeResult(None, count * len(content) / seconds, latency, size, written * len(index), checksum)
