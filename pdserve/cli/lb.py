"""`pdserve lb`: the load balancer."""

import argparse
import asyncio
import dataclasses
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple

from pdserve.cli import flags
from pdserve.cli.usage import UsageError
from pdserve.errors import StartupError
from pdserve.system import tracing
from pdserve.system.cluster_key import accepted_tokens, header_value, read_keys
from pdserve.system.logs import configure_logging
from pdserve.system.network import listen
from pdserve.system.processes import ShutdownSignals, raise_descriptor_limit
from router.policy.policies import POLICIES
from router.protocol.health import Role
from router.settings import (
    DEFAULT_ATTEMPTS,
    DEFAULT_POLICY,
    DEFAULT_QUEUE_SIZE,
    MAX_BODY_BYTES,
    MAX_BODY_MEMORY,
    AutoBalanceSettings,
    RouterSettings,
)

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

    from router.state import RouterState

log = logging.getLogger(__name__)

DEFAULT_PORT = 8000
AUTO_BALANCE_FLAGS = ("--min-prefill", "--min-decode", "--auto-balance-interval", "--slo-tpot-ms")
ACCESS_FIELDS = ("trust_network", "allowed_hosts", "cors_allowed_origins")
TELEMETRY_FIELDS = ("log_format", "log_requests", "otlp_endpoint")


class ListedWorker(NamedTuple):
    """A worker from --prefill or --decode."""

    role: Role
    url: str
    bootstrap_port: int | None


def define(parser: argparse.ArgumentParser) -> None:
    for role, metavar in (("prefill", "URL [PORT]"), ("decode", "URL")):
        text = f"{role} workers; more may register later"
        parser.add_argument(f"--{role}", nargs="*", action="extend", default=[], metavar=metavar, help=text)
    text = "one for all prefill workers, or one each (default: ask each worker)"
    parser.add_argument("--prefill-bootstrap-ports", nargs="+", default=["none"], metavar="PORT", help=text)
    text = "also use the Kubernetes pods whose labels match this, as they come and go"
    parser.add_argument("--k8s-selector", type=_not_blank, metavar="SELECTOR", help=text)
    text = "of those pods (default: the balancer's own, or that of its kubeconfig)"
    parser.add_argument("--k8s-namespace", type=_not_blank, metavar="NAME", help=text)
    shared = ["host", "port", "api_key", "random_seed", "log_level", "request_timeout", "heartbeat_timeout"]
    flags.add(
        parser, [*shared, "drain_timeout", "cluster_key_file", *ACCESS_FIELDS, *TELEMETRY_FIELDS], port=DEFAULT_PORT
    )
    flags.add(
        parser, ["max_body_memory", "response_store_memory", "response_store_timeout"], max_body_memory=MAX_BODY_MEMORY
    )
    define_routing(parser)
    text = "a port that serves /metrics alone (default: none)"
    parser.add_argument("--prometheus-port", type=flags.PARSERS["port"], metavar="PORT", help=text)
    text = "the address of that port (default: --host)"
    parser.add_argument("--prometheus-host", type=flags.PARSERS["host"], metavar="HOST", help=text)
    parser.set_defaults(run=run)


def define_routing(parser: argparse.ArgumentParser) -> None:
    """Adds the flags for placement, overload and retries, which `up` takes as well."""
    group = parser.add_argument_group("routing")
    _add_policy_flag(group.add_argument)
    for role in ("prefill", "decode"):
        group.add_argument(f"--{role}-policy", choices=POLICIES, metavar="NAME", help=f"for {role} (default: --policy)")
    text = "never let one role's workers serve both when the other has none"
    group.add_argument("--strict-roles", action="store_true", help=text)
    text = "a decode worker prefills a request by itself if it lacks fewer than N of its tokens (default: 0, never)"
    group.add_argument("--local-prefill-below", type=_whole_number, default=0, metavar="N", help=text)
    text = "requests in flight, beyond which they queue (default: by what the workers can run)"
    group.add_argument("--max-concurrent-requests", type=flags.PARSERS["count"], metavar="N", help=text)
    text = f"requests that may queue; further ones get a 429 (default: {DEFAULT_QUEUE_SIZE})"
    group.add_argument("--queue-size", type=_whole_number, default=DEFAULT_QUEUE_SIZE, metavar="N", help=text)
    text = "seconds in the queue after which a request gets a 429 (default: none)"
    group.add_argument("--queue-timeout", type=flags.PARSERS["seconds"], metavar="SECONDS", help=text)
    text = f"workers that a request may lose in a row; 1 turns retries off (default: {DEFAULT_ATTEMPTS})"
    group.add_argument("--attempts", type=flags.PARSERS["few"], default=DEFAULT_ATTEMPTS, metavar="N", help=text)
    text = "lowers the limit on a body, in bytes (default, and at most: 32 MiB less 1 KiB)"
    group.add_argument(
        "--max-payload-size", type=flags.PARSERS["count"], default=MAX_BODY_BYTES, metavar="N", help=text
    )
    text = "for --auto-balance, the time per token at which a decode worker is full (default: its pool and batch count)"
    add_balancing_flag = define_balancing(parser)
    add_balancing_flag("--slo-tpot-ms", type=flags.PARSERS["factor"], metavar="X", help=text)


