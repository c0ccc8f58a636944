"""The earlier tokens that penalties count, kept on the device from step to step."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdserve.kernels.copies import upload

MAX_DEAD_SHARE = 0.25  # of the entries. Every step pays for dead ones, and compaction costs about as much as a step.


class TokenHistory:
    """The tokens of many sequences, in one append-only log of (owner, token id) entries on the device.

    An owner is a small number that stands for a sequence. A step appends one entry for each of its sequences, and tells
    the device which row of logits each owner has. So the host's work does not grow with the length of a history.
    The entries of forgotten sequences stay in the log, dead, until there are enough of them to compact it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._clear()

    def __len__(self) -> int:
        """The entries in the log, dead ones included."""
        return self._size

    def extend(self, seq_id: int, token_ids: NDArray[np.int32]) -> None:
        """Adds tokens that the host knows to one sequence."""
        if len(token_ids):
            owner = self._count_for(seq_id, len(token_ids))
            self._write(np.full(len(token_ids), owner, np.int32), self._upload(token_ids))

    def append(self, seq_ids: Iterable[int], token_ids: Tensor) -> None:
        """Adds one token to each of these sequences. The tokens are on the device, and the host need not know them."""
        owners = [self._count_for(seq_id, 1) for seq_id in seq_ids]
        self._write(np.array(owners, np.int32), token_ids)

    def locate(self, row_by_seq_id: Mapping[int, int], spare_row: int) -> tuple[Tensor, Tensor]:
        """The row of logits and the token id of every entry. Entries of other sequences get the spare row."""
        row_by_owner = np.full(len(self._counts), spare_row, np.int64)
        for seq_id, row in row_by_seq_id.items():
            if seq_id in self._owner_by_seq_id:  # a drafter may ask before a sequence has any entry
                row_by_owner[self._owner_by_seq_id[seq_id]] = row
        rows = self._upload(row_by_owner).index_select(0, self._owners[: self._size])
        return rows, self._token_ids[: self._size]

    def forget(self, seq_ids: Iterable[int]) -> None:
        """Drops these sequences. Those that it does not have are ignored."""
        for seq_id in seq_ids:
            if seq_id in self._owner_by_seq_id:
                self._num_dead += self._counts[self._owner_by_seq_id.pop(seq_id)]
        if self._num_dead > MAX_DEAD_SHARE * self._size:
            self._compact()

    def _clear(self) -> None:
        self._owners = torch.empty(0, dtype=torch.int32, device=self._device)
        self._token_ids = torch.empty(0, dtype=torch.int32, device=self._device)
        self._host_owners = np.empty(0, np.int32)  # a copy, so that compaction never waits for the device
        self._size = 0  # of the three buffers' used part
        self._owner_by_seq_id: dict[int, int] = {}
        self._counts: list[int] = []  # of each owner's entries
        self._num_dead = 0

    def _count_for(self, seq_id: int, num_tokens: int) -> int:
        """Counts new entries for a sequence, and returns its owner number."""
        owner = self._owner_by_seq_id.get(seq_id)
        if owner is None:
            owner = self._owner_by_seq_id[seq_id] = len(self._counts)
            self._counts.append(0)
        self._counts[owner] += num_tokens
        return owner

    def _write(self, owners: NDArray[np.int32], token_ids: Tensor) -> None:
        start = self._size
        stop = self._size = start + len(owners)
        if stop > len(self._host_owners):
            added = 2 * stop - len(self._host_owners)
            self._owners = torch.cat([self._owners, self._owners.new_empty(added)])
            self._token_ids = torch.cat([self._token_ids, self._token_ids.new_empty(added)])
            self._host_owners = np.concatenate([self._host_owners, np.empty(added, np.int32)])
        self._host_owners[start:stop] = owners
        self._owners[start:stop] = self._upload(owners)
        self._token_ids[start:stop] = token_ids

    def _compact(self) -> None:
        """Starts a new log with the live entries, and numbers their owners from 0 again."""
        old_owners = self._host_owners[: self._size]
        old_token_ids = self._token_ids
        old_counts = self._counts
        live = self._owner_by_seq_id
        self._clear()
        if not live:
            return
        renumbered = np.full(len(old_counts), -1, np.int32)
        for seq_id, old_owner in live.items():
            renumbered[old_owner] = self._count_for(seq_id, old_counts[old_owner])
        owners = renumbered[old_owners]
        kept = np.flatnonzero(owners >= 0)
        self._write(owners[kept], old_token_ids.index_select(0, self._upload(kept)))

    def _upload(self, values: NDArray[np.integer]) -> Tensor:
        return upload(torch.from_numpy(values), self._device)
