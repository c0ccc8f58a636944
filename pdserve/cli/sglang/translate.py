"""Turns a command line in another program's spellings into one in ours, before it is parsed."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import NamedTuple

FLAG = re.compile(r"--|-[A-Za-z]")  # how one begins. A negative number is a value.
SIZE_SUFFIXES = {"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
SUFFIXED_SIZE = re.compile(rf"(?P<number>[0-9]{{1,12}}(\.[0-9]+)?)(?P<suffix>{'|'.join(SIZE_SUFFIXES)})")


class UsageError(Exception):
    """A command line that cannot be followed."""


class GivenFlag(NamedTuple):
    flag: str
    values: list[str]
    words: list[str]  # as typed


def split_flags(words: Sequence[str]) -> list[GivenFlag]:
    """Each flag with the words up to the next. No command takes a positional argument."""
    flags: list[GivenFlag] = []
    for word in words:
        if FLAG.match(word) or not flags:
            flag, equals, value = word.partition("=")
            flags.append(GivenFlag(flag, [value] * bool(equals), [word]))
        else:
            flags[-1].values.append(word)
            flags[-1].words.append(word)
    return flags


@dataclass(frozen=True)
class FlagTranslator:
    """Lists are words in one string. A pattern is a flag or `flag=value`, with a shell's wildcards."""

    aliases: Mapping[str, str]  # our flag: its other names
    values: Mapping[str, str]  # our flag with their value: what it means here
    unused: Mapping[str, str]  # a reason: patterns that change no result, unless the value is a refused one
    neutral: str  # patterns for the values with which a refused flag asks for nothing
    refused: Mapping[str, str]  # what we lack: patterns that ask for it
    implied: Mapping[str, str] = field(default_factory=dict)  # their flag: a default that comes with it
    sizes: str = ""  # our flags whose value may have a suffix, as in 32k or 32Ki

    def translate(
        self, words: Sequence[str], moot: Collection[str] = (), renamed: Mapping[str, str] | None = None
    ) -> tuple[list[str], list[str]]:
        """Our words, and the flags that have no effect. An alias of a `moot` flag is one of those."""
        ours = {alias: flag for flag, aliases in self.aliases.items() for alias in aliases.split()}
        ours.update(renamed or {})
        translated: list[str] = []
        unused: list[str] = []
        refusals: dict[str, list[str]] = {}
        for given in split_flags(words):
            flag = ours.get(given.flag, given.flag)
            pair = f"{flag}={' '.join(given.values)}"
            lack = next((lack for lack, patterns in self.refused.items() if _matches(patterns, flag, pair)), None)
            if _matches(self.neutral, flag, pair) or (flag != given.flag and flag in moot):
                unused.append(given.flag)
            elif lack is not None:  # only a value that we list is quoted, since another may be a secret
                by_name = _matches(re.sub(r"\S+=\S+", "", self.refused[lack]), flag, flag)
                refusals.setdefault(lack, []).append(given.flag if by_name else f"{given.flag} {given.values[0]}")
            elif _matches(" ".join(self.unused.values()), flag, pair):
                unused.append(given.flag)
            else:
                translated += self._our_words(flag, given)
                implied = self.implied.get(given.flag, "").split()
                translated = implied + translated  # in front, where any other value overrides it
        if refusals:
            raise UsageError(". ".join(refusal(", ".join(flags), lack) for lack, flags in refusals.items()))
        return translated, list(dict.fromkeys(unused))

    def _our_words(self, flag: str, given: GivenFlag) -> list[str]:
        if meaning := self.values.get(" ".join([flag, *given.values])):
            return meaning.split()
        if flag in self.sizes.split() and (size := SUFFIXED_SIZE.fullmatch(" ".join(given.values))):
            return [flag, str(int(Decimal(size["number"]) * SIZE_SUFFIXES[size["suffix"]]))]
        return [flag + given.words[0].removeprefix(given.flag), *given.words[1:]]


def refusal(names: str, lack: str) -> str:
    return f"{names}: pdserve does not support {lack}"


def _matches(patterns: str, flag: str, pair: str) -> bool:
    return any(fnmatchcase(pair if "=" in pattern else flag, pattern) for pattern in patterns.split())
