"""Reads the records of a dataset, from JSON Lines or from one JSON array, and names a bad one by its line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from pdserve.errors import StartupError
from pdserve.system.text_files import read_text

T = TypeVar("T")

SEPARATOR = re.compile(r"[\s,\N{BYTE ORDER MARK}]*")  # files that were joined may begin with such a mark each


def records(path: Path, kind: type[T]) -> Iterator[tuple[int, T]]:
    """Each record as a `kind`, with the number of the line on which it begins."""
    text = read_text(path).rstrip()
    array_start = re.match(r"\s*\[", text)
    decoder = json.JSONDecoder()
    position = array_start.end() if array_start else 0
    line = 1
    counted_up_to = 0
    while (position := _skip_separator(text, position)) < len(text):
        if array_start and position == len(text) - 1 and text[position] == "]":
            return
        line += text.count("\n", counted_up_to, position)
        counted_up_to = position
        try:
            value, position = decoder.raw_decode(text, position)
            record = msgspec.convert(value, kind, strict=False)
        except json.JSONDecodeError as error:
            # A line that was cut short is only noticed on the next one.
            raise bad_line(path, error.lineno if array_start else line, f"not valid JSON ({error.msg})") from None
        except (ValueError, RecursionError) as error:
            raise bad_line(path, line, str(error)) from None
        yield line, record
    if array_start:
        raise bad_line(path, text.count("\n") + 1, "the array has no end, so the file is cut short")


def bad_line(path: Path, line: int, problem: str) -> StartupError:
    return StartupError(f"{path}, line {line}: {problem}")


def _skip_separator(text: str, position: int) -> int:
    match = SEPARATOR.match(text, position)
    return match.end() if match else position
