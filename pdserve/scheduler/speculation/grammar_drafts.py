"""Drafts under a grammar: what the scheduler asks for with a sequence's next mask, and what it gets back.

Each draft needs the mask that follows it, so the drafts go with the request for the next mask. They come back cut at
the first that the grammar forbids. After those come *forced drafts*, which spell text that the grammar leaves no choice
of, such as a key in JSON. A model may still split that text into other tokens, so they are verified like any draft.
"""

from typing import NamedTuple

from pdserve.scheduler.sequence import INITIAL_FORCED_ACCEPTANCE, Sequence
from pdserve.scheduler.speculation.proposer import Proposer

MIN_FORCED_ACCEPTANCE = 0.5  # a sequence that accepts fewer of its forced drafts gets none
FORCED_DRAFT_WEIGHT = 0.2  # of the latest one in that rate
FORCED_RECOVERY = 0.003  # how far each step moves the rate back to where it began, so that they are tried again


class MaskRequest(NamedTuple):
    """What a mask thread is to compute. All else that it reads of the sequence stays as it is until the answer."""

    sequence: Sequence
    known_mask: bytes = b""  # for the next token, if only the drafts are new
    draft_token_ids: tuple[int, ...] = ()  # the proposer's
    max_drafts: int = 0  # forced ones included
    max_forced_drafts: int = 0
    waits_for_drafts: bool = False  # all of them get their masks, even if the sequence is then late


class GrammarMasks(NamedTuple):
    """The answer: the mask for the next token, and the drafts that can be verified."""

    mask: bytes
    draft_token_ids: tuple[int, ...] = ()
    draft_masks: tuple[bytes, ...] = ()  # for the token after each draft
    num_forced_drafts: int = 0  # the last ones
    is_too_slow_for_drafts: bool = False


def make_mask_request(sequence: Sequence, proposer: Proposer | None, batch_size: int) -> MaskRequest:
    """The request of a sequence that awaits its masks. The step that ends a prompt verifies no drafts."""
    has_prompt_to_compute = sequence.awaits_first_token and not sequence.num_computed_tokens
    if proposer is None or has_prompt_to_compute:
        return MaskRequest(sequence)
    max_drafts = proposer.max_drafts(sequence)
    adaptive = proposer.settings.adaptive
    return MaskRequest(
        sequence,
        known_mask=sequence.grammar_mask,
        draft_token_ids=tuple(sequence.draft_token_ids),
        max_drafts=max_drafts,
        max_forced_drafts=_num_worthwhile(sequence, max_drafts, proposer, batch_size) if adaptive else max_drafts,
        waits_for_drafts=not adaptive,
    )


def _num_worthwhile(sequence: Sequence, max_drafts: int, proposer: Proposer, batch_size: int) -> int:
    """How many forced drafts in a row are likely enough to pay."""
    rate = sequence.forced_acceptance
    if rate < MIN_FORCED_ACCEPTANCE:
        return 0
    min_probability = proposer.min_probability(batch_size)
    return sum(1 for depth in range(1, max_drafts + 1) if rate**depth >= min_probability)


def set_masks(sequence: Sequence, masks: GrammarMasks, proposer: Proposer | None) -> None:
    """Let a sequence be scheduled again, with these masks and their drafts in place of the proposer's."""
    num_kept = len(masks.draft_token_ids) - masks.num_forced_drafts
    sequence.has_cut_drafts = num_kept < len(sequence.draft_token_ids)
    if proposer is not None and sequence.has_cut_drafts and not num_kept and not sequence.finished:
        proposer.on_verified(sequence, 1, 0)  # no step will tell it
    sequence.awaits_grammar_mask = False
    sequence.grammar_mask = masks.mask
    sequence.draft_token_ids = list(masks.draft_token_ids)
    sequence.draft_masks = list(masks.draft_masks)
    sequence.num_forced_drafts = masks.num_forced_drafts
    sequence.grammar_is_too_slow_for_drafts = masks.is_too_slow_for_drafts
    if sequence.forced_acceptance < INITIAL_FORCED_ACCEPTANCE:
        sequence.forced_acceptance += FORCED_RECOVERY * (INITIAL_FORCED_ACCEPTANCE - sequence.forced_acceptance)


def record_verification(sequence: Sequence, proposer: Proposer, num_drafts: int, num_accepted: int) -> None:
    """Tell the proposer how its own drafts have fared in a step, and learn the same of the forced ones."""
    num_proposed = len(sequence.draft_token_ids) - sequence.num_forced_drafts
    if num_drafts < num_proposed:  # the step had no room for the others
        proposer.on_verified(sequence, num_drafts, num_accepted)
    elif num_proposed:
        # The first draft that was cut counts as rejected, since it was drawn in vain.
        proposer.on_verified(sequence, num_proposed + sequence.has_cut_drafts, min(num_accepted, num_proposed))

    for index in range(num_proposed, min(num_drafts, num_accepted + 1)):
        is_accepted = index < num_accepted
        sequence.forced_acceptance += FORCED_DRAFT_WEIGHT * (is_accepted - sequence.forced_acceptance)
