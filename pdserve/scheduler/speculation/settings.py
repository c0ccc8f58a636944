"""The settings of speculative decoding, as they follow from the flags."""

from dataclasses import dataclass

from pdserve.config import WorkerConfig
from pdserve.state.layout import NUM_HIDDEN_STATES

MAX_DRAFTS = NUM_HIDDEN_STATES - 1
"""The longest chain of drafts. A draft head needs the hidden state of every row that verifies one."""

DEFAULT_MODEL_DRAFTS = 7
DRAFTS_PER_RUNNING_SEQUENCE = 3  # on average in a full batch, where a longer draft seldom pays


@dataclass(frozen=True)
class SpeculationSettings:
    """How a replica speculates."""

    algorithm: str  # NGRAM, STANDALONE, EAGLE3 or NEXTN
    max_drafts: int  # of one sequence in one step
    adaptive: bool = True  # otherwise every draft is as long as it can be, whether or not that pays
    stops_early: bool = False  # the drafter stops by itself once it is unsure, for which the host must see each draft
    drafter_context: int | None = None  # the positions that a smaller model can compute. It drafts nothing beyond.
    shares_unsalted_answers: bool = True  # NGRAM drafts from the answers to other requests that have no cache salt

    @classmethod
    def from_config(cls, config: WorkerConfig) -> "SpeculationSettings | None":
        """None if the worker does not speculate, or if that depends on the model, as with `auto`."""
        algorithm = config.speculative_algorithm
        if algorithm in ("auto", "none"):
            return None
        # --speculative-num-draft-tokens counts the token before the drafts too.
        limits = [config.speculative_num_steps]
        if config.speculative_num_draft_tokens is not None:
            limits.append(config.speculative_num_draft_tokens - 1)
        default = MAX_DRAFTS if algorithm == "NGRAM" else DEFAULT_MODEL_DRAFTS
        max_drafts = min((limit for limit in limits if limit is not None), default=default)
        return cls(
            algorithm,
            min(max_drafts, MAX_DRAFTS),
            adaptive=not config.disable_adaptive_speculation,
            stops_early=config.device == "cpu" and not config.enable_dp_attention,
        )

    @property
    def has_drafter(self) -> bool:
        """Whether a model proposes the drafts."""
        return self.algorithm != "NGRAM"

    def max_drafts_per_step(self, max_running: int) -> int:
        """The most drafts that one step verifies, of all its sequences. Each takes a row of logits."""
        return min(self.max_drafts * max_running, max(4 * MAX_DRAFTS, DRAFTS_PER_RUNNING_SEQUENCE * max_running))


AUTOMATIC_NGRAM = SpeculationSettings("NGRAM", MAX_DRAFTS, shares_unsalted_answers=False)
"""What `auto` turns on. Acceptance confirms a guess at another's answer token by token, so sharing takes a salt."""


def max_drafter_tokens(chunk_size: int, max_running: int) -> int:
    """The most tokens in one forward pass of a drafter: a chunk, and all that each sequence may have left for later."""
    return chunk_size + NUM_HIDDEN_STATES * max_running
