"""What speculative decoding does to a plan: how many drafts pay in a batch, and what a token then costs.

A simulated step still gives each sequence one token. It takes the time that a token takes on average with drafts.
"""

from typing import NamedTuple

from pdserve.planner.costs import StepWork
from pdserve.planner.profile import WorkerProfile
from pdserve.scheduler.speculation.settings import SpeculationSettings


class DraftChoice(NamedTuple):
    """The best length of drafts for one batch."""

    num_drafts: int  # of each sequence
    accept_length: float  # the tokens that a step then gives it, on average
    seconds_per_token: float


class SpeculationModel(NamedTuple):
    """Drafts that are each accepted with the same probability, if all those before them were."""

    acceptance: float
    settings: SpeculationSettings

    def best_choice(self, size: WorkerProfile, work: StepWork) -> DraftChoice:
        """The length that gives tokens soonest, down to none. `work` is the batch's step without drafts."""
        plain_seconds = size.costs.seconds(work)
        pass_seconds = 0.0 if size.drafter is None else size.drafter.pass_cost * plain_seconds
        max_drafts = min(self.settings.max_drafts, self.settings.max_drafts_per_step(size.max_running) // work.tokens)
        best = DraftChoice(0, 1.0, plain_seconds)
        accept_length = 1.0
        for num_drafts in range(1, max_drafts + 1):
            accept_length += self.acceptance**num_drafts
            rows = num_drafts + 1
            verification = StepWork(work.tokens * rows, work.samples * rows, work.keys, work.pairs * rows)
            seconds_per_token = (size.costs.seconds(verification) + num_drafts * pass_seconds) / accept_length
            if seconds_per_token < best.seconds_per_token:
                best = DraftChoice(num_drafts, accept_length, seconds_per_token)
        return best
