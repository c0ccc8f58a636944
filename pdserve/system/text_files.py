"""Reads the text files that users bring: configs, templates, datasets and saved results."""

import json
from pathlib import Path
from typing import Any

from pdserve.errors import StartupError, one_line


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, which may have a byte-order mark and CRLF line ends. Any error names the file."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error.object, error.start) from error
    if "\0" in text:  # UTF-16 without a byte-order mark can pass for UTF-8, with a NUL beside each letter
        content = text.encode()
        raise _not_utf8(path, content, content.index(0))
    return text


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a text file."""
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"cannot read {path}: {one_line(error)}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def _not_utf8(path: Path, content: bytes, position: int) -> StartupError:
    line = content.count(b"\n", 0, position) + 1
    return StartupError(
        f"{path} is not UTF-8 text: line {line} has the byte {content[position]:#04x}. "
        "If its encoding is another, such as Windows-1252 or UTF-16, save it as UTF-8."
    )
