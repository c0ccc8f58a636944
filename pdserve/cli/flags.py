"""Command-line flags from the fields of `WorkerConfig`, and of other settings like it."""

import argparse
import dataclasses
import json
import logging
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any
from urllib.parse import urlsplit

from pdserve.config import WorkerConfig, flag_name
from pdserve.ipc.request import Address
from router.guards.origins import parse_host, parse_origin

log = logging.getLogger(__name__)

MAX_SECONDS = 1e9
LEVELS = {level: level for level in ("debug", "info", "warning", "error", "critical")} | {"warn": "warning"}


def _checked(convert: Callable[[str], Any], accept: Callable[[Any], object], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if accept(value := convert(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


def _is_url(text: str) -> bool:
    url = urlsplit(text)
    return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0


def _address(text: str) -> Address:
    host, _, port = text.strip().removeprefix("tcp://").rpartition(":")
    return Address(host.strip("[]"), int(port))


def _key(text: str) -> str:
    if not (text and text.isascii() and text.isprintable() and text == text.strip()):
        raise argparse.ArgumentTypeError("a key is printable ASCII, is not empty, and has no space at either end")
    return text


PARSERS = {
    "key": _key,
    "level": _checked(lambda text: LEVELS.get(text.lower()), bool, "debug, info, warning, error or critical"),
    "amount": _checked(float, lambda x: 0 <= x < 2**63, "a number of 0 or more"),
    "text": _checked(str, len, "a name"),
    "host": _checked(lambda text: text.strip("[]"), len, "a host name or address"),
    "count": _checked(int, lambda n: 1 <= n < 2**63, "a whole number of 1 or more"),
    "integer": _checked(int, lambda n: abs(n) < 2**63, "a whole number"),
    "many": _checked(int, lambda n: 1 <= n <= 1 << 24, "a whole number from 1 to 16,777,216"),
    "few": _checked(int, lambda n: 1 <= n <= 4096, "a whole number from 1 to 4096"),
    "index": _checked(int, lambda n: 0 <= n < 4096, "a whole number from 0 to 4095"),
    "address": _checked(_address, lambda a: a.host and 0 < a.port <= 65535, "a HOST:PORT such as 10.0.0.1:5000"),
    "file": _checked(str, len, "a file's path"),
    "folder": _checked(str, len, "a folder's path"),
    "byte": _checked(int, lambda n: 0 <= n <= 255, "a whole number from 0 to 255"),
    "port": _checked(int, lambda n: 0 <= n <= 65535, "a port from 0 to 65535"),
    "fraction": _checked(float, lambda x: 0 < x <= 1, "a number above 0 and at most 1"),
    "share": _checked(float, lambda x: 0 <= x <= 1, "a number from 0 to 1"),
    "factor": _checked(float, lambda x: 1e-9 <= x <= 1e9, "a number above 0"),
    "rate": _checked(float, lambda x: 1e-9 <= x <= 1e9 or x == math.inf, "a number above 0, or inf"),
    "json": _checked(json.loads, lambda value: isinstance(value, dict), "a JSON object"),
    "seconds": _checked(float, lambda x: 1 <= x <= MAX_SECONDS, "a number of seconds of 1 or more"),
    "url": _checked(lambda text: text.strip().rstrip("/"), _is_url, "a URL such as http://127.0.0.1:8000"),
}

LISTS = {"hosts": parse_host, "origins": parse_origin}  # kinds of flag that take several values

METAVARS = {"text": "NAME", "address": "HOST:PORT", "factor": "X"}
METAVARS |= dict.fromkeys(("count", "many", "few", "byte", "index"), "N")

Fields = Mapping[str, dataclasses.Field[Any]]


class _ExtendList(argparse.Action):
    """Collects values between spaces or commas into a tuple. Its `const` parses one, and raises ValueError."""

    def __call__(self, _: object, namespace: argparse.Namespace, values: Any, option_string: object = None) -> None:
        try:
            parsed = tuple(map(self.const, " ".join(values).replace(",", " ").split()))
        except ValueError as error:
            raise argparse.ArgumentError(self, str(error)) from error
        vars(namespace)[self.dest] += parsed


def fields_of(settings: type) -> Fields:
    return {field.name: field for field in dataclasses.fields(settings) if field.metadata}


FIELDS = fields_of(WorkerConfig)


def in_scopes(*scopes: str) -> list[str]:
    return [name for name, field in FIELDS.items() if field.metadata["scope"] in scopes]


def add(
    parser: argparse._ActionsContainer, names: Collection[str], fields: Fields = FIELDS, /, **defaults: object
) -> None:
    for name in names:
        kind, text = fields[name].metadata["kind"], fields[name].metadata["help"]
        default = ({"device": "auto"} | defaults).get(name, fields[name].default)
        if kind == "switch":
            parser.add_argument(flag_name(name), action="store_true", help=text)
            continue
        if kind in LISTS:
            options = {"const": LISTS[kind], "metavar": kind.removesuffix("s").upper(), "help": text}
            parser.add_argument(flag_name(name), action=_ExtendList, nargs="*", default=default, **options)
            continue
        accepted: dict[str, Any] = {"choices": kind} if isinstance(kind, tuple) else {"type": PARSERS[kind]}
        if isinstance(kind, str):
            accepted["metavar"] = METAVARS.get(kind, kind.upper())
        shown = "" if default is None else f" (default: {default})"
        if (on_gpu := fields[name].metadata["on_gpu"]) is not None:
            default, shown = None, f" (default: {default}, and {on_gpu} on a GPU)"
        required = fields[name] is FIELDS["model"]
        parser.add_argument(flag_name(name), default=default, required=required, help=text + shown, **accepted)


def values(arguments: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in names}


def log_unused(arguments: argparse.Namespace, config: WorkerConfig | None = None) -> None:
    dropped = config is not None and config.mem_fraction_static != arguments.mem_fraction_static
    if unused := arguments.unused + ["--mem-fraction-static"] * dropped:
        log.warning("these have no effect here: %s", ", ".join(unused))
