"""Keeps the target's hidden states until a draft head has read them.

The target's forward pass leaves a row for each of its tokens. Each sequence's last `NUM_HIDDEN_STATES` then go to its
page in the HIDDEN cache group, where position `p` has the row `p % NUM_HIDDEN_STATES`.
"""

from dataclasses import replace

import torch
from torch import Tensor

from pdserve.kernels.copies import upload_indices
from pdserve.layers.decoder import Decoder
from pdserve.layers.draft_head import DraftHead
from pdserve.runner.input_batch import InputBatch
from pdserve.runner.step_input import DrafterInput, StepInput
from pdserve.state.layout import NUM_HIDDEN_STATES, CacheGroup, StateSpec
from pdserve.state.pool import StatePool


def hidden_states_spec(head: DraftHead) -> tuple[StateSpec, int]:
    """The page of hidden states, as the state of one more layer after the head's own. Every rank has all of it."""
    spec = StateSpec("hidden_states", heads=1, sides=NUM_HIDDEN_STATES, dim=head.hidden_size, recurrent=True)
    return spec, 1 + max(layer for _, layer in head.state_specs())


class RowBuffer:
    """Rows that enter or leave a forward pass. They have a fixed address, so a recording or a graph can reach them."""

    def __init__(self, head: DraftHead, max_rows: int) -> None:
        self._kernels = head.kernels
        self.rows = torch.empty(max_rows, head.hidden_size, device=head.kernels.device)
        if not self.rows.is_cpu:
            self.rows.zero_()  # a CUDA graph also reads those of its padding

    def write(self, x: Tensor) -> None:
        """Within a forward pass: copies `x` to the first rows."""

        def write(rows: Tensor) -> Tensor:
            self.rows[: len(rows)] = rows
            return rows[:, :0]  # a host call must have a result

        self._kernels.host_call(write, x, len(x), 0)

    def read(self, column: Tensor) -> Tensor:
        """Within a forward pass: a row for each entry of a column of the batch."""
        return self._kernels.host_call(
            lambda entries: self.rows[: len(entries)], column, len(column), self.rows.shape[1]
        )


class TargetHiddenStates:
    """The hidden states that a head takes from the target: those of the last step, and those in the HIDDEN pages."""

    def __init__(self, head: DraftHead, pool: StatePool, input_batch: InputBatch, max_tokens: int) -> None:
        """`pool` is as the drafter sees it, and `max_tokens` the most in one of the target's steps."""
        self._head = head
        self._page_tables = input_batch.page_tables[CacheGroup.HIDDEN]
        self._saved = pool.layer(*hidden_states_spec(head)).view(-1, head.hidden_size)
        self._of_step = RowBuffer(head, max_tokens)

    def taken_from(self, target: Decoder) -> Decoder:
        """The target, with a forward pass that leaves its hidden states here."""
        return replace(target, on_features=lambda features: self._of_step.write(self._head.combine_features(features)))

    def gather(self, step: StepInput, inputs: DrafterInput, out: Tensor) -> None:
        """Fills a row of `out` for each token of the head's first pass. It must come before the step's `save`."""
        # For each sequence of the target's pass: its first position there, and the row that position 0 would have.
        computed = {}
        end = 0
        for seq_id, query_len, seq_len in zip(step.seq_ids, step.query_lens, step.seq_lens, strict=True):
            end += query_len
            computed[seq_id] = seq_len - query_len, end - seq_len

        from_pages = _RowMoves()
        from_step = _RowMoves()
        end = 0
        for seq_id, query_len, seq_len in zip(inputs.seq_ids, inputs.query_lens, inputs.seq_lens, strict=True):
            end += query_len
            first_computed, step_offset = computed.get(seq_id, (seq_len, 0))
            for position in range(seq_len - query_len, seq_len):
                out_row = end - seq_len + position
                if position < first_computed:
                    from_pages.add(self._saved_row(seq_id, position), out_row)
                else:
                    from_step.add(step_offset + position, out_row)
        from_pages.copy(self._saved, out)
        from_step.copy(self._of_step.rows, out)

    def save(self, step: StepInput) -> None:
        """Writes the last hidden states that the step has computed of each sequence to its page, if it has one."""
        moves = _RowMoves()
        end = 0
        for seq_id, query_len, seq_len in zip(step.seq_ids, step.query_lens, step.seq_lens, strict=True):
            end += query_len
            if seq_id in self._page_tables:
                for position in range(seq_len - min(query_len, NUM_HIDDEN_STATES), seq_len):
                    moves.add(end - seq_len + position, self._saved_row(seq_id, position))
        moves.copy(self._of_step.rows, self._saved)

    def _saved_row(self, seq_id: int, position: int) -> int:
        return self._page_tables[seq_id].pages[0] * NUM_HIDDEN_STATES + position % NUM_HIDDEN_STATES


class _RowMoves:
    """Rows to copy from one matrix to another, all at once."""

    def __init__(self) -> None:
        self._source_rows: list[int] = []
        self._target_rows: list[int] = []

    def add(self, source_row: int, target_row: int) -> None:
        self._source_rows.append(source_row)
        self._target_rows.append(target_row)

    def copy(self, source: Tensor, target: Tensor) -> None:
        if self._source_rows:
            source_rows, target_rows = upload_indices([self._source_rows, self._target_rows], source.device)
            target.index_copy_(0, target_rows, source.index_select(0, source_rows))
