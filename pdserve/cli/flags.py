"""Command-line flags from the fields of `WorkerConfig`, and of other settings like it."""

import argparse
import dataclasses
import json
import logging
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol
from urllib.parse import urlsplit

from pdserve.config import Address, WorkerConfig, flag_name
from router.guards.origins import parse_host, parse_origin

log = logging.getLogger(__name__)

MAX_SECONDS = 1e9
LEVELS = {level: level for level in ("debug", "info", "warning", "error", "critical")} | {"warn": "warning"}


def _checked(convert: Callable[[str], Any], accept: Callable[[Any], object], wanted: str) -> Callable[[str], Any]:
    """An argparse `type` that converts a text and checks the value. Its error says what is `wanted`."""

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


def _json_text(text: str) -> str | None:
    """A JSON object as one line of text, which is how workers and profiles get it. An empty one is None."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not JSON ({error}). In a shell, put it in single quotes."
        ) from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return json.dumps(value, separators=(",", ":")) if value else None


# For each `kind` that `config.flag` may name, the function that parses and checks its value.
PARSERS = {
    "key": _key,
    "level": _checked(lambda text: LEVELS.get(text.lower()), bool, "debug, info, warning, error or critical"),
    "amount": _checked(float, lambda x: 0 <= x < 2**63, "a number of 0 or more"),
    "text": _checked(str, len, "a name"),
    "host": _checked(lambda text: text.strip("[]"), len, "a host name or address"),
    "count": _checked(int, lambda n: 1 <= n < 2**63, "a whole number of 1 or more"),
    "integer": _checked(int, lambda n: abs(n) < 2**63, "a whole number"),
    "many": _checked(int, lambda n: 1 <= n <= 1 << 24, "a whole number from 1 to 16,777,216"),
    "mebibytes": _checked(int, lambda n: 0 <= n <= 1 << 24, "a whole number from 0 to 16,777,216"),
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
    "json_text": _json_text,
    "seconds": _checked(float, lambda x: 1 <= x <= MAX_SECONDS, "a number of seconds of 1 or more"),
    "url": _checked(lambda text: text.strip().rstrip("/"), _is_url, "a URL such as http://127.0.0.1:8000"),
}

LISTS = {"hosts": parse_host, "origins": parse_origin}  # kinds of flag that take several values

METAVARS = {"text": "NAME", "address": "HOST:PORT", "factor": "X", "json_text": "JSON"}
METAVARS |= dict.fromkeys(("count", "many", "mebibytes", "few", "byte", "index"), "N")

Fields = Mapping[str, dataclasses.Field[Any]]


class ArgumentContainer(Protocol):
    """A parser, or one of its groups."""

    def add_argument(self, *names: str, **options: Any) -> argparse.Action: ...


class _ExtendList(argparse.Action):
    """Collects values between spaces or commas into a tuple. Its `const` parses one, and raises ValueError."""

    def __call__(self, _: object, namespace: argparse.Namespace, values: Any, option_string: object = None) -> None:
        try:
            parsed = tuple(map(self.const, " ".join(values).replace(",", " ").split()))
        except ValueError as error:
            raise argparse.ArgumentError(self, str(error)) from error
        vars(namespace)[self.dest] += parsed


def fields_of(settings: type) -> Fields:
    """Those of a dataclass's fields that are flags, by name."""
    return {field.name: field for field in dataclasses.fields(settings) if field.metadata}


FIELDS = fields_of(WorkerConfig)


def in_scopes(*scopes: str) -> list[str]:
    """The names of a worker's flags that have any of these scopes. `config.flag` lists them."""
    return [name for name, field in FIELDS.items() if field.metadata["scope"] in scopes]


def add(parser: ArgumentContainer, names: Collection[str], fields: Fields = FIELDS, /, **defaults: object) -> None:
    """Adds a flag for each of the named fields. `defaults` replace theirs."""
    defaults = {"device": "auto", "speculative_algorithm": "auto"} | defaults
    for name in names:
        field = fields[name]
        parser.add_argument(flag_name(name), **_argparse_options(field, defaults.get(name, field.default)))


def _argparse_options(field: dataclasses.Field[Any], default: object) -> dict[str, Any]:
    kind = field.metadata["kind"]
    options: dict[str, Any] = {"help": field.metadata["help"]}
    if kind == "switch":
        return options | {"action": "store_true"}
    options["default"] = default
    if kind in LISTS:
        metavar = kind.removesuffix("s").upper()
        return options | {"action": _ExtendList, "nargs": "*", "const": LISTS[kind], "metavar": metavar}

    if isinstance(kind, tuple):
        options["choices"] = kind
    else:
        options |= {"type": PARSERS[kind], "metavar": METAVARS.get(kind, kind.upper())}
    if field.metadata["on_gpu"] is not None:
        options["default"] = None  # until the device is known
        options["help"] += f" (default: {default}, and {field.metadata['on_gpu']} on a GPU)"
    elif default is not None:
        options["help"] += f" (default: {default})"
    return options | {"required": field is FIELDS["model"]}


def values(arguments: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    """The parsed values of the named flags."""
    return {name: value for name, value in vars(arguments).items() if name in names}


def log_unused(arguments: argparse.Namespace, config: WorkerConfig | None = None) -> None:
    """Warns of the given flags and variables that have no effect, with any that the device of `config` has dropped."""
    unused = list(arguments.unused)
    if config is not None and config.mem_fraction_static != arguments.mem_fraction_static:
        unused.append("--mem-fraction-static")
    if unused:
        log.warning("these have no effect here: %s", ", ".join(unused))
