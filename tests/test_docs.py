"""The docs list the public surface, so they must keep up with it."""

import re
from pathlib import Path

import transfer_backends
from pdserve.api.metrics import COUNTERS
from pdserve.cli import flags

DOCS = Path(__file__).parents[1] / "docs"


def test_every_flag_is_documented():
    assert set(map(flags.spelling, flags.FIELDS)) <= set(
        re.findall(r"`(--[a-z-]+)`", (DOCS / "commands.md").read_text())
    )


def test_every_counter_is_documented():
    assert {f"pdserve_{name}_total" for name in COUNTERS} <= set(re.findall(r"\w+", (DOCS / "api.md").read_text()))


def test_every_name_of_the_backend_interface_is_documented():
    assert set(transfer_backends.__all__) <= set(re.findall(r"\w+", (DOCS / "writing-a-backend.md").read_text()))
