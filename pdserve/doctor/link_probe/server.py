"""The worker's side of the link probe. It writes random bytes from a staging buffer, and touches no page."""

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

WARM_UP_SECONDS = 0.25  # touches the doctor's memory, and opens the congestion window
MEASURED_SECONDS = 1.0
NUM_ROUND_TRIPS = 9
MAX_BATCHES_IN_FLIGHT = 4

NUM_TARGETS = SCRATCH_BYTES // (2 * STAGING_BUFFER_BYTES)
"""The places in the doctor's memory that batches go to in turn. With its gaps, a batch spans twice its size."""


class LinkProbeServer:
    """Serves the bootstrap server's /measure, with the backends of the leader's own rank."""

    def __init__(self, config: WorkerConfig, rank: Rank) -> None:
        self._backends = rank.backends
        self._pool = rank.pool
        self._transfers = rank.transfers
        real_backends = [name for name, backend in rank.backends.items() if backend.moves_bytes]
        self._offer = LinkProbeOffer(
            config.role, real_backends, config.transfer_protocol, rank.pool.layout.bytes_per_token
        )
        self._one_at_a_time = asyncio.Lock()

    async def serve(self, channel: Channel, _host: str) -> None:
        """Measure each backend that a doctor sends a ticket for."""
        with contextlib.suppress(ChannelError):
            channel.send(self._offer)
            answer: LinkProbeTickets = await channel.receive(LinkProbeTickets)
            for name, ticket in answer.tickets.items():
                if name in self._backends:
                    async with self._one_at_a_time:
                        channel.send(await asyncio.to_thread(self._probe, name, ticket))

    def _probe(self, backend: str, ticket: bytes) -> LinkProbeResult:
        """Connect and measure, while holding a staging buffer until every write from it has drained."""
        with self._transfers.staging() as staging:
            buffer = staging.take_buffer(self)
        if buffer is None:
            return LinkProbeResult("the worker has no staging buffer free")
        batches: list[Batch] = []
        try:
            with contextlib.closing(self._backends[backend].connect(ticket)) as link:
                return self._measure(link, buffer, batches)
        except TransferError as error:
            return LinkProbeResult(str(error))
        finally:
            for batch in batches:
                batch.drained.result()
            self._transfers.release_buffer(buffer)

    def _measure(self, link: Link, buffer: int, batches: list[Batch]) -> LinkProbeResult:
        """Time a link with scattered pieces of the size of a page in one layer. All writes are added to `batches`."""
        piece_bytes = min(self._pool.shards[0].page_bytes, STAGING_BUFFER_BYTES)
        piece_offsets = np.arange(STAGING_BUFFER_BYTES // piece_bytes) * piece_bytes
        piece_lengths = np.full_like(piece_offsets, piece_bytes)
        content = os.urandom(piece_bytes * len(piece_offsets))
        source = self._transfers.fill_buffer(buffer, content)

        def write(pieces: Pieces) -> Batch:
            batches.append(link.write(pieces))
            return batches[-1]

        def time_round_trip() -> float:
            began = time.monotonic()
            write(Pieces.of((source, 0, 1))).landed.result()
            return time.monotonic() - began

        def stream(seconds: float) -> tuple[int, float]:
            """Keep the link busy for this long. Returns the number of batches, and the time until the last landed."""
            in_flight: deque[Batch] = deque()
            num_batches = 0
            began = time.monotonic()
            while not num_batches or time.monotonic() - began < seconds:
                target = num_batches % NUM_TARGETS * 2 * len(content)
                in_flight.append(write(Pieces(source + piece_offsets, target + 2 * piece_offsets, piece_lengths)))
                num_batches += 1
                if len(in_flight) == MAX_BATCHES_IN_FLIGHT:
                    in_flight.popleft().landed.result()
            for batch in in_flight:
                batch.landed.result()
            return num_batches, time.monotonic() - began

        round_trip = statistics.median(time_round_trip() for _ in range(NUM_ROUND_TRIPS))
        stream(WARM_UP_SECONDS)
        num_batches, seconds = stream(MEASURED_SECONDS)
        num_targets_written = min(num_batches, NUM_TARGETS)
        return LinkProbeResult(
            bytes_per_second=num_batches * len(content) / seconds,
            round_trip=round_trip,
            piece_bytes=piece_bytes,
            pieces=num_targets_written * len(piece_offsets),
            checksum=xxhash.xxh3_64_intdigest(content * num_targets_written),
        )
