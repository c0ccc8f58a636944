"""Turns a command line in another program's spellings into one in ours, before it is parsed."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple


class UsageError(Exception):
    """A command line that cannot be followed."""


class Given(NamedTuple):
    flag: str
    values: list[str]
    words: list[str]  # as typed


def split(words: Sequence[str]) -> list[Given]:
    """Each flag with the words up to the next. No command takes a positional argument."""
    flags: list[Given] = []
    for word in words:
        if word.startswith("--") or word == "-h" or not flags:
            flag, equals, value = word.partition("=")
            flags.append(Given(flag, [value] * bool(equals), [word]))
        else:
            flags[-1].values.append(word)
            flags[-1].words.append(word)
    return flags


@dataclass(frozen=True)
class Spellings:
    """Lists are words in one string. A pattern is a flag or `flag=value`, with a shell's wildcards."""

    aliases: Mapping[str, str]  # our flag: its other names
    values: Mapping[str, str]  # our flag with their value: what it means here
    unused: Mapping[str, str]  # a reason: patterns that change no result
    neutral: str  # patterns for the values with which a refused flag asks for nothing
    refused: Mapping[str, str]  # what we lack: patterns that ask for it
    implied: Mapping[str, str] = field(default_factory=dict)  # their flag: a default that comes with it

    def translate(
        self, words: Sequence[str], moot: Collection[str] = (), renamed: Mapping[str, str] | None = None
    ) -> tuple[list[str], list[str]]:
        """Our words, and the flags that have no effect. An alias of a `moot` flag is one of those."""
        ours = {alias: flag for flag, aliases in self.aliases.items() for alias in aliases.split()} | dict(
            renamed or {}
        )
        translated: list[str] = []
        unused, refusals = [], dict[str, list[str]]()
        for typed, values, spelled in split(words):
            flag = ours.get(typed, typed)
            pair = f"{flag}={' '.join(values)}"
            lack = next((lack for lack, patterns in self.refused.items() if _matches(patterns, flag, pair)), None)
            idle = _matches(" ".join([self.neutral, *self.unused.values()]), flag, pair)
            if idle or (flag != typed and flag in moot):
                unused.append(typed)
            elif lack is not None:  # only a value that we list is quoted, since another may be a secret
                by_name = _matches(re.sub(r"\S+=\S+", "", self.refused[lack]), flag, flag)
                refusals.setdefault(lack, []).append(typed if by_name else f"{typed} {values[0]}")
            else:
                meaning = self.values.get(" ".join([flag, *values]))
                translated += meaning.split() if meaning else [flag + spelled[0].removeprefix(typed), *spelled[1:]]
                translated[:0] = self.implied.get(typed, "").split()  # in front, where any other value overrides it
        if refusals:
            raise UsageError(". ".join(refusal(", ".join(flags), lack) for lack, flags in refusals.items()))
        return translated, list(dict.fromkeys(unused))


def refusal(names: str, lack: str) -> str:
    return f"{names}: pdserve does not support {lack}"


def _matches(patterns: str, flag: str, pair: str) -> bool:
    return any(fnmatchcase(pair if "=" in pattern else flag, pattern) for pattern in patterns.split())
