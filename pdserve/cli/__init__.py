"""The `pdserve` command. Each subcommand is a module here, whose `define` adds its flags and whose `run` does its work.

`flags.py` makes flags of dataclass fields, `sglang/` takes SGLang's spellings, and `vllm.py` explains vLLM's.
`speculation.py` checks those of speculative decoding. `children.py` and `supervisor.py` run workers for `up`.
A subcommand imports what it needs when it runs, so that help is instant.
"""

import argparse
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from pdserve import __version__
from pdserve.cli import bench, doctor, flags, lb, plan, speculation, status, up, vllm, worker
from pdserve.cli.sglang import environment, tables, values
from pdserve.cli.usage import UsageError, split_flags
from pdserve.config import flag_name
from pdserve.errors import StartupError

WORKERS = ("serve", "prefill", "decode")
EPILOG = "SGLang's flags and variables work too: see docs/guides/sglang.md."


class CommandParser(argparse.ArgumentParser):
    """Reports a mistake in one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see `{self.prog} --help`)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = CommandParser(prog="pdserve", description="Serve an LLM with prefill and decode on separate workers.")
    parser.add_argument("--version", action="version", version=f"pdserve {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        # No abbreviations: a new flag must never change what an old command line means.
        epilog = EPILOG if name in (*WORKERS, "up", "lb") else None
        return commands.add_parser(name, help=text, description=text, epilog=epilog, allow_abbrev=False)

    up.define(command("up", "run a whole cluster on this machine"))
    worker.define(command("prefill", "run a worker that computes prompts and hands their state over"), "prefill")
    worker.define(command("decode", "run a worker that receives state and generates the answers"), "decode")
    lb.define(command("lb", "run the load balancer"))
    worker.define(command("serve", "run one worker that does both prefill and decode"), "colocated")
    status.define(command("status", "show a balancer's workers, transfers and latencies"))
    bench.define(command("bench", "measure latency, throughput and goodput of any OpenAI or SGLang server"))
    plan.define(command("plan", "say how many prefill and decode workers a workload needs, and whether that pays"))
    doctor.define(command("doctor", "say which backends, devices and kernels work here, or measure a link"))
    return parser


def parse(words: Sequence[str], variables: Mapping[str, str]) -> argparse.Namespace:
    """Parses a command line and its environment, or exits with 2 on a mistake.

    The result's `run` carries the command out, and its `unused` lists the flags and variables that have no effect.
    """
    command, *rest = words or [""]
    try:
        if command.startswith("-") and command not in ("-h", "--help", "--version"):
            raise UsageError("a command must come first, such as `pdserve serve`")
        unused: list[str] = []
        if command in WORKERS:
            command, rest = _with_mode(command, rest)
        if command in (*WORKERS, "up", "lb"):
            rest, unused = _translate(command, rest)

        arguments, unknown = build_parser().parse_known_args([command, *rest] if words else [])
        given = [each.flag for each in split_flags(rest)]
        if unknown:
            raise UsageError(f"unrecognized arguments: {_without_secrets(unknown, given)}")
        if "api_key" in arguments:
            environment.apply_api_key(arguments, variables)

        # What argparse cannot do: the checks and defaults that take several flags.
        if command in ("lb", "up") and not arguments.auto_balance:
            unused += [flag for flag in lb.AUTO_BALANCE_FLAGS if flag in given]
        if command == "lb":
            arguments.members = lb.listed_workers(arguments)
        elif command == "bench":
            unused += bench.check(arguments, given)
        elif command == "plan":
            if arguments.run is not plan.run and rest[0] != "profile":
                raise UsageError("the flags of `pdserve plan profile` come after it")
            unused += plan.check(arguments, given)
        elif command in (*WORKERS, "up"):
            values.resolve_dependent_values(command, arguments, words)
            unused = speculation.check(arguments, given, unused)
            unused += environment.apply_worker_variables(arguments, given, variables)
    except UsageError as error:
        CommandParser(prog="pdserve" if command.startswith("-") else f"pdserve {command}").error(str(error))
    arguments.command = command
    arguments.unused = unused
    return arguments


def _without_secrets(unknown: list[str], given: list[str]) -> str:
    """The unknown words that an error may quote. What follows an unknown flag or a key may be a secret."""
    if unknown_flags := [word.partition("=")[0] for word in unknown if word.startswith("--")]:
        return " ".join(unknown_flags)
    return "a word that follows no flag" if "--api-key" in given else " ".join(unknown)


def _with_mode(command: str, words: list[str]) -> tuple[str, list[str]]:
    """The command that --disaggregation-mode names, and the other words."""
    modes = [" ".join(each.values) for each in split_flags(words) if each.flag == worker.MODE]
    if not modes:
        return command, words
    if (named := {"null": "serve", "prefill": "prefill", "decode": "decode"}.get(modes[-1])) is None:
        raise UsageError(f"{worker.MODE} is prefill, decode or null, not {modes[-1]!r}")
    if command not in ("serve", named):
        raise UsageError(f"{worker.MODE} {modes[-1]} contradicts `pdserve {command}`")
    return named, [word for each in split_flags(words) if each.flag != worker.MODE for word in each.words]


def _translate(command: str, words: list[str]) -> tuple[list[str], list[str]]:
    """The words in our spellings, and those of SGLang's flags that have no effect."""
    if command == "lb":
        return tables.BALANCER.translate(words)
    vllm.refuse_flags(words)
    # SGLang's decode worker does not listen on that port, and scripts give it the one that prefill listens on.
    renamed = {"--disaggregation-bootstrap-port": "--peer-bootstrap-port"} if command == "decode" else {}
    inapplicable = [flag_name(name) for name in flags.in_scopes("transfer", "peer")] if command == "serve" else []
    return tables.WORKER.translate(words, inapplicable, renamed)


def main() -> NoReturn:
    if os.getpid() == 1:  # in a container, a signal that has no handler yet would be dropped
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    arguments = parse(sys.argv[1:], os.environ)
    exit_status = 0
    try:
        arguments.run(arguments)
    except StartupError as error:
        print(f"error: {error}", file=sys.stderr)
        exit_status = 1
    except KeyboardInterrupt:
        exit_status = 130
    sys.stdout.flush()
    os._exit(exit_status)  # a normal exit would wait for a download's threads, which cannot be interrupted
