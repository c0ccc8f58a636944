"""Keeps each sequence's page tables on a rank, and builds a step's `ForwardBatch` columns from them."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate

from pdserve.kernels.forward_batch import HostBatch, empty_host_batch
from pdserve.runner.step_input import PageTableUpdate, StepInput
from pdserve.state.layout import CacheGroup

_NO_PAGE = array("i", [-1])


@dataclass(slots=True)
class _RankPageTable:
    """A rank's copy of a sequence's page table, in the batch's own type so that it is copied there in one go."""

    start: int  # the index of its first page, counted from the sequence's first token
    pages: "array[int]" = field(default_factory=lambda: array("i"))


class InputBatch:
    """The page tables of the sequences that a rank knows, by cache group and sequence id."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self.page_tables: dict[CacheGroup, dict[int, _RankPageTable]] = {group: {} for group in CacheGroup}

    def forget(self, seq_ids: Iterable[int]) -> None:
        for seq_id in seq_ids:
            for tables in self.page_tables.values():
                tables.pop(seq_id, None)

    def update(self, updates: Iterable[PageTableUpdate]) -> None:
        """Applies changes to page tables. The first for a sequence adds it."""
        for update in updates:
            tables = self.page_tables[update.cache_group]
            table = tables.get(update.seq_id)
            if table is None or update.replaces:
                table = tables[update.seq_id] = _RankPageTable(update.start)
            del table.pages[: update.start - table.start]
            table.start = update.start
            table.pages.fromlist(update.new_pages)

    def build(self, step: StepInput) -> HostBatch:
        """The columns of a step whose page table updates have been applied."""
        batch = _token_columns(step)

        # Every sequence has a table in each cache group of the model, and none in the others.
        if self.page_tables[CacheGroup.FULL]:
            self._fill_paged(batch, step, CacheGroup.FULL)
        if self.page_tables[CacheGroup.WINDOW]:
            self._fill_paged(batch.windowed, step, CacheGroup.WINDOW)
        if self.page_tables[CacheGroup.RECURRENT]:
            self._fill_recurrent(batch, step)
        return batch

    def build_for_drafter(self, tokens: StepInput, *, windowed: bool) -> HostBatch:
        """The columns of a drafter's pass. Any sliding windows of it keep all their tokens, in the same pages."""
        batch = _token_columns(tokens)
        self._fill_paged(batch, tokens, CacheGroup.DRAFT)
        if windowed:
            self._fill_paged(batch.windowed, tokens, CacheGroup.DRAFT)
        return batch

    def _fill_paged(self, batch: HostBatch, step: StepInput, cache_group: CacheGroup) -> None:
        """Fills `page_table`, `page_table_starts` and `slot_mapping`."""
        tables = self.page_tables[cache_group]
        page_size = self._page_size
        for seq_id, query_len, seq_len in zip(step.seq_ids, step.query_lens, step.seq_lens, strict=True):
            table = tables[seq_id]
            batch.page_table_starts.append(len(batch.page_table) - table.start)
            batch.page_table.extend(table.pages)

            # Within a page, the new tokens' slots are consecutive.
            position = seq_len - query_len
            while position < seq_len:
                page_index, offset = divmod(position, page_size)
                first_slot = table.pages[page_index - table.start] * page_size + offset
                num_tokens = min(page_size - offset, seq_len - position)
                batch.slot_mapping.extend(range(first_slot, first_slot + num_tokens))
                position += num_tokens

    def _fill_recurrent(self, batch: HostBatch, step: StepInput) -> None:
        """Fills `state_pages`, `snapshot_pages`, `snapshot_rows` and `draft_state_pages`."""
        tables = self.page_tables[CacheGroup.RECURRENT]
        for seq_id, query_len in zip(step.seq_ids, step.query_lens, strict=True):
            snapshot_page, snapshot_rows = step.snapshots.get(seq_id, (-1, query_len))
            batch.state_pages.extend(tables[seq_id].pages)
            batch.snapshot_pages.append(snapshot_page)
            batch.snapshot_rows.append(snapshot_rows)

            draft_pages = step.draft_state_pages.get(seq_id, [])
            batch.draft_state_pages.extend(_NO_PAGE * (query_len - len(draft_pages)))
            batch.draft_state_pages.fromlist(draft_pages)


def _token_columns(step: StepInput) -> HostBatch:
    """A batch with the columns that need no page table."""
    batch = empty_host_batch()
    batch.input_ids.fromlist(step.input_ids)
    batch.query_start_loc.extend(accumulate(step.query_lens, initial=0))
    batch.seq_lens.fromlist(step.seq_lens)
    batch.logits_indices.fromlist(step.logits_indices)
    for query_len, seq_len in zip(step.query_lens, step.seq_lens, strict=True):
        batch.positions.extend(range(seq_len - query_len, seq_len))
    return batch
