"""A batch's page tables, in the form that FlashInfer takes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdserve.kernels.copies import staged
from pdserve.kernels.interface import Batch


class Table(NamedTuple):
    """int32 vectors on the host. A sequence's queries are its last tokens."""

    starts: Tensor  # each sequence's first row, and then the number of rows
    page_starts: Tensor  # likewise for `pages`
    pages: Tensor
    lengths: Tensor  # counted from the sequence's first page here
    tails: Tensor  # the tokens in its last page


def table_of(batch: Batch, sequences: range, page_size: int, window: int | None, device: torch.device) -> Table:
    """Pages before the first query's window are left out. Padding has no pages, and FlashInfer gives it zeros."""
    starts = batch.starts.numpy()[sequences.start : sequences.stop + 1]
    lengths = batch.lengths.numpy()[sequences.start : sequences.stop]
    sources = batch.page_starts.numpy()[sequences.start : sequences.stop]
    if window:
        skipped = np.maximum(0, lengths - np.diff(starts) - window + 1) // page_size
        lengths, sources = lengths - skipped * page_size, sources + skipped
    counts = -(-lengths // page_size)
    page_starts = np.concatenate([[0], counts.cumsum()])
    pages = batch.pages.numpy()[np.repeat(sources - page_starts[:-1], counts) + np.arange(page_starts[-1])]
    parts = starts - starts[0], page_starts, pages, lengths, lengths - np.maximum(0, counts - 1) * page_size
    joined = staged(torch.from_numpy(np.concatenate(parts, dtype=np.int32)), device)
    return Table(*joined.split([len(part) for part in parts]))
