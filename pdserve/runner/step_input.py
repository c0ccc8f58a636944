"""The step input: what the leader sends a replica's ranks for one step. It holds only what they do not know yet.

A rank knows a sequence by an id, from its first step until that id is `released`. It keeps the sequence's page tables,
and the rank that samples also its sampling parameters and the tokens that penalties count. A sequence that is
preempted is released, and comes back under a new id.

`engine/step_builder.py` writes step inputs, and `input_batch.py` turns them into the model's `ForwardBatch`.
"""

import msgspec

from pdserve.sampling.inputs import SamplingInput
from pdserve.state.layout import CacheGroup


class PageTableUpdate(msgspec.Struct, frozen=True, array_like=True):
    """A change to a sequence's page table in one cache group. Pages are added at its end, and dropped at its start."""

    seq_id: int
    cache_group: CacheGroup
    start: int  # the pages before this one, counted from the sequence's first token, have left its sliding window
    new_pages: list[int]


class StepInput(msgspec.Struct, tag=True, omit_defaults=True):
    """One step. Ranks must get every one, in order. The rank that samples answers it with a `StepOutput`."""

    # Changes to what the ranks keep, in this order:
    released: list[int] = []  # sequences to forget
    page_table_updates: list[PageTableUpdate] = []
    pages_to_zero: list[tuple[CacheGroup, int]] = []
    pages_to_copy: list[tuple[CacheGroup, int, int]] = []  # from and to

    # One entry for each sequence in the step:
    seq_ids: list[int] = []
    query_lens: list[int] = []  # the tokens that this step computes
    seq_lens: list[int] = []  # with those

    input_ids: list[int] = []  # the sequences' new tokens, end to end
    logits_indices: list[int] = []  # the rows of `input_ids` whose logits are wanted

    # When steps overlap, the leader does not know a token that the step before is still sampling. Each entry is a row
    # of `input_ids`, and the index of the sample that fills it on the device.
    future_tokens: list[tuple[int, int]] = []
    # Copies of recurrent state for the prefix cache, by sequence id: into which page, and after how many new tokens.
    snapshots: dict[int, tuple[int, int]] = {}

    sampling: SamplingInput | None = None  # for the rank that samples
