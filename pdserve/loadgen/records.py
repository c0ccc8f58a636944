"""Reads the records of a dataset, from JSON Lines or from one JSON array, and names a bad one by its line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from pdserve.errors import StartupError
from pdserve.models.loading.files import read_text

T = TypeVar("T")

BETWEEN = re.compile(r"[\s,\ufeff]*")  # files that were joined have a byte-order mark each


def records(path: Path, kind: type[T]) -> Iterator[tuple[int, T]]:
    """Each with the line on which it begins."""
    text = read_text(path).strip("\ufeff").rstrip()
    listed = re.match(r"\s*\[", text)
    decoder, at, counted, line = json.JSONDecoder(), listed.end() if listed else 0, 0, 1
    while (at := _skip(text, at)) < len(text):
        if listed and at == len(text) - 1 and text[at] == "]":
            return
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
            record = msgspec.convert(value, kind, strict=False)
        except json.JSONDecodeError as error:
            # A line that was cut short is only noticed on the next one.
            raise bad_line(path, error.lineno if listed else line, f"not valid JSON ({error.msg})") from None
        except (ValueError, RecursionError) as error:
            raise bad_line(path, line, str(error)) from None
        yield line, record
    if listed:
        raise bad_line(path, text.count("\n") + 1, "the array has no end, so the file is cut short")


def bad_line(path: Path, line: int, problem: str) -> StartupError:
    return StartupError(f"{path}, line {line}: {problem}")


def _skip(text: str, at: int) -> int:
    match = BETWEEN.match(text, at)
    return match.end() if match else at
