"""`pdserve doctor`: what works on this machine, or how fast its link to a worker is."""

import argparse
from urllib.parse import urlsplit

from pdserve.cli import flags
from pdserve.config import DEFAULT_BOOTSTRAP_PORT, WorkerConfig
from pdserve.errors import StartupError
from pdserve.system.cluster_key import read_keys

FLAGS = (
    *("transfer_backend", "transfer_protocol", "ib_device", "ib_traffic_class"),
    *("cluster_key_file", "transfer_port", "advertise_host", "heartbeat_timeout"),
)


def define(parser: argparse.ArgumentParser) -> None:
    text = "measure the link from this running worker: its URL, or its bootstrap server's HOST[:PORT]"
    parser.add_argument("--peer", type=_address, metavar="ADDRESS", help=text)
    flags.add(parser, FLAGS)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from pdserve.doctor.report import print_section

    config = WorkerConfig("decode", **flags.values(arguments, FLAGS))
    if arguments.peer is None:
        from pdserve.doctor import checks

        backends = print_section("Transfer backends", checks.check_backends(config))
        print_section("Devices", checks.check_devices())
        print_section("Kernels", checks.check_kernels())
    else:
        import asyncio

        from pdserve.config import Address
        from pdserve.doctor.link_probe.client import measure

        peer = Address(*arguments.peer)
        keys = read_keys(config.cluster_key_file)
        backends = print_section(f"The link from {peer}", asyncio.run(measure(peer, config, keys)))
    if not any(line.works for line in backends):
        raise StartupError(f"no state can cross over {' or '.join(line.subject for line in backends)}")


def _address(text: str) -> tuple[str, int]:
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
        if parts.hostname and parts.scheme in ("", "http") and parts.port != 0:
            return parts.hostname, parts.port or DEFAULT_BOOTSTRAP_PORT
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not an address such as 10.0.0.5:8998 or http://10.0.0.5:30000")
