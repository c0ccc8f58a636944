"""`pdserve status`: what a balancer's page shows, in a terminal."""

import argparse
import json
import urllib.error
import urllib.request
from collections import Counter
from http.client import HTTPException
from typing import Any

from pdserve.cli import flags, lb
from pdserve.errors import StartupError, one_line
from pdserve.system.terminal import print_table, printable

ANSWER_SECONDS = 10
MAX_ROWS = 10  # of switches, and of requests
STAGES = ("admission", "queue", "prefill", "transfer", "decode")


def define(parser: argparse.ArgumentParser) -> None:
    default_url = f"http://127.0.0.1:{lb.DEFAULT_PORT}"
    text = f"of the balancer (default: {default_url})"
    parser.add_argument("url", nargs="?", type=flags.PARSERS["url"], default=default_url, metavar="URL", help=text)
    flags.add(parser, ["api_key"])
    parser.add_argument("--json", action="store_true", help="print the balancer's /status as it is")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    status = _fetch(arguments.url, arguments.api_key)
    if arguments.json:
        print(json.dumps(status, indent=2))
        return
    counts = f"{status['open_requests']} open requests, {status['queued_requests']} of them not yet at a worker"
    print(f"The balancer {'is draining, with' if status['draining'] else 'has'} {counts}.")
    _show_workers(status["workers"])
    for balance in status.get("balance", ()):
        print("\nAuto-balance of", printable(f"{balance['model']}: {balance['verdict']}"))
    switches = status.get("switches", ())[:MAX_ROWS]
    print_table(
        "Switched|To|Seconds ago|Why", ([s["url"], s["role"], f"{s['age']:,.0f}", s["reason"]] for s in switches)
    )
    print_table("From|To|Backend|Transfers|MB|Wait, ms", map(_transfer_row, status["transfers"]))
    names = {"first_token": "First token", "per_token": "Each further token"}
    latencies = (
        [names[name], *map(_ms, percentiles.values())] for name, percentiles in status["latency"].items() if percentiles
    )
    print_table(f"Last {len(status['points'])} answers, ms|Median|90%|99%", latencies)
    print_table(
        "|".join(["Request, ms", "Status", *map(str.title, STAGES), "All"]),
        map(_request_row, status["requests"][:MAX_ROWS]),
    )


def _fetch(url: str, key: str | None) -> dict[str, Any]:
    request = urllib.request.Request(f"{url}/status")
    if key is not None:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        with urllib.request.urlopen(request, timeout=ANSWER_SECONDS) as response:
            status = json.load(response)
    except urllib.error.HTTPError as error:
        if error.code == 401:
            raise StartupError(f"{url} needs its API key, in --api-key or PDSERVE_API_KEY") from None
        raise StartupError(f"{url}/status answers {error.code}. Is that a balancer?") from None
    except (OSError, HTTPException) as error:
        raise StartupError(f"cannot reach {url}: {one_line(error)}") from None
    except ValueError:
        status = None
    if not (isinstance(status, dict) and {"workers", "transfers", "latency"} <= status.keys()):
        raise StartupError(f"{url} is not a pdserve balancer")
    return status


def _show_workers(workers: list[dict[str, Any]]) -> None:
    heads = "Worker|Role|Model|Status|Requests|Queued tokens|Pool|Quarantined"
    rows = list(map(_worker_row, workers))
    accept_lengths = [worker.get("spec_accept_length") for worker in workers]
    if any(accept_lengths):
        heads += "|Accept length"
        for row, accept_length in zip(rows, accept_lengths, strict=True):
            row.append(f"{accept_length:.2f}" if accept_length else "")
    print_table(heads, rows)


def _worker_row(worker: dict[str, Any]) -> list[object]:
    pool = f"{worker['pool_use']:.0%}"
    role = f"{worker['role']}, alone" if worker["serves_both_roles"] else worker["role"]
    load = worker["requests"], worker["waiting_tokens"], pool, worker["quarantined_tokens"]
    return [worker["pod"] or worker["url"], role, worker["model"] or "", worker["status"], *load]


def _transfer_row(link: dict[str, Any]) -> list[object]:
    sizes = link["count"], f"{link['bytes'] / 1e6:.1f}", _ms(link["wait"])
    return [link["prefill"], link["decode"], link["backend"], *sizes]


def _request_row(request: dict[str, Any]) -> list[object]:
    seconds = Counter[str]()
    for bar in request["bars"]:
        seconds[bar["stage"]] += bar["seconds"]
    times = [*(seconds[stage] for stage in STAGES), request["seconds"]]
    return [request["id"], request["status"] or "open", *map(_ms, times)]


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.1f}"
