"""`pdserve prefill`, `decode` and `serve`: one worker, in one of its roles."""

import argparse
import dataclasses
import os
import sys
from functools import partial

from pdserve.cli import flags
from pdserve.config import DEFAULT_BOOTSTRAP_PORT, Role, WorkerConfig
from pdserve.errors import StartupError
from pdserve.network import listen
from pdserve.processes import configure_logging, raise_descriptor_limit


def define(parser: argparse.ArgumentParser, role: Role) -> None:
    scopes = ("model", "address") if role == "colocated" else ("model", "address", "transfer", "peer")
    flags.add(parser, flags.in_scopes(*scopes))
    parser.set_defaults(run=partial(run, role))


def check_backend(name: str) -> None:
    import transfer_backends

    if name not in ("auto", *transfer_backends.names()):
        raise StartupError(f"unknown --transfer-backend {name!r}; installed: {', '.join(transfer_backends.names())}")


def run(role: Role, arguments: argparse.Namespace) -> None:
    config = WorkerConfig(role, **flags.values(arguments, flags.FIELDS))
    check_backend(config.transfer_backend)
    listener, bootstrap = listen(config.host, config.port, "--port"), None
    if role != "colocated":
        default = DEFAULT_BOOTSTRAP_PORT if role == "prefill" else 0
        port = default if config.bootstrap_port is None else config.bootstrap_port
        bootstrap = listen(config.host, port, "--bootstrap-port")
        listen(config.host, config.transfer_port, "--transfer-port").close()
    config = dataclasses.replace(config, port=listener.getsockname()[1])
    configure_logging(config.name)
    raise_descriptor_limit()

    # transformers imports torch whenever it can, which would cost this process 230 MB for nothing.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import uvloop

    from pdserve.api.server import run_worker

    uvloop.new_event_loop().run_until_complete(run_worker(config, listener, bootstrap))
