"""`pdserve prefill`, `decode` and `serve`: one worker, in one of its roles."""

import argparse
import dataclasses
import ipaddress
import os
import sys
from functools import partial

from pdserve.cli import flags
from pdserve.config import DEFAULT_BOOTSTRAP_PORT, Role, WorkerConfig
from pdserve.errors import StartupError
from pdserve.system.cluster_key import CLUSTER_KEY_VARIABLE, read_keys
from pdserve.system.logs import configure_logging
from pdserve.system.network import listen
from pdserve.system.processes import gc_paused, raise_descriptor_limit

MODE = "--disaggregation-mode"


def define(parser: argparse.ArgumentParser, role: Role) -> None:
    scopes = ("model", "address") if role == "colocated" else ("model", "address", "transfer", "peer")
    for_nodes = ["cluster_key_file", "trust_network"] if role == "colocated" else []
    flags.add(parser, flags.in_scopes(*scopes) + for_nodes)
    if role == "colocated":
        parser.add_argument(MODE, metavar="MODE", help="prefill or decode makes this that command (default: null)")
    parser.set_defaults(run=partial(run, role))


def run(role: Role, arguments: argparse.Namespace) -> None:
    from pdserve.handover.data import backend_choice
    from pdserve.system import devices, tracing

    config = devices.resolve_config(role, flags.values(arguments, flags.FIELDS))
    listener, bootstrap = listen(config.host, config.port, "--port"), None
    config = dataclasses.replace(config, port=listener.getsockname()[1])
    configure_logging(config.name, config.log_level, config.log_format)
    flags.log_unused(arguments, config)
    keys = read_keys(config.cluster_key_file)
    if role != "colocated" or config.nnodes > 1:
        _check_exposure(config, listener.getsockname()[0], keys)
    if role != "colocated":
        backend_choice.choose_backends(config)
        listen(config.host, config.transfer_port, "--transfer-port").close()
    if role != "colocated" and config.node_rank == 0:
        default = DEFAULT_BOOTSTRAP_PORT if role == "prefill" else 0
        port = default if config.bootstrap_port is None else config.bootstrap_port
        bootstrap = listen(config.host, port, "--bootstrap-port")
    raise_descriptor_limit()

    # transformers imports torch whenever it can, which would cost this process 230 MB for nothing.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import uvloop

    from pdserve.api.input import served_model

    with gc_paused():
        from pdserve.api.output.request_stats import WorkerTelemetry
        from pdserve.api.server import run_worker

    served_model.check_flags(config)
    with tracing.open_tracer(config.otlp_endpoint, role) as tracer:
        observer = WorkerTelemetry(config, tracer)
        uvloop.new_event_loop().run_until_complete(run_worker(config, keys, listener, bootstrap, observer))


def _check_exposure(config: WorkerConfig, bound: str, keys: tuple[bytes, ...]) -> None:
    door, hidden = config.dist_init_addr, ipaddress.ip_address(bound).is_loopback
    spread = config.nnodes > 1 and door is not None and not _is_loopback(door.host)
    if spread and hidden and config.role != "colocated":
        raise StartupError(f"on --host {config.host}, no peer could reach this node's ranks. Try --host 0.0.0.0.")
    if (spread or not hidden) and not (keys or config.trust_network):
        where, deed = (f"--dist-init-addr {door}", "join") if spread else (f"--host {config.host}", "pair with")
        raise StartupError(
            f"on {where}, anyone who reaches this worker could {deed} it. Give every worker the "
            f"same {CLUSTER_KEY_VARIABLE} or --cluster-key-file, or pass --trust-network."
        )


def _is_loopback(host: str) -> bool:
    """A name is not looked up, since node 0 may not have it yet."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
