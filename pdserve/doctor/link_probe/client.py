"""Measures the link from a running worker to this machine, which plays a decode worker's part."""

import contextlib
import dataclasses

import aiohttp
import numpy as np
import xxhash

from pdserve.config import WorkerConfig
from pdserve.doctor.link_probe.messages import SCRATCH_BYTES, LinkProbeOffer, LinkProbeResult, LinkProbeTickets
from pdserve.doctor.report import ReportLine
from pdserve.errors import RequestError, StartupError
from pdserve.handover.control.channel import Channel
from pdserve.handover.control.client import open_channel
from pdserve.handover.data import backend_choice
from pdserve.ipc.request import Address
from pdserve.system import machine
from transfer_backends import Region, TransferError, cuda, load


async def measure(peer: Address, config: WorkerConfig, keys: tuple[bytes, ...]) -> list[ReportLine]:
    menu, found = await probe_link(peer, config, keys)
    return [_line(name, finding, menu) for name, finding in found.items()]


async def probe_link(
    peer: Address, config: WorkerConfig, keys: tuple[bytes, ...]
) -> tuple[LinkProbeOffer, dict[str, LinkProbeResult]]:
    """By backend."""
    try:
        bootstrap = await _bootstrap_server(peer, config.heartbeat_timeout)
        async with open_channel(bootstrap, "/measure", keys, config.heartbeat_timeout) as channel:
            return await _survey(channel, config, keys)
    except RequestError as error:
        raise StartupError(f"cannot measure the link from {peer}: {error}") from error


async def _bootstrap_server(peer: Address, patience: float) -> Address:
    """A worker's HTTP port names it. Anything else is taken for the server itself, and `call` says what is wrong."""
    with contextlib.suppress(aiohttp.ClientError, OSError, ValueError):
        async with aiohttp.request("GET", f"http://{peer}/health", timeout=aiohttp.ClientTimeout(patience)) as response:
            if (kind := response.headers.get("x-pdserve-server")) == "load balancer":
                raise RequestError(f"that is a {kind}. Give the address of a prefill worker")
            match await response.json():
                case {"status": "starting"}:
                    raise RequestError("that worker is still starting")
                case {"bootstrap_port": int(port)}:
                    return Address(peer.host, port)
    return peer


async def _survey(
    channel: Channel, config: WorkerConfig, keys: tuple[bytes, ...]
) -> tuple[LinkProbeOffer, dict[str, LinkProbeResult]]:
    menu: LinkProbeOffer = await channel.receive(LinkProbeOffer)
    wanted = [name for name in menu.backends if config.transfer_backend in ("auto", name)]
    if not wanted:
        has = " and ".join(menu.backends) or "a backend that moves no bytes"
        raise RequestError(f"that {menu.role} worker has only {has}")
    protocol = config.transfer_protocol or menu.protocol
    options = dataclasses.replace(
        backend_choice.backend_options(config, keys), host=channel.local_host, protocol=protocol
    )
    found, regions, tickets = {}, {}, {}
    with contextlib.ExitStack() as stack:
        for name in wanted:
            try:
                on_host = "cpu" in (kind := load(name)).devices
                regions[name] = Region(SCRATCH_BYTES) if on_host else cuda.allocate(SCRATCH_BYTES, "cuda:0")
                backend = stack.enter_context(contextlib.closing(kind(regions[name], options)))
                inlet = backend.open_inlet(config.advertise_host or channel.local_host)
            except TransferError as error:
                found[name] = LinkProbeResult(f"it cannot run here: {error}")
            else:
                stack.callback(inlet.close)
                tickets[name] = inlet.ticket
        channel.send(LinkProbeTickets(tickets))
        for name in tickets:
            found[name] = _checked(await channel.receive(LinkProbeResult), regions[name])
    return menu, found


def _checked(finding: LinkProbeResult, region: Region) -> LinkProbeResult:
    if finding.problem is not None:
        return finding
    size = finding.piece_bytes
    content = np.asarray(region.memory) if region.kind == "cpu" else cuda.read(region)
    landed = content[: 2 * size * finding.pieces].reshape(-1, 2, size)[:, 0]
    intact = xxhash.xxh3_64_intdigest(landed.tobytes()) == finding.checksum
    return finding if intact else LinkProbeResult("the bytes that landed are not those that were sent")


def _line(name: str, finding: LinkProbeResult, menu: LinkProbeOffer) -> ReportLine:
    if finding.problem is not None:
        return ReportLine(name, False, finding.problem)
    size, rate = finding.piece_bytes, finding.bytes_per_second
    tokens = f", which is {rate / menu.token_bytes:,.0f} tokens a second of its model" if menu.token_bytes else ""
    speed = f"{machine.format_bytes(rate)}/s in pieces of {machine.format_bytes(size)}{tokens}"
    return ReportLine(name, True, f"{speed}; round trip {finding.round_trip * 1000:.2f} ms")
