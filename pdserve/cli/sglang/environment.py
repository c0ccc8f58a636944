"""Takes settings from environment variables, SGLang's and ours, where their flags were not given."""

import argparse
import re
import socket
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pdserve.cli import flags
from pdserve.cli.sglang import tables
from pdserve.cli.sglang.translate import refusal
from pdserve.cli.usage import UsageError
from pdserve.config import API_KEY_VARIABLE, flag_name
from pdserve.system.network import WILDCARDS

VLLM_API_KEY = "VLLM_API_KEY"
SGLANG_VARIABLES = (
    *(*tables.VARIABLES, *tables.HOST_VARIABLES, *tables.HEARTBEAT_VARIABLES),
    *(*tables.UNUSED_VARIABLES, *tables.REFUSED_VARIABLES, *tables.MODELSCOPE_VARIABLES),
)


def apply_api_key(arguments: argparse.Namespace, environment: Mapping[str, str]) -> None:
    if arguments.api_key is None and API_KEY_VARIABLE in environment:
        arguments.api_key = _parsed("key", API_KEY_VARIABLE, environment[API_KEY_VARIABLE])


def apply_worker_variables(
    arguments: argparse.Namespace, given: Collection[str], environment: Mapping[str, str]
) -> list[str]:
    """Fills in `arguments`, and returns the variables that have no effect. An empty one is not set."""
    found = {name: value for name in SGLANG_VARIABLES if (value := environment.get(name, "").strip())}
    _refuse_unsupported(arguments, found)
    unused = [name for name in tables.UNUSED_VARIABLES if name in found]
    if arguments.api_key is None and environment.get(VLLM_API_KEY):
        unused.append(f"{VLLM_API_KEY} (set {API_KEY_VARIABLE})")

    for name, setting in tables.VARIABLES.items():
        if name in found and flag_name(setting) not in given:
            # The value is translated as that of the flag would be.
            text = tables.WORKER.values.get(f"{flag_name(setting)} {found[name]}", found[name]).rpartition(" ")[2]
            vars(arguments)[setting] = _parsed(flags.FIELDS[setting].metadata["kind"], name, text)
    if found.keys() & tables.HEARTBEAT_VARIABLES and "--heartbeat-timeout" not in given:
        arguments.heartbeat_timeout = _heartbeat_timeout(found)
    if "--advertise-host" not in given:
        unused += _apply_host(arguments, found)
    return unused


def _heartbeat_timeout(found: Mapping[str, str]) -> float:
    """SGLang's interval between heartbeats, times the failures that it allows."""
    interval, failures = (
        _parsed("amount", name, found.get(name, default)) for name, default in tables.HEARTBEAT_VARIABLES.items()
    )
    return float(min(max(interval, 2) * max(failures, 1), flags.MAX_SECONDS))


def _apply_host(arguments: argparse.Namespace, found: Mapping[str, str]) -> list[str]:
    """Sets --advertise-host by the first of SGLang's variables for it, or returns those that have no effect."""
    names = [name for name in tables.HOST_VARIABLES if name in found]
    if not names:
        return []
    name = names[0]
    if "advertise_host" not in arguments or arguments.host not in WILDCARDS or found[name] in WILDCARDS:
        return names  # the worker can be reached only where it listens
    host = _address_of(name, found[name]) if name.endswith("_NIC") else found[name]
    arguments.advertise_host = _parsed("host", name, host)
    return []


def _refuse_unsupported(arguments: argparse.Namespace, found: Mapping[str, str]) -> None:
    refused = dict(tables.REFUSED_VARIABLES)
    sources = filter(None, (arguments.model, arguments.tokenizer_path))
    if not all(Path(source).expanduser().is_dir() for source in sources):
        feature = "ModelScope; download the model, and give its folder"
        refused.update(dict.fromkeys(tables.MODELSCOPE_VARIABLES, (tables.OFF, feature)))
    for name, (allowed, feature) in refused.items():
        if name in found and not re.fullmatch(allowed, found[name], re.IGNORECASE):
            raise UsageError(refusal(f"{name}={found[name]}", feature))


def _parsed(kind: str, variable: str, text: str) -> Any:
    """A variable's value, checked as that of a flag of this kind."""
    try:
        return flags.PARSERS[kind](text)
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"{variable}: {error}") from None


def _address_of(variable: str, interface: str) -> str:
    """The address of a network interface: IPv4 if it has one, and never a link-local one."""
    import psutil

    addresses = psutil.net_if_addrs().get(interface, [])
    for family in (socket.AF_INET, socket.AF_INET6):
        for entry in addresses:
            if entry.family == family and not entry.address.startswith("fe80:"):
                return entry.address
    raise UsageError(f"{variable}: this machine has no interface {interface!r} with an address")
