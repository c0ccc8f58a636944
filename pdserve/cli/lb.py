"""`pdserve lb`: the load balancer."""

import argparse
import logging
import socket
from functools import partial
from typing import Literal

from pdserve.cli import flags
from pdserve.network import listen
from pdserve.processes import configure_logging, raise_descriptor_limit, stop_signal

log = logging.getLogger(__name__)

DEFAULT_PORT = 8000

Member = tuple[Literal["prefill", "decode"], str, int | None]


def define(parser: argparse.ArgumentParser) -> None:
    for role in ("prefill", "decode"):
        text = f"{role} workers; more may register later"
        parser.add_argument(
            f"--{role}", nargs="*", action="extend", type=_worker_url, default=[], metavar="URL", help=text
        )
    parser.add_argument(
        "--prefill-bootstrap-ports",
        nargs="+",
        type=flags.PARSERS["port"],
        default=[None],
        metavar="PORT",
        help="one for all prefill workers, or one each (default: ask each worker)",
    )
    flags.add(parser, ["host", "port", "request_timeout", "heartbeat_timeout"], port=DEFAULT_PORT)
    parser.set_defaults(run=partial(run, parser))


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    import uvloop

    members = _members(parser, arguments)
    listener = listen(arguments.host, arguments.port, "--port")
    configure_logging("lb")
    raise_descriptor_limit()
    uvloop.run(_serve(arguments, listener, members))


def _worker_url(text: str) -> str:
    from router.fleet import worker_url

    try:
        return worker_url(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _members(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[Member]:
    prefill, decode, ports = arguments.prefill, arguments.decode, arguments.prefill_bootstrap_ports
    if len(ports) not in (1, len(prefill)):
        parser.error("--prefill-bootstrap-ports takes one port for all --prefill workers, or one each")
    if both := set(prefill) & set(decode):
        parser.error(f"{both.pop()} is given as both a prefill and a decode worker")
    members: list[Member] = [("prefill", url, ports[index % len(ports)]) for index, url in enumerate(prefill)]
    members.extend(("decode", url, None) for url in decode)
    return members


async def _serve(arguments: argparse.Namespace, listener: socket.socket, members: list[Member]) -> None:
    from pdserve.request import Address
    from router.app import serve

    stop = stop_signal()
    async with serve(listener, arguments.request_timeout, arguments.heartbeat_timeout) as fleet:
        for member in members:
            fleet.add(*member)
        log.info("listening on http://%s", Address(arguments.host, listener.getsockname()[1]))
        await stop.wait()
