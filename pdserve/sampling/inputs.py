"""The sampler's part of a step input. Only the rank that samples gets it. Nothing here imports torch."""

import msgspec

from pdserve.sampling.params import SamplingParams


class NewSampledSequence(msgspec.Struct, frozen=True, array_like=True):
    """What the sampler keeps of a sequence. It is sent once, with the sequence's first sample."""

    seq_id: int
    params: SamplingParams
    seed: int
    choice: int
    num_prompt_tokens: int
    # If it has penalties: all its tokens but the last. From then on, each of its samples adds the last input token.
    history: list[int] = []
    # If it has a logit bias: which of the step's `logit_biases`. `params` then lacks it.
    logit_bias_index: int | None = None


class PromptLogprobRequest(msgspec.Struct, frozen=True, array_like=True):
    """A run of prompt tokens whose logprobs are wanted."""

    logits_row: int  # for the first of them
    params: SamplingParams
    token_ids: list[int]


class SamplingInput(msgspec.Struct, omit_defaults=True):
    """The tokens that one step samples, and the prompt logprobs that it computes."""

    new_sequences: list[NewSampledSequence] = []
    # A bias may have an entry for every token. It is sent once, however many of the new sequences have it.
    logit_biases: list[bytes] = []

    # One entry for each sequence that samples:
    seq_ids: list[int] = []
    logits_rows: list[int] = []
    positions: list[int] = []  # of the token to be sampled
    num_choices: list[int] = []  # tokens to sample from its row: `n` after a prompt, and then 1

    grammar_masks: dict[int, bytes] = {}  # by sequence id: a bit for each token that its grammar allows next

    # By sequence id, for speculative decoding:
    num_drafts: dict[int, int] = {}  # it samples again after each draft, from the rows that follow its own
    draft_masks: dict[int, list[bytes]] = {}  # the grammar masks of those samples
    accepted_drafts: dict[int, list[int]] = {}  # if it has penalties: those of its last step, which its history lacks

    prompt_logprobs: list[PromptLogprobRequest] = []
