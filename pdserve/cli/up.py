"""`pdserve up`: workers as child processes, and the load balancer in this one."""

import argparse
import asyncio
import dataclasses
import logging
import os
import secrets
import socket
from functools import partial

from pdserve.cli import flags, lb
from pdserve.cli.children import pass_keys, spawn
from pdserve.cli.sglang import environment
from pdserve.cli.supervisor import Supervisor
from pdserve.config import DEFAULT_POOL_FRACTION, WorkerConfig
from pdserve.parallel.topology import Topology
from pdserve.system.cluster_key import REGISTRATION_VARIABLE, read_keys
from pdserve.system.logs import configure_logging
from pdserve.system.network import listen
from pdserve.system.processes import ShutdownSignals, raise_descriptor_limit
from router.settings import RouterSettings

log = logging.getLogger(__name__)

FORWARDED = flags.in_scopes("model", "transfer")
ALL_POOLS_FRACTION = 0.6
SHARED_GPU_FRACTION = 0.75  # for the weights and pools of all its workers; the rest is for their steps


def define(parser: argparse.ArgumentParser) -> None:
    for role in ("prefill", "decode"):
        text = f"{role} workers (default: 1)"
        parser.add_argument(f"--{role}", type=flags.PARSERS["few"], default=1, metavar="N", help=text)
    flags.add(parser, ["host", "port", *lb.ACCESS, *FORWARDED], port=lb.DEFAULT_PORT)
    lb.define_routing(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    import uvloop

    from pdserve.api.input.served_model import check_flags
    from pdserve.handover.data import backend_choice
    from pdserve.models.loading.files import locate_model
    from pdserve.system import devices, tracing

    configure_logging("up", arguments.log_level, arguments.log_format)
    config = devices.resolve_config("prefill", flags.values(arguments, FORWARDED))
    flags.log_unused(arguments, config)
    backend_choice.choose_backends(config)
    check_flags(config)
    listener = listen(arguments.host, arguments.port, "--port")
    keys, arguments.cluster_key_file = read_keys(arguments.cluster_key_file), None  # once, since it may be a pipe
    pass_keys(keys, arguments.api_key)
    token = os.environ[REGISTRATION_VARIABLE] = secrets.token_hex(32)
    for name in environment.SGLANG_VARIABLES:
        os.environ.pop(name, None)  # they are flags by now
    raise_descriptor_limit()
    # One download, and one error, for all the workers.
    locate_model(config.model, config.revision, weights=config.load_format != "dummy")
    workers = arguments.prefill + arguments.decode
    shares = share_memory(config, workers, devices.count_devices(config.device))
    with tracing.open_tracer(arguments.otlp_endpoint, "lb") as tracer:
        settings = dataclasses.replace(lb.settings(arguments, keys, tracer), registration_token=token)
        uvloop.run(_serve(arguments, settings, listener, shares))


def share_memory(config: WorkerConfig, workers: int, gpus: int) -> list[dict[str, object]]:
    """Each worker's flags. With too few GPUs, workers take turns on them, and each takes a share."""
    if config.device == "cpu":
        share = 1 / workers if config.max_total_tokens else min(DEFAULT_POOL_FRACTION, ALL_POOLS_FRACTION / workers)
        return [{"device": "cpu", "pool_memory_fraction": config.pool_memory_fraction or share}] * workers
    ranks = Topology.from_config(config).world_size
    seats = max(1, (gpus - config.base_gpu_id) // ranks)
    if workers > seats:
        log.warning("%d workers must share %d GPU%s", workers, seats * ranks, "s" * (seats * ranks > 1))
    settings: list[dict[str, object]] = []
    for seat in (index % seats for index in range(workers)):
        sharing = len(range(seat, workers, seats))
        fraction = config.mem_fraction_static or (SHARED_GPU_FRACTION / sharing if sharing > 1 else None)
        first = config.base_gpu_id + seat * ranks
        settings.append({"device": config.device, "base_gpu_id": first, "mem_fraction_static": fraction})
    return settings


def share_cores(cores: list[set[int]], workers: int) -> list[list[set[int]]]:
    """Neighbouring cores for each worker. With too few, workers take turns on single ones."""
    if workers > len(cores):
        return [[cores[index % len(cores)]] for index in range(workers)]
    edges = [-(-len(cores) * index // workers) for index in range(workers + 1)]
    return [cores[edges[index] : edges[index + 1]] for index in range(workers)]


async def _serve(
    arguments: argparse.Namespace, settings: RouterSettings, listener: socket.socket, shares: list[dict[str, object]]
) -> None:
    from pdserve.ipc.request import Address
    from pdserve.system import machine
    from router.app import serve

    signals, roles = ShutdownSignals(), ["prefill"] * arguments.prefill + ["decode"] * arguments.decode
    loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(arguments.host, arguments.host)
    url = f"http://{Address(loopback, listener.getsockname()[1])}"
    cores = machine.physical_cores()[: machine.default_threads()]
    if len(roles) > len(cores):
        log.warning("%d workers must share %d cores", len(roles), len(cores))
    common = flags.values(arguments, FORWARDED) | {"api_key": None, "mem_fraction_static": None}
    common |= {"port": 0, "bootstrap_port": 0, "lb_url": url}
    spawners = [
        partial(spawn, role, common | share, set().union(*own))
        for role, own, share in zip(roles, share_cores(cores, len(roles)), shares, strict=True)
    ]
    supervisor = None
    try:
        async with serve(listener, settings) as state:
            supervisor = Supervisor(state, spawners)
            await supervisor.run(asyncio.create_task(lb.until_stopped(state, signals)), url)
        if not (
            signals.stop.is_set() or state.registry.model_index.starting
        ):  # for what clients have sent to workers directly
            await lb.unless_stopped(supervisor.drain_children(), signals)
    finally:
        if supervisor is not None:
            await supervisor.stop_children()
