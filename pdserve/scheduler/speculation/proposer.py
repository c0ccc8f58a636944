"""What the scheduler asks of a proposer of draft tokens."""

from pdserve.scheduler.output import SchedulerOutput
from pdserve.scheduler.sequence import Sequence
from pdserve.scheduler.speculation.costs import SpeculationCosts
from pdserve.scheduler.speculation.settings import SpeculationSettings


class Proposer:
    """Fills `Sequence.draft_token_ids`. Each method is an event, which it may ignore.

    Drafts can be anything: a wrong one costs time, and changes no text.
    """

    def __init__(self, settings: SpeculationSettings) -> None:
        self.settings = settings
        self.costs = SpeculationCosts()

    def max_drafts(self, sequence: Sequence) -> int:
        """The most drafts that a sequence can use now. Their step also samples a token after the last."""
        if sequence.grammar_is_too_slow_for_drafts:
            return 0
        return max(0, min(self.settings.max_drafts, sequence.num_remaining_tokens - 1))

    def min_probability(self, batch_size: int) -> float:
        """How likely a draft must be accepted to be proposed."""
        return self.costs.min_probability(batch_size) if self.settings.adaptive else 0.0

    def on_new_tokens(self, sequence: Sequence, batch_size: int) -> None:
        """A sequence has got tokens and goes on, beside so many others. It has no drafts yet."""

    def on_verified(self, sequence: Sequence, num_drafts: int, num_accepted: int) -> None:
        """A step has verified so many of the drafts that it proposed for a sequence."""

    def on_finished(self, sequence: Sequence) -> None:
        """A sequence has ended. This may be said more than once."""

    def flush_cache(self) -> None:
        """Forget the text of earlier requests."""

    # For a proposer that has a drafter.

    def schedule_drafting(self, sequences: list[Sequence], batch_size: int) -> SchedulerOutput | None:
        """A step in which only the drafter runs, for any of these sequences, which are ready to decode."""
        return None

    def would_draft(self, sequences: list[Sequence]) -> bool:
        """Whether it expects to schedule drafting once these sequences have their next tokens."""
        return False

    def wants_draft_state(self, batch_size: int) -> bool:
        """Whether a sender should compute the drafter's state for a sequence that is to join so many others."""
        return False

    def add_catch_up(self, output: SchedulerOutput) -> None:
        """Have the drafter compute, after a step's forward pass, any tokens that it cannot leave for later."""
