"""The `pdserve` command. Each subcommand imports what it needs when it runs, so that help is instant."""

import argparse
import os
import sys
from typing import NoReturn

from pdserve import __version__
from pdserve.cli import doctor, lb, up, worker
from pdserve.errors import StartupError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see `{self.prog} --help`)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="pdserve", description="Serve an LLM with prefill and decode on separate workers.")
    parser.add_argument("--version", action="version", version=f"pdserve {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        # No abbreviations: a new flag must never change what an old command line means.
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    up.define(command("up", "run a whole cluster on this machine"))
    worker.define(command("prefill", "run a worker that computes prompts and hands their state over"), "prefill")
    worker.define(command("decode", "run a worker that receives state and generates the answers"), "decode")
    lb.define(command("lb", "run the load balancer"))
    worker.define(command("serve", "run one worker that does both prefill and decode"), "colocated")
    doctor.define(command("doctor", "say which backends, devices and kernels work here, or measure a link"))
    return parser


def main() -> NoReturn:
    arguments, status = build_parser().parse_args(), 0
    try:
        arguments.run(arguments)
    except StartupError as error:
        print(f"error: {error}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        status = 130
    sys.stdout.flush()
    os._exit(status)  # a normal exit would wait for a download's threads, which cannot be interrupted
