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
    replaces: bool = False  # it is a new table, and no earlier page stays


class DrafterInput(msgspec.Struct, omit_defaults=True):
    """The drafter's part of a step, for the ranks of the last pipeline stage. It follows the target's forward pass.

    The first pass computes these tokens. Each pass draws a draft, which is the input of the next.
    """

    num_passes: int = 1  # replicas that share experts have the same number, even if they have no sequence

    # One entry for each sequence that the drafter computes:
    seq_ids: list[int] = []
    query_lens: list[int] = []
    seq_lens: list[int] = []  # in the drafter's positions. A head's position `p` takes the token at `p + 1`.
    num_drafts: list[int] = []  # 0 where it only catches up
    min_confidences: list[float] = []  # it may stop once the product of its drafts' probabilities is less

    input_ids: list[int] = []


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
    # Likewise for drafts that it is still drawing: a row, a sequence's index in its `DrafterInput`, and which draft.
    future_drafts: list[tuple[int, int, int]] = []
    # Copies of recurrent state for the prefix cache, by sequence id: into which page, and after how many new tokens.
    snapshots: dict[int, tuple[int, int]] = {}

    # By sequence id, how many of its last `input_ids` are drafts. Each has a row of logits.
    num_drafts: dict[int, int] = {}
    # In a recurrent model, the page that gets the state after each of those. The sequence's own page gets the state
    # after the token before them.
    draft_state_pages: dict[int, list[int]] = {}

    drafter: DrafterInput | None = None
    drafter_only: bool = False  # the target has no forward pass, not even an empty one

    sampling: SamplingInput | None = None  # for the rank that samples
