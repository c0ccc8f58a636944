"""Mistakes on a command line, and its flags as they were typed, before argparse sees them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

FLAG_START = re.compile(r"--|-[A-Za-z]")  # a negative number is a value


class UsageError(Exception):
    """A command line that cannot be followed. The command prints this, and exits with 2."""


class GivenFlag(NamedTuple):
    """One flag on a command line, with its values."""

    flag: str
    values: list[str]
    words: list[str]  # all of it, as typed


def split_flags(words: Sequence[str]) -> list[GivenFlag]:
    """Each flag with the words up to the next. No command takes a positional argument."""
    flags: list[GivenFlag] = []
    for word in words:
        if FLAG_START.match(word) or not flags:
            flag, equals, value = word.partition("=")
            flags.append(GivenFlag(flag, [value] if equals else [], [word]))
        else:
            flags[-1].values.append(word)
            flags[-1].words.append(word)
    return flags
