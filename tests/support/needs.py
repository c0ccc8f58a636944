"""What decides whether a test runs: what the machine has, and whether the whole matrices were asked for."""

import os

import pytest

from transfer_backends import Options, TransferError, load


def need(available, what):
    """Skip on a developer's machine; in CI, where .ci/run installs everything, fail."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_backend(name):
    """Its own message names the pip extra or the system package that is missing."""
    if name in ("mooncake", "nixl"):
        try:
            load(name).check(Options(protocol="tcp"))
        except TransferError as error:
            need(False, f"{name}: {error}")


def cases(*quick, rest=()):
    """Parameters of a test. Those in `rest` are marked `matrix`, so only `make test-all` runs them."""
    return [*quick, *(pytest.param(case, marks=pytest.mark.matrix) for case in rest)]
