"""Turns a command line in SGLang's spellings into one in ours, before it is parsed."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from fnmatch import fnmatchcase

from pdserve.cli.usage import GivenFlag, UsageError, split_flags

SIZE_SUFFIXES = {"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
SUFFIXED_SIZE = re.compile(rf"(?P<number>[0-9]{{1,12}}(\.[0-9]+)?)(?P<suffix>{'|'.join(SIZE_SUFFIXES)})")


@dataclass(frozen=True)
class FlagTranslator:
    """What each of another program's flags means here.

    A list is words in one string. A pattern is a flag or `flag=value`, with a shell's wildcards.
    """

    aliases: Mapping[str, str]  # our flag: its other names
    values: Mapping[str, str]  # our flag with their value: what it means here
    unused: Mapping[str, str]  # a reason: patterns that change no result, unless the value is a refused one
    neutral: str  # patterns for the values with which a refused flag asks for nothing
    refused: Mapping[str, str]  # a feature that we lack: patterns that ask for it
    implied: Mapping[str, str] = field(default_factory=dict)  # their flag: a default that comes with it
    sizes: str = ""  # our flags whose value may have a suffix, as in 32k or 32Ki
    upper_case: str = ""  # our flags whose value may come in any case

    def translate(
        self, words: Sequence[str], inapplicable: Collection[str] = (), renamed: Mapping[str, str] | None = None
    ) -> tuple[list[str], list[str]]:
        """Our words, and the given flags that have no effect. Raises UsageError for features that we lack.

        `inapplicable` are flags of ours that this command does not take, whose aliases then have no effect. `renamed`
        maps further flags of theirs to ours.
        """
        our_flags = {alias: flag for flag, aliases in self.aliases.items() for alias in aliases.split()}
        our_flags.update(renamed or {})
        translated: list[str] = []
        unused: list[str] = []
        refusals: dict[str, list[str]] = {}
        for given in split_flags(words):
            flag = our_flags.get(given.flag, given.flag)
            if flag in self.upper_case.split():
                values = [value.upper() for value in given.values]
                given = GivenFlag(given.flag, values, [given.flag, *values])
            pair = f"{flag}={' '.join(given.values)}"
            feature = next((name for name, patterns in self.refused.items() if _matches(patterns, flag, pair)), None)
            if _matches(self.neutral, flag, pair) or (flag != given.flag and flag in inapplicable):
                unused.append(given.flag)
            elif feature is not None:  # only a value that we list is quoted, since another may be a secret
                by_name = _matches(re.sub(r"\S+=\S+", "", self.refused[feature]), flag, flag)
                refusals.setdefault(feature, []).append(given.flag if by_name else f"{given.flag} {given.values[0]}")
            elif _matches(" ".join(self.unused.values()), flag, pair):
                unused.append(given.flag)
            else:
                implied = self.implied.get(given.flag, "").split()  # it goes in front, where any other overrides it
                translated = implied + translated + self._our_words(flag, given)
        if refusals:
            raise UsageError(". ".join(refusal(", ".join(flags), feature) for feature, flags in refusals.items()))
        return translated, list(dict.fromkeys(unused))

    def _our_words(self, flag: str, given: GivenFlag) -> list[str]:
        """A given flag under our name for it, with its value as we spell that."""
        if meaning := self.values.get(" ".join([flag, *given.values])):
            return meaning.split()
        if flag in self.sizes.split() and (size := SUFFIXED_SIZE.fullmatch(" ".join(given.values))):
            return [flag, str(int(Decimal(size["number"]) * SIZE_SUFFIXES[size["suffix"]]))]
        return [flag + given.words[0].removeprefix(given.flag), *given.words[1:]]


def refusal(names: str, feature: str) -> str:
    """The error for flags or variables that ask for a feature that we lack."""
    return f"{names}: pdserve does not support {feature}"


def _matches(patterns: str, flag: str, pair: str) -> bool:
    return any(fnmatchcase(pair if "=" in pattern else flag, pattern) for pattern in patterns.split())