def define_policy(parser: argparse.ArgumentParser) -> None:
    """Adds --policy alone, for `plan`."""
    _add_policy_flag(parser.add_argument)


def _add_policy_flag(add_argument: Callable[..., object]) -> None:
    text = f"how a worker is chosen: {', '.join(POLICIES)} (default: {DEFAULT_POLICY})"
    add_argument("--policy", choices=POLICIES, default=DEFAULT_POLICY, metavar="NAME", help=text)


def define_balancing(parser: argparse.ArgumentParser) -> Callable[..., object]:
    """Adds the flags of --auto-balance, which `plan` takes as well. Returns their group's `add_argument`."""
    group = parser.add_argument_group("switching roles")
    group.add_argument("--auto-balance", action="store_true", help="switch workers to the role that is the bottleneck")
    for role in ("prefill", "decode"):
        text = f"the {role} workers that it always keeps (default: 1)"
        group.add_argument(f"--min-{role}", type=flags.PARSERS["few"], default=1, metavar="N", help=text)
    text = f"the least time between two switches (default: {AutoBalanceSettings.interval:g})"
    kind = flags.PARSERS["seconds"]
    group.add_argument(
        "--auto-balance-interval", type=kind, default=AutoBalanceSettings.interval, metavar="SECONDS", help=text
    )
    return group.add_argument


def auto_balance_settings(arguments: argparse.Namespace) -> AutoBalanceSettings | None:
    """The settings of --auto-balance, or None without that flag."""
    if not arguments.auto_balance:
        return None
    return AutoBalanceSettings(
        min_prefill=arguments.min_prefill,
        min_decode=arguments.min_decode,
        interval=arguments.auto_balance_interval,
        seconds_per_token=arguments.slo_tpot_ms and arguments.slo_tpot_ms / 1000,
    )


def build_settings(
    arguments: argparse.Namespace, keys: tuple[bytes, ...] = (), tracer: "Tracer | None" = None
) -> RouterSettings:
    """The balancer's settings from its flags. A field takes the flag of the same name, unless it is given here."""
    return RouterSettings(
        **flags.values(arguments, {field.name for field in dataclasses.fields(RouterSettings)}),
        tracer=tracer,
        own_names=tuple(filter(None, [arguments.host, vars(arguments).get("prometheus_host")])),
        balance=auto_balance_settings(arguments),
        cluster_tokens=accepted_tokens(keys),
        cluster_proof=header_value(keys),
        max_body_bytes=min(arguments.max_payload_size, MAX_BODY_BYTES),
        policies={
            "prefill": arguments.prefill_policy or arguments.policy,
            "decode": arguments.decode_policy or arguments.policy,
        },
    )


