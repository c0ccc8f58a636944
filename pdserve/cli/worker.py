"""`pdserve prefill`, `decode` and `serve`: one worker, in one of its roles."""

import argparse
import dataclasses
import ipaddress
import os
import sys
from functools import partial

from pdserve.cli import flags
from pdserve.cluster_key import VARIABLE, read_keys
from pdserve.config import DEFAULT_BOOTSTRAP_PORT, Role, WorkerConfig
from pdserve.errors import StartupError
from pdserve.network import listen
from pdserve.processes import configure_logging, raise_descriptor_limit


def define(parser: argparse.ArgumentParser, role: Role) -> None:
    scopes = ("model", "address") if role == "colocated" else ("model", "address", "transfer", "peer")
    flags.add(parser, flags.in_scopes(*scopes))
    parser.set_defaults(run=partial(run, role))


def run(role: Role, arguments: argparse.Namespace) -> None:
    from pdserve import transport

    config = WorkerConfig(role, **flags.values(arguments, flags.FIELDS))
    listener, bootstrap = listen(config.host, config.port, "--port"), None
    config, keys = dataclasses.replace(config, port=listener.getsockname()[1]), tuple[bytes, ...]()
    configure_logging(config.name)
    if role != "colocated":
        keys = read_keys(config.cluster_key_file)
        if not (keys or config.trust_network or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
            raise StartupError(
                f"on --host {config.host}, anyone who reaches this worker could pair with it. Give every worker the "
                f"same {VARIABLE} or --cluster-key-file, or pass --trust-network."
            )
        transport.choose(config)
        default = DEFAULT_BOOTSTRAP_PORT if role == "prefill" else 0
        port = default if config.bootstrap_port is None else config.bootstrap_port
        bootstrap = listen(config.host, port, "--bootstrap-port")
        listen(config.host, config.transfer_port, "--transfer-port").close()
    raise_descriptor_limit()

    # transformers imports torch whenever it can, which would cost this process 230 MB for nothing.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import uvloop

    from pdserve.api.server import run_worker

    uvloop.new_event_loop().run_until_complete(run_worker(config, keys, listener, bootstrap))
