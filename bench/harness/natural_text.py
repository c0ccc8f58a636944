"""Windows of a natural text, on which to score a model's predictions."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import transformers

from pdserve.system.text_files import read_text


def add_text_flags(parser: argparse.ArgumentParser, windows: int) -> None:
    parser.add_argument("--text", type=Path, help="default: the language reference that comes with Python")
    parser.add_argument("--windows", type=int, default=windows, help="how many are taken, evenly spread over the text")


def text_windows(arguments: argparse.Namespace, model: Path, length: int) -> list[list[int]]:
    """The token ids of `--windows` windows of `--text`, each `length` long."""
    text = read_text(arguments.text) if arguments.text else " ".join(" ".join(topics.values()).split())
    tokens = transformers.AutoTokenizer.from_pretrained(model).encode(text, verbose=False)
    if not 0 < length * arguments.windows <= len(tokens):
        raise SystemExit(f"error: the text has {len(tokens)} tokens, so --windows must be 1 to {len(tokens) // length}")
    stride = len(tokens) // arguments.windows
    return [tokens[index * stride : index * stride + length] for index in range(arguments.windows)]
