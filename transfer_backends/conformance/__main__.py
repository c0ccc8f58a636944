"""Runs every conformance check on one backend, from the command line."""

import argparse
import re
import sys

from transfer_backends import TransferError, load, names
from transfer_backends.conformance import CHECKS, ConformanceError, run


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither cpu nor a GPU such as cuda:0")
    return text


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m transfer_backends.conformance", description="Check a transfer backend, on this machine."
    )
    parser.add_argument("backend", help=f"one of {', '.join(names())}")
    parser.add_argument("--transfer-protocol", dest="protocol", help="one of the backend's protocols")
    parser.add_argument("--ib-device", help="RDMA devices, with commas between")
    parser.add_argument("--host", default="127.0.0.1", help="an address of this machine (default: 127.0.0.1)")
    text = "where each side's memory is: cpu or cuda:N (default: the first kind that the backend takes)"
    parser.add_argument("--devices", nargs=2, metavar=("SENDER", "RECEIVER"), type=_device, help=text)
    options = vars(parser.parse_args())
    backend = options.pop("backend")
    failures = 0
    for check in CHECKS:
        try:
            run(check, backend, **options)
        except ConformanceError as error:
            failures += 1
            print(f"FAILED  {check.replace('_', ' ')}: {error}", flush=True)
        except TransferError as error:
            print(f"error: {backend} cannot run: {error}", file=sys.stderr)
            return 2
        else:
            verdict = "ok" if load(backend).moves_bytes else "ran"  # with no bytes to compare, it proves less
            print(f"{verdict:<8}{check.replace('_', ' ')}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
