"""Draws drafts as the target draws its tokens: with the same random number, filters, penalties and bias.

So a drafter whose logits are near the target's mostly draws the target's token, at any temperature.
"""

from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor

from pdserve.kernels.copies import download, upload_indices
from pdserve.runner.step_input import DrafterInput
from pdserve.sampling.logits_processors import InputTokens
from pdserve.sampling.sampler import Sampler
from pdserve.sampling.scratch import scratch

NO_DRAFT = -1  # as the sampling kernel gives it for a row with a NaN


@dataclass(slots=True)
class DraftChain:
    """A sequence that draws drafts in this step."""

    index: int  # among the sequences of the `DrafterInput`
    seq_id: int
    seq_len: int  # after the first pass
    num_drafts: int
    min_confidence: float
    confidence: float = 1.0  # the product of its drafts' probabilities so far


class DraftSampler:
    """Draws one step's drafts, on the rank that samples."""

    def __init__(
        self, sampler: Sampler, inputs: DrafterInput, grammar_masks: dict[int, bytes], device: torch.device
    ) -> None:
        self._sampler = sampler
        self._grammar_masks = grammar_masks
        self._device = device

        # A row for each sequence: its newest token, and then its drafts. Penalties count them all.
        self._width = 1 + inputs.num_passes
        token_ids = []
        end = 0
        for query_len in inputs.query_lens:
            end += query_len
            token_ids += [inputs.input_ids[end - 1]] + [NO_DRAFT] * inputs.num_passes
        self._token_ids = upload_indices(token_ids, device)

    def draw(self, logits: Tensor, chains: list[DraftChain], depth: int, lookahead: int, may_stop: bool) -> Tensor:
        """Draws each chain's draft after `depth` others, from a row of logits over the target's vocabulary.

        Returns the next pass's tokens. If it `may_stop`, a chain that is too unsure to go on has `NO_DRAFT` there.
        """
        requests = []
        for row, chain in enumerate(chains):
            mask = b"" if depth else self._grammar_masks.get(chain.seq_id, b"")
            position = chain.seq_len + lookahead + depth
            requests.append(self._sampler.draft_request(chain.seq_id, row, position, mask, depth))
        last_indices = upload_indices([chain.index * self._width + depth for chain in chains], self._device)
        processed = self._sampler.process_logits(logits, requests, InputTokens(self._token_ids, last_indices))
        token_ids = self._sampler.draw(processed, requests)
        self._token_ids[1:].index_copy_(0, last_indices, token_ids.long())

        if may_stop and any(chain.min_confidence and depth + 1 < chain.num_drafts for chain in chains):
            probabilities = self._sampler.probabilities(processed, requests, token_ids)
            for row, (chain, probability) in enumerate(zip(chains, probabilities, strict=True)):
                chain.confidence *= probability
                if chain.confidence < chain.min_confidence:
                    token_ids[row] = NO_DRAFT
        return token_ids

    @property
    def on_device(self) -> Tensor:
        """A row of drafts for each sequence, filled up with `NO_DRAFT`. Take it before `download`."""
        return self._token_ids.view(-1, self._width)[:, 1:]

    def download(self) -> None:
        """Starts to copy the drafts to the host, after the last `draw`."""
        self._token_ids = download(self._token_ids)

    def drafts(self) -> list[list[int]]:
        """Each sequence's drafts. Call this once the device has caught up."""
        rows = self._token_ids.view(-1, self._width).tolist()
        return [list(takewhile(lambda token_id: token_id != NO_DRAFT, row[1:])) for row in rows]


def in_target_vocabulary(logits: Tensor, vocab_size: int, target_token_ids: Tensor | None) -> Tensor:
    """A drafter's logits with a column for each of the target's tokens. Those that it lacks are never drawn."""
    if target_token_ids is None and logits.shape[1] == vocab_size:
        return logits
    widened = scratch("drafts", len(logits), logits.new_empty(0, vocab_size)).fill_(-torch.inf)
    if target_token_ids is not None:
        return widened.index_copy_(1, target_token_ids, logits)
    num_shared = min(vocab_size, logits.shape[1])  # the vocabularies differ by their padding
    widened[:, :num_shared] = logits[:, :num_shared]
    return widened
