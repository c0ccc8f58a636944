"""The input of one forward pass: named int32 columns, each declared once with its axis and its padding.

Buffer sizes, the copy to the device and the padding for CUDA graphs all follow from these declarations. To add a
column, declare it here and fill it in `runner/input_batch.py`.
"""

from array import array
from enum import Enum, auto
from typing import Annotated, Generic, Literal, NamedTuple, Self, TypeAlias, get_type_hints

from torch import Tensor
from typing_extensions import TypeVar

Vector = TypeVar("Vector", default=Tensor)


class Axis(Enum):
    """What a column has one entry for."""

    TOKEN = auto()  # each token that the step computes
    SEQUENCE = auto()
    SEQUENCE_BOUNDARY = auto()  # the start of each sequence, and the end of the last
    PAGE = auto()  # each page that the step's sequences hold
    LOGITS = auto()  # each row of logits that is wanted


class Column(NamedTuple):
    """How long a column is, and what it holds for the sequences that pad a batch to a CUDA graph's size.

    A padding sequence has a length of 0, and kernels skip it. "index" gives each a row, as far as there are rows.
    """

    axis: Axis
    padding: int | Literal["index"] = 0


class ForwardBatch(NamedTuple, Generic[Vector]):
    """One step's input to the model. The sequences' new tokens lie end to end, one to a row.

    The columns are tensors, or arrays in a `HostBatch`. Those of a cache group that the model lacks are empty.
    """

    input_ids: Annotated[Vector, Column(Axis.TOKEN)]
    positions: Annotated[Vector, Column(Axis.TOKEN)]
    # Where each token's keys and values go: page * page size + offset.
    slot_mapping: Annotated[Vector, Column(Axis.TOKEN, padding=-1)]
    # Each sequence's first row, and then the number of rows.
    query_start_loc: Annotated[Vector, Column(Axis.SEQUENCE_BOUNDARY, padding="index")]
    # Each sequence's length, with its new tokens.
    seq_lens: Annotated[Vector, Column(Axis.SEQUENCE)]
    # Token `t` of sequence `s` is in the page `page_table[page_table_starts[s] + t // page size]`.
    page_table_starts: Annotated[Vector, Column(Axis.SEQUENCE)]
    page_table: Annotated[Vector, Column(Axis.PAGE)]
    # The rows whose logits are wanted.
    logits_indices: Annotated[Vector, Column(Axis.LOGITS)]

    # The same for sliding windows. Pages before a sequence's window are left out, so a start may be negative.
    window_slot_mapping: Annotated[Vector, Column(Axis.TOKEN, padding=-1)]
    window_page_table_starts: Annotated[Vector, Column(Axis.SEQUENCE)]
    window_page_table: Annotated[Vector, Column(Axis.PAGE)]

    # The page that holds each sequence's recurrent state, which is updated in place.
    state_pages: Annotated[Vector, Column(Axis.SEQUENCE, padding=-1)]
    # A page that gets a copy of that state, or -1.
    snapshot_pages: Annotated[Vector, Column(Axis.SEQUENCE, padding=-1)]
    # The copy is taken after this many of the sequence's new tokens, which is at least 1.
    snapshot_rows: Annotated[Vector, Column(Axis.SEQUENCE, padding=1)]
    # The page that gets the state after a draft token, or -1 for any other row. A sequence with drafts has one row
    # before them, and its own page gets the state after that row.
    draft_state_pages: Annotated[Vector, Column(Axis.TOKEN, padding=-1)]

    @property
    def windowed(self) -> Self:
        """The batch as a sliding-window layer sees it: the window's columns stand in for those of full attention."""
        return self._replace(
            slot_mapping=self.window_slot_mapping,
            page_table_starts=self.window_page_table_starts,
            page_table=self.window_page_table,
        )


HostBatch: TypeAlias = "ForwardBatch[array[int]]"
"""A batch while it is being built, in arrays of int32 that can grow."""

COLUMNS: dict[str, Column] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(ForwardBatch, include_extras=True).items()
}
"""The declaration of each of `ForwardBatch`'s columns, in their order."""


def empty_host_batch() -> HostBatch:
    return ForwardBatch(*[array("i") for _ in COLUMNS])


def column_lengths(*, tokens: int, seqs: int, pages: int, logits: int) -> list[int]:
    """The length of each column, in a batch with so many tokens, sequences, pages and rows of logits."""
    lengths = {
        Axis.TOKEN: tokens,
        Axis.SEQUENCE: seqs,
        Axis.SEQUENCE_BOUNDARY: seqs + 1,
        Axis.PAGE: pages,
        Axis.LOGITS: logits,
    }
    return [lengths[column.axis] for column in COLUMNS.values()]
