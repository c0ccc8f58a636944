"""`pdserve up`: workers as child processes, and the load balancer in this one."""

import argparse
import asyncio
import dataclasses
import logging
import math
import os
import secrets
import socket
from functools import partial
from itertools import pairwise

from pdserve.cli import flags, lb
from pdserve.cli.children import pass_keys, spawn
from pdserve.cli.sglang import environment
from pdserve.cli.supervisor import Supervisor
from pdserve.config import DEFAULT_POOL_FRACTION, WorkerConfig
from pdserve.system.cluster_key import REGISTRATION_VARIABLE, read_keys
from pdserve.system.logs import configure_logging
from pdserve.system.network import listen
from pdserve.system.processes import ShutdownSignals, raise_descriptor_limit
from pdserve.system.topology import Topology
from router.settings import RouterSettings

log = logging.getLogger(__name__)

FORWARDED = flags.in_scopes("model", "transfer")
ALL_POOLS_FRACTION = 0.6  # of the free memory, for the pools of all the workers on a CPU
SHARED_GPU_FRACTION = 0.75  # for the weights and pools of all its workers; the rest is for their steps


def define(parser: argparse.ArgumentParser) -> None:
    for role in ("prefill", "decode"):
        text = f"{role} workers (default: 1)"
        parser.add_argument(f"--{role}", type=flags.PARSERS["few"], default=1, metavar="N", help=text)
    flags.add(parser, ["host", "port", *lb.ACCESS_FIELDS, *FORWARDED], port=lb.DEFAULT_PORT)
    lb.define_routing(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    import uvloop

    from pdserve.api.input.served_model import check_flags
    from pdserve.handover.data import backend_choice
    from pdserve.models.loading.folder import read_quant_config
    from pdserve.models.loading.hub import locate_served_model
    from pdserve.models.loading.quantization_flag import online_method
    from pdserve.system import devices, tracing

    configure_logging("up", arguments.log_level, arguments.log_format)
    config = devices.resolve_config("prefill", flags.values(arguments, FORWARDED))
    flags.log_unused(arguments, config)
    backend_choice.choose_backends(config)
    check_flags(config)
    listener = listen(arguments.host, arguments.port, "--port")
    keys = read_keys(arguments.cluster_key_file)
    arguments.cluster_key_file = None  # it may be a pipe, so the workers must not read it again
    pass_keys(keys, arguments.api_key)
    token = os.environ[REGISTRATION_VARIABLE] = secrets.token_hex(32)
    for name in environment.SGLANG_VARIABLES:
        os.environ.pop(name, None)  # they are flags by now
    raise_descriptor_limit()
    # One download, and one error, for all the workers.
    folder = locate_served_model(config)
    online_method(read_quant_config(folder), config.quantization)
    num_workers = arguments.prefill + arguments.decode
    memory_flags = share_memory(config, num_workers, devices.count_devices(config.device))
    with tracing.open_tracer(arguments.otlp_endpoint, "lb") as tracer:
        settings = dataclasses.replace(lb.build_settings(arguments, keys, tracer), registration_token=token)
        uvloop.run(_serve(arguments, settings, listener, memory_flags))


def share_memory(config: WorkerConfig, num_workers: int, num_gpus: int) -> list[dict[str, object]]:
    """The flags that give each worker its device and its part of the memory. With too few GPUs, several share one."""
    if config.device == "cpu":
        if config.max_total_tokens:
            pool_fraction = 1 / num_workers
        else:
            pool_fraction = min(DEFAULT_POOL_FRACTION, ALL_POOLS_FRACTION / num_workers)
        return [{"device": "cpu", "pool_memory_fraction": config.pool_memory_fraction or pool_fraction}] * num_workers

    # A worker takes a set of GPUs, one for each rank. The sets are dealt out in turn.
    num_ranks = Topology.from_config(config).world_size
    num_sets = max(1, (num_gpus - config.base_gpu_id) // num_ranks)
    if num_workers > num_sets:
        num_used = num_sets * num_ranks
        log.warning("%d workers must share %d GPU%s", num_workers, num_used, "s" if num_used > 1 else "")
    worker_flags: list[dict[str, object]] = []
    for index in range(num_workers):
        gpu_set = index % num_sets
        num_sharing = len(range(gpu_set, num_workers, num_sets))
        fraction = config.mem_fraction_static or (SHARED_GPU_FRACTION / num_sharing if num_sharing > 1 else None)
        first_gpu = config.base_gpu_id + gpu_set * num_ranks
        worker_flags.append({"device": config.device, "base_gpu_id": first_gpu, "mem_fraction_static": fraction})
    return worker_flags


def share_cores(cores: list[set[int]], num_workers: int) -> list[list[set[int]]]:
    """Neighbouring cores for each worker. With too few, workers take turns on single ones."""
    if num_workers > len(cores):
        return [[cores[index % len(cores)]] for index in range(num_workers)]
    edges = [math.ceil(len(cores) * index / num_workers) for index in range(num_workers + 1)]
    return [cores[start:end] for start, end in pairwise(edges)]


async def _serve(
    arguments: argparse.Namespace,
    settings: RouterSettings,
    listener: socket.socket,
    memory_flags: list[dict[str, object]],
) -> None:
    from pdserve.config import Address
    from pdserve.system import machine
    from router.app import serve

    signals = ShutdownSignals()
    roles = ["prefill"] * arguments.prefill + ["decode"] * arguments.decode
    loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(arguments.host, arguments.host)
    url = f"http://{Address(loopback, listener.getsockname()[1])}"
    cores = machine.physical_cores()[: machine.default_threads()]
    if len(roles) > len(cores):
        log.warning("%d workers must share %d cores", len(roles), len(cores))
    common_flags = flags.values(arguments, FORWARDED) | {"api_key": None, "mem_fraction_static": None}
    common_flags |= {"port": 0, "bootstrap_port": 0, "lb_url": url}
    spawners = [
        partial(spawn, role, common_flags | own_flags, set().union(*own_cores))
        for role, own_cores, own_flags in zip(roles, share_cores(cores, len(roles)), memory_flags, strict=True)
    ]
    supervisor = None
    try:
        async with serve(listener, settings) as state:
            supervisor = Supervisor(state, spawners)
            await supervisor.run(asyncio.create_task(lb.until_stopped(state, signals)), url)
        # The workers may still have requests that clients sent to them directly.
        if not (signals.stop.is_set() or state.registry.model_index.starting):
            await lb.unless_stopped(supervisor.drain_children(), signals)
    finally:
        if supervisor is not None:
            await supervisor.stop_children()
