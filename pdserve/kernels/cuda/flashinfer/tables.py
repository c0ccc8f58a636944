"""A batch's page tables, as FlashInfer takes them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdserve.kernels.copies import pinned
from pdserve.kernels.forward_batch import ForwardBatch


class PagedKVIndices(NamedTuple):
    """A batch under FlashInfer's names, as int32 vectors on the host. A sequence's queries are its last tokens."""

    qo_indptr: Tensor  # each sequence's first row, and then the number of rows
    kv_indptr: Tensor  # likewise for `kv_indices`
    kv_indices: Tensor
    kv_lens: Tensor  # counted from the sequence's first page here
    last_page_lens: Tensor  # the tokens in its last page


def paged_kv_indices(
    batch: ForwardBatch, sequences: range, page_size: int, window: int | None, device: torch.device
) -> PagedKVIndices:
    """Pages before the first query's window are left out. Padding has no pages, and FlashInfer gives it zeros."""
    starts = batch.query_start_loc.numpy()[sequences.start : sequences.stop + 1]
    lengths = batch.seq_lens.numpy()[sequences.start : sequences.stop]
    sources = batch.page_table_starts.numpy()[sequences.start : sequences.stop]
    if window:
        skipped = np.maximum(0, lengths - np.diff(starts) - window + 1) // page_size
        lengths = lengths - skipped * page_size
        sources = sources + skipped
    counts = -(-lengths // page_size)
    page_starts = np.concatenate([[0], counts.cumsum()])
    pages = batch.page_table.numpy()[np.repeat(sources - page_starts[:-1], counts) + np.arange(page_starts[-1])]
    parts = starts - starts[0], page_starts, pages, lengths, lengths - np.maximum(0, counts - 1) * page_size
    joined = pinned(torch.from_numpy(np.concatenate(parts, dtype=np.int32)), device)
    return PagedKVIndices(*joined.split([len(part) for part in parts]))


def split_into_chunks(batch: ForwardBatch, chunk_size: int, page_size: int) -> ForwardBatch:
    """The batch with a sequence for each attention chunk that has new tokens. A chunk is whole pages.

    Only the columns that `paged_kv_indices` reads are changed.
    """
    starts = batch.query_start_loc.numpy()
    lengths = batch.seq_lens.numpy()
    first_positions = np.maximum(0, lengths - np.diff(starts))
    first_chunks = first_positions // chunk_size
    counts = np.maximum(0, lengths - 1) // chunk_size - first_chunks + 1

    owners = np.repeat(np.arange(len(lengths)), counts)
    chunks = np.arange(len(owners)) + (first_chunks + counts - counts.cumsum())[owners]
    chunk_starts = chunks * chunk_size
    first_rows = starts[owners] + np.maximum(0, chunk_starts - first_positions[owners])
    return batch._replace(
        query_start_loc=torch.from_numpy(np.append(first_rows, starts[-1])),
        seq_lens=torch.from_numpy(np.minimum(chunk_size, lengths[owners] - chunk_starts)),
        page_table_starts=torch.from_numpy(batch.page_table_starts.numpy()[owners] + chunk_starts // page_size),
    )
