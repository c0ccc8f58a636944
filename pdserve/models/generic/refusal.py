"""How a model is refused that paged attention cannot represent."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pdserve.errors import StartupError, one_line
from pdserve.parallel.group import LostRankError


class UnsupportedModelError(Exception):
    """Why a model cannot run through transformers' layers, as a clause such as "it keeps recurrent state"."""


@contextmanager
def naming_refusals(family: str) -> Iterator[None]:
    """Turns an `UnsupportedModelError` into the `StartupError` that names the family."""
    try:
        yield
    except UnsupportedModelError as error:
        raise StartupError(f"{family} cannot run through transformers' layers: {error}") from error


@contextmanager
def refusing_failures(attempt: str) -> Iterator[None]:
    """Refuses the model if its code fails. `attempt` completes the words "it fails"."""
    try:
        yield
    except (UnsupportedModelError, StartupError, LostRankError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a model's code may raise anything
        raise UnsupportedModelError(f"it fails {attempt} ({type(error).__name__}: {one_line(error)})") from error
