"""Measures the link from a running worker to this machine, which plays a decode worker's part."""

import contextlib
import dataclasses

import aiohttp
import numpy as np
import xxhash

from pdserve import machine, transport
from pdserve.config import WorkerConfig
from pdserve.doctor.report import Line
from pdserve.errors import RequestError, StartupError
from pdserve.handover.calling import call
from pdserve.handover.channel import Channel
from pdserve.handover.survey import SCRATCH_BYTES, Finding, Menu, Tickets
from pdserve.request import Address
from transfer_backends import Region, TransferError, cuda, load


async def measure(peer: Address, config: WorkerConfig, keys: tuple[bytes, ...]) -> list[Line]:
    menu, found = await findings(peer, config, keys)
    return [_line(name, finding, menu) for name, finding in found.items()]


async def findings(peer: Address, config: WorkerConfig, keys: tuple[bytes, ...]) -> tuple[Menu, dict[str, Finding]]:
    """By backend."""
    try:
        bootstrap = await _bootstrap_server(peer, config.heartbeat_timeout)
        async with call(bootstrap, "/measure", keys, config.heartbeat_timeout) as channel:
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


async def _survey(channel: Channel, config: WorkerConfig, keys: tuple[bytes, ...]) -> tuple[Menu, dict[str, Finding]]:
    menu: Menu = await channel.receive(Menu)
    wanted = [name for name in menu.backends if config.transfer_backend in ("auto", name)]
    if not wanted:
        has = " and ".join(menu.backends) or "a backend that moves no bytes"
        raise RequestError(f"that {menu.role} worker has only {has}")
    protocol = config.transfer_protocol or menu.protocol
    options = dataclasses.replace(transport.options(config, keys), host=channel.local_host, protocol=protocol)
    found, regions, tickets = {}, {}, {}
    with contextlib.ExitStack() as stack:
        for name in wanted:
            try:
                on_host = "cpu" in (kind := load(name)).devices
                regions[name] = Region(SCRATCH_BYTES) if on_host else cuda.allocate(SCRATCH_BYTES, "cuda:0")
                backend = stack.enter_context(contextlib.closing(kind(regions[name], options)))
                inlet = backend.open_inlet(config.advertise_host or channel.local_host)
            except TransferError as error:
                found[name] = Finding(f"it cannot run here: {error}")
            else:
                stack.callback(inlet.close)
                tickets[name] = inlet.ticket
        channel.send(Tickets(tickets))
        for name in tickets:
            found[name] = _checked(await channel.receive(Finding), regions[name])
    return menu, found


def _checked(finding: Finding, region: Region) -> Finding:
    if finding.problem is not None:
        return finding
    size = finding.piece_bytes
    content = np.asarray(region.memory) if region.kind == "cpu" else cuda.read(region)
    landed = content[: 2 * size * finding.pieces].reshape(-1, 2, size)[:, 0]
    intact = xxhash.xxh3_64_intdigest(landed.tobytes()) == finding.checksum
    return finding if intact else Finding("the bytes that landed are not those that were sent")


def _line(name: str, finding: Finding, menu: Menu) -> Line:
    if finding.problem is not None:
        return Line(name, False, finding.problem)
    size, rate = finding.piece_bytes, finding.bytes_per_second
    tokens = f", which is {rate / menu.token_bytes:,.0f} tokens a second of its model" if menu.token_bytes else ""
    speed = f"{machine.size(rate)}/s in pieces of {machine.size(size)}{tokens}"
    return Line(name, True, f"{speed}; round trip {finding.round_trip * 1000:.2f} ms")
