"""The batches that kernels are checked on, chosen to reach each tile size and each split over keys."""

import random
from dataclasses import dataclass
from itertools import accumulate, islice

import torch
from torch import Tensor

from pdserve.kernels.forward_batch import ForwardBatch
from pdserve.state.layout import pages_for

Sequences = list[tuple[int, int]]
"""For each sequence, its new tokens and its length with them. Those that decode come first, as in a real step."""

PADDING = (1, 0)  # a row of a CUDA graph's batch that holds no sequence

VERIFYING: Sequences = [(4, 9), (1, 5), (2, 7)]
"""A step with drafts, for the recurrent kernels. It is no graph's, so the scan runs too, and must leave it alone."""


@dataclass(frozen=True)
class CheckSizes:
    """The numbers of rows and the batches that the checks use."""

    rows: tuple[int, ...]  # for the kernels that treat each row alone, in rising order
    quantized_rows: tuple[int, ...]  # for matmuls with a quantized weight, which have more kinds of tile
    rows_per_expert: tuple[int, ...]  # on average; the tiles of the experts' product depend on it
    max_rows: int
    attention: tuple[Sequences, ...]
    recurrent: tuple[Sequences, ...]


def sizes_for(device: torch.device, window: int, chunk: int) -> CheckSizes:
    """Triton's interpreter takes milliseconds for each program, so it gets the least that reaches each kernel."""
    return interpreter_sizes(window) if device.type == "cpu" else gpu_sizes(window, chunk)


def gpu_sizes(window: int, chunk: int) -> CheckSizes:
    long = max(4096, min(window, 8192)) + 101  # fills all 32 splits of a decode, and passes the window's edge
    mixed = [(1, 1), (1, 130), (150, 1101), (131, 131)]
    graph = [(1, long), (1, 65), PADDING]
    crowd = [(1, 1 + 3 * index) for index in range(70)]  # so many that each sequence has the fewest splits
    verifying_graph = [(16, long), (1, 65), (3, 130), PADDING]
    attention = (mixed, graph, verifying_graph, [(1, long)], [(17, long)], crowd)
    return CheckSizes(
        (1, 3, 300), (1, 3, 40, 100, 300), (4, 48, 100), max(300, chunk), attention, (mixed, graph, [(1, 2)])
    )


def interpreter_sizes(window: int) -> CheckSizes:
    long = max(128, min(window, 512)) + 11
    graph = [(1, long), (1, 2), PADDING]
    return CheckSizes((1, 2), (1, 2), (1,), 17, ([(3, long)], [(17, 19)], graph), ([(67, 70)], graph))


@dataclass(frozen=True)
class CheckStep:
    """One batch to check on, as the kernels under test and the reference kernels each take it."""

    sequences: Sequences
    host_batch: ForwardBatch
    batch: ForwardBatch  # on the device
    unpadded: ForwardBatch  # for the reference kernels, which take no padding

    @property
    def is_graph(self) -> bool:
        return PADDING in self.sequences

    @property
    def rows(self) -> int:
        return len(self.batch.input_ids)

    @property
    def max_seq_len(self) -> int:
        return max(length for _, length in self.sequences)

    @property
    def num_state_pages(self) -> int:
        """Of recurrent state: one for each sequence, snapshot and draft, and one that nothing may write to."""
        num_drafts = int((self.host_batch.draft_state_pages >= 0).sum())
        return 1 + len(self.sequences) + sum(new > 1 for new, _ in self.sequences) + num_drafts

    def real(self, rows: Tensor) -> Tensor:
        """The rows that are not padding, in float32."""
        return rows[: len(self.unpadded.input_ids)].float()

    def __str__(self) -> str:
        real = self.unpadded
        return f"{len(real.input_ids)} new tokens in {len(real.seq_lens)} sequences of up to {self.max_seq_len} tokens"


def make_step(
    sequences: Sequences,
    page_size: int,
    pool_pages: int,
    device: torch.device,
    own_pages: bool = False,
    drafts: bool = False,
) -> CheckStep:
    """Padding must come last. To keep the pool small, sequences read the same pages, each in an order of its own.

    Rows write to slots of their own, which have nothing to do with those page tables. With `own_pages`, no page is
    shared, and a row writes where its sequence's table says, for kernels that read what they have written.
    With `drafts`, each new token of a sequence but its first is a draft.
    """
    shuffle = random.Random(0)
    real = [sequence for sequence in sequences if sequence != PADDING]
    page_counts = [pages_for(length, page_size) for _, length in real]
    tokens = [(index, position) for index, (new, length) in enumerate(real) for position in range(length - new, length)]
    positions = [position for _, position in tokens]
    if own_pages:
        unused = iter(shuffle.sample(range(pool_pages), sum(page_counts)))
        tables = [list(islice(unused, count)) for count in page_counts]
        slots = [tables[index][position // page_size] * page_size + position % page_size for index, position in tokens]
    else:
        tables = [shuffle.sample(range(pool_pages), count) for count in page_counts]
        slots = shuffle.sample(range(pool_pages * page_size), len(positions))
    states = list(range(len(real), 0, -1))
    free_pages = iter(range(len(sequences) + 1, 2 * len(sequences) + len(tokens) + 1))
    snapshots = [next(free_pages) if new > 1 else -1 for new, _ in real]
    draft_pages = [next(free_pages) if drafts and row else -1 for new, _ in real for row in range(new)]

    def columns(padding: int) -> dict[str, list[int]]:
        counts = [new for new, _ in real] + [1] * padding
        starts = list(accumulate(counts, initial=0))
        paging = {
            "slot_mapping": slots + [-1] * padding,
            "page_table_starts": list(accumulate(map(len, tables), initial=0))[:-1] + [0] * padding,
            "page_table": [page for table in tables for page in table],
        }
        return {
            "input_ids": [0] * starts[-1],
            "positions": positions + [0] * padding,
            "query_start_loc": starts,
            "seq_lens": [length for _, length in real] + [0] * padding,
            "logits_indices": [start - 1 for start in starts[1:]],
            "state_pages": states + [-1] * padding,
            "snapshot_pages": snapshots + [-1] * padding,
            "snapshot_rows": [max(1, count - 2) for count in counts],
            "draft_state_pages": draft_pages + [-1] * padding,
            **paging,
            **{f"window_{name}": column for name, column in paging.items()},
        }

    def batch(padding: int, on: torch.device) -> ForwardBatch:
        return ForwardBatch(
            **{name: torch.tensor(c, dtype=torch.int32, device=on) for name, c in columns(padding).items()}
        )

    padding = len(sequences) - len(real)
    return CheckStep(sequences, batch(padding, torch.device("cpu")), batch(padding, device), batch(0, device))
