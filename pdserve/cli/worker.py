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
    """Adds the flags of the command for this role."""
    scopes = ("model", "address") if role == "colocated" else ("model", "address", "transfer", "peer")
    multi_node_flags = ["cluster_key_file", "trust_network"] if role == "colocated" else []
    flags.add(parser, flags.in_scopes(*scopes) + multi_node_flags)
    if role == "colocated":
        parser.add_argument(MODE, metavar="MODE", help="prefill or decode makes this that command (default: null)")
    parser.set_defaults(run=partial(run, role))


def run(role: Role, arguments: argparse.Namespace) -> None:
    """Checks the flags and takes the ports, starts the engine process, and then serves HTTP in this one."""
    from pdserve.api.engine_process import EngineProcess
    from pdserve.handover.data import backend_choice
    from pdserve.system import devices, tracing

    config = devices.resolve_config(role, flags.values(arguments, flags.FIELDS))
    listener = listen(config.host, config.port, "--port")
    bound_host, bound_port = listener.getsockname()[:2]
    config = dataclasses.replace(config, port=bound_port)
    configure_logging(config.name, config.log_level, config.log_format)
    flags.log_unused(arguments, config)
    cluster_keys = read_keys(config.cluster_key_file)
    if role != "colocated" or config.nnodes > 1:
        _check_exposure(config, bound_host, cluster_keys)
    bootstrap_listener = None
    if role != "colocated":
        backend_choice.choose_backends(config)
        listen(config.host, config.transfer_port, "--transfer-port").close()  # to see that it is free
        if config.node_rank == 0:
            bootstrap_listener = listen(config.host, _bootstrap_port(config), "--bootstrap-port")
    raise_descriptor_limit()

    # transformers imports torch whenever it can, which would cost this process 230 MB for nothing.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

    # The engine takes seconds to import torch, so it starts before this process imports its server.
    engine_process = EngineProcess(bootstrap_listener)
    try:
        with gc_paused():
            import uvloop

            from pdserve.api.input.served_model import check_flags
            from pdserve.api.server import run_worker

        check_flags(config)
        with tracing.open_tracer(config.otlp_endpoint, role) as tracer:
            worker = run_worker(config, cluster_keys, listener, engine_process, tracer)
            uvloop.new_event_loop().run_until_complete(worker)
    finally:
        engine_process.kill()


def _bootstrap_port(config: WorkerConfig) -> int:
    """The port of the bootstrap server. A decode worker has one too, for migrations and role switches, on any port."""
    if config.bootstrap_port is not None:
        return config.bootstrap_port
    return DEFAULT_BOOTSTRAP_PORT if config.role == "prefill" else 0


def _check_exposure(config: WorkerConfig, bound_host: str, cluster_keys: tuple[bytes, ...]) -> None:
    """Refuses a worker that its peers could not reach, or that strangers could pair with or join."""
    on_loopback = ipaddress.ip_address(bound_host).is_loopback
    rendezvous = config.dist_init_addr
    spans_machines = config.nnodes > 1 and rendezvous is not None and not _is_loopback(rendezvous.host)
    if spans_machines and on_loopback and config.role != "colocated":
        raise StartupError(f"on --host {config.host}, no peer could reach this node's ranks. Try --host 0.0.0.0.")
    is_exposed = spans_machines or not on_loopback
    if is_exposed and not (cluster_keys or config.trust_network):
        flag = f"--dist-init-addr {rendezvous}" if spans_machines else f"--host {config.host}"
        action = "join" if spans_machines else "pair with"
        raise StartupError(
            f"on {flag}, anyone who reaches this worker could {action} it. Give every worker the "
            f"same {CLUSTER_KEY_VARIABLE} or --cluster-key-file, or pass --trust-network."
        )


def _is_loopback(host: str) -> bool:
    """Whether a host is plainly loopback. A name is not looked up, since node 0 may not have it yet."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
