"""The doctor's side of the link probe. It plays a decode worker's part, and checks the bytes that land."""

import contextlib
import dataclasses

import aiohttp
import numpy as np
import xxhash

from pdserve.config import Address, WorkerConfig
from pdserve.doctor.link_probe.messages import SCRATCH_BYTES, LinkProbeOffer, LinkProbeResult, LinkProbeTickets
from pdserve.doctor.report import ReportLine
from pdserve.errors import RequestError, StartupError
from pdserve.handover.control.channel import Channel
from pdserve.handover.control.client import open_channel
from pdserve.handover.data import backend_choice
from pdserve.system import machine
from router.protocol.headers import LOAD_BALANCER, SERVER_KIND_HEADER
from transfer_backends import Region, TransferError, cuda, load


async def measure(peer: Address, config: WorkerConfig, keys: tuple[bytes, ...]) -> list[ReportLine]:
    """Probe the link from the worker at `peer`, and describe each backend's result in a line."""
    offer, results = await probe_link(peer, config, keys)
    return [_report_line(name, result, offer) for name, result in results.items()]


async def probe_link(
    peer: Address, config: WorkerConfig, keys: tuple[bytes, ...]
) -> tuple[LinkProbeOffer, dict[str, LinkProbeResult]]:
    """What the worker at `peer` offers, and the result for each backend. Raises StartupError if it cannot be asked."""
    try:
        bootstrap = await _find_bootstrap_server(peer, config.heartbeat_timeout)
        async with open_channel(bootstrap, "/measure", keys, config.heartbeat_timeout) as channel:
            offer: LinkProbeOffer = await channel.receive(LinkProbeOffer)
            return offer, await _probe_backends(channel, offer, config, keys)
    except RequestError as error:
        raise StartupError(f"cannot measure the link from {peer}: {error}") from error


async def _find_bootstrap_server(peer: Address, timeout: float) -> Address:
    """The bootstrap server that a worker's HTTP port names.

    Any other address is taken for that server itself, and `open_channel` then says what is wrong with it.
    """
    with contextlib.suppress(aiohttp.ClientError, OSError, ValueError):
        async with aiohttp.request("GET", f"http://{peer}/health", timeout=aiohttp.ClientTimeout(timeout)) as response:
            if response.headers.get(SERVER_KIND_HEADER) == LOAD_BALANCER:
                raise RequestError("that is a load balancer. Give the address of a prefill worker")
            match await response.json():
                case {"status": "starting"}:
                    raise RequestError("that worker is still starting")
                case {"bootstrap_port": int(port)}:
                    return Address(peer.host, port)
    return peer


async def _probe_backends(
    channel: Channel, offer: LinkProbeOffer, config: WorkerConfig, keys: tuple[bytes, ...]
) -> dict[str, LinkProbeResult]:
    """Start each backend that both sides have on scratch memory, and let the worker write to it."""
    names = [name for name in offer.backends if config.transfer_backend in ("auto", name)]
    if not names:
        offered = " and ".join(offer.backends) or "a backend that moves no bytes"
        raise RequestError(f"that {offer.role} worker has only {offered}")
    options = dataclasses.replace(
        backend_choice.backend_options(config, keys),
        host=channel.local_host,
        protocol=config.transfer_protocol or offer.protocol,
    )
    results: dict[str, LinkProbeResult] = {}
    regions: dict[str, Region] = {}
    tickets: dict[str, bytes] = {}
    with contextlib.ExitStack() as stack:
        for name in names:
            try:
                backend_class = load(name)
                on_host = "cpu" in backend_class.devices
                regions[name] = Region(SCRATCH_BYTES) if on_host else cuda.allocate(SCRATCH_BYTES, "cuda:0")
                backend = stack.enter_context(contextlib.closing(backend_class(regions[name], options)))
                inlet = backend.open_inlet(config.advertise_host or channel.local_host)
            except TransferError as error:
                results[name] = LinkProbeResult(f"it cannot run here: {error}")
            else:
                stack.callback(inlet.close)
                tickets[name] = inlet.ticket
        channel.send(LinkProbeTickets(tickets))
        for name in tickets:
            results[name] = _verified(await channel.receive(LinkProbeResult), regions[name])
    return results


def _verified(result: LinkProbeResult, region: Region) -> LinkProbeResult:
    """The worker's result if its checksum matches what is in the scratch memory, and otherwise a problem."""
    if result.problem is not None:
        return result
    content = np.asarray(region.memory) if region.kind == "cpu" else cuda.read(region)
    pieces_and_gaps = content[: 2 * result.piece_bytes * result.pieces].reshape(-1, 2, result.piece_bytes)
    if xxhash.xxh3_64_intdigest(pieces_and_gaps[:, 0].tobytes()) != result.checksum:
        return LinkProbeResult("the bytes that landed are not those that were sent")
    return result


def _report_line(name: str, result: LinkProbeResult, offer: LinkProbeOffer) -> ReportLine:
    if result.problem is not None:
        return ReportLine(name, False, result.problem)
    rate = result.bytes_per_second
    tokens = f", which is {rate / offer.token_bytes:,.0f} tokens a second of its model" if offer.token_bytes else ""
    speed = f"{machine.format_bytes(rate)}/s in pieces of {machine.format_bytes(result.piece_bytes)}{tokens}"
    return ReportLine(name, True, f"{speed}; round trip {result.round_trip * 1000:.2f} ms")