def listed_workers(arguments: argparse.Namespace) -> list[ListedWorker]:
    """The workers that the command line lists. Raises UsageError."""
    # In --prefill, each URL may be followed by its bootstrap port.
    prefill_urls: list[str] = []
    inline_ports: dict[int, int | None] = {}  # by the position of the URL
    for word in _words(arguments.prefill):
        last_position = len(prefill_urls) - 1
        if not (word.isdigit() or word.lower() == "none"):
            prefill_urls.append(_worker_url("--prefill", word))
        elif not prefill_urls or last_position in inline_ports:
            raise UsageError(f"--prefill: the port {word} follows no URL")
        else:
            inline_ports[last_position] = _port("--prefill", word)
    decode_urls = [_worker_url("--decode", word) for word in _words(arguments.decode)]
    ports = [_port("--prefill-bootstrap-ports", word) for word in _words(arguments.prefill_bootstrap_ports)]

    if not ports or len(ports) not in (1, len(prefill_urls)):
        raise UsageError("--prefill-bootstrap-ports takes one port for all --prefill workers, or one each")
    if arguments.k8s_namespace and not arguments.k8s_selector:
        raise UsageError("--k8s-namespace needs --k8s-selector")
    if in_both_roles := set(prefill_urls) & set(decode_urls):
        raise UsageError(f"{in_both_roles.pop()} is given as both a prefill and a decode worker")

    prefills = [
        ListedWorker("prefill", url, inline_ports.get(position, ports[position % len(ports)]))
        for position, url in enumerate(prefill_urls)
    ]
    return prefills + [ListedWorker("decode", url, None) for url in decode_urls]


def run(arguments: argparse.Namespace) -> None:
    import uvloop

    listener = listen(arguments.host, arguments.port, "--port")
    metrics_listener = None
    if arguments.prometheus_port is not None:
        metrics_host = arguments.prometheus_host or arguments.host
        metrics_listener = listen(metrics_host, arguments.prometheus_port, "--prometheus-port")
    configure_logging("lb", arguments.log_level, arguments.log_format)
    keys = read_keys(arguments.cluster_key_file)
    flags.log_unused(arguments)
    raise_descriptor_limit()
    with tracing.open_tracer(arguments.otlp_endpoint, "lb") as tracer:
        uvloop.run(_serve(arguments, build_settings(arguments, keys, tracer), listener, metrics_listener))


async def until_stopped(state: "RouterState", signals: ShutdownSignals) -> None:
    """Returns when the balancer has drained after a SIGTERM, or at once on a signal to stop."""
    await signals.drain.wait()
    if not signals.stop.is_set():
        await unless_stopped(state.drain(), signals)


async def unless_stopped(work: Awaitable[object], signals: ShutdownSignals) -> None:
    """Awaits `work`, but cancels it on a signal to stop."""
    tasks = [asyncio.ensure_future(work), asyncio.ensure_future(signals.stop.wait())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()


def _whole_number(text: str) -> int:
    if not (text.isdecimal() and len(text) < 19):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def _not_blank(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty")
    return text.strip()


def _words(values: list[str]) -> list[str]:
    return " ".join(values).replace(",", " ").split()


def _worker_url(flag: str, text: str) -> str:
    from router.workers.worker import worker_url

    try:
        return worker_url(text)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from error


def _port(flag: str, text: str) -> int | None:
    try:
        return None if text.lower() == "none" else int(flags.PARSERS["port"](text))
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"{flag}: {error}") from error


async def _serve(
    arguments: argparse.Namespace,
    router_settings: RouterSettings,
    listener: socket.socket,
    metrics_listener: socket.socket | None,
) -> None:
    from pdserve.config import Address
    from router.app import serve

    signals = ShutdownSignals()
    async with serve(listener, router_settings, metrics_listener) as state:
        for worker in arguments.members:
            state.registry.add(worker.role, worker.url, worker.bootstrap_port)
        log.info("listening on http://%s", Address(arguments.host, listener.getsockname()[1]))
        if arguments.k8s_selector is None:
            await until_stopped(state, signals)
        else:
            await _discover_until_stopped(arguments, state, signals)


async def _discover_until_stopped(
    arguments: argparse.Namespace, state: "RouterState", signals: ShutdownSignals
) -> None:
    try:
        from router.workers.kubernetes import DiscoveryError, KubernetesDiscovery
    except ImportError as error:
        raise StartupError(f"--k8s-selector needs the extra k8s: pip install '.[k8s]' ({error})") from None

    discovery = KubernetesDiscovery(state.registry, arguments.k8s_selector, arguments.k8s_namespace)
    tasks = [asyncio.create_task(discovery.run()), asyncio.create_task(until_stopped(state, signals))]
    try:
        await next(asyncio.as_completed(tasks))
    except DiscoveryError as error:
        raise StartupError(str(error)) from None
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
