"""How many of a choice's draft tokens were accepted, and the fields of a response that say so."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from pdserve.ipc.request import Verification


class Acceptance:
    """Counts the steps that gave one choice its tokens.

    It goes by the tokens that the choice takes, so a draft beyond a stop string does not count as accepted. A token
    from a resume log counts as a step without drafts, since the log is the same with and without speculation.
    """

    __slots__ = ("_num_accepted_in_step", "num_awaited_tokens", "num_drafts", "steps_by_accepted")

    def __init__(self) -> None:
        self.num_drafts = 0
        self.steps_by_accepted = [0]  # the number of steps that accepted no draft, one draft, and so on
        self.num_awaited_tokens = 0  # that the latest step has given, and the choice has yet to take
        self._num_accepted_in_step = 0

    def add_token(self, verification: Verification | None) -> None:
        """Counts the choice's next token. The first of a step that verified drafts comes with its `verification`."""
        steps = self.steps_by_accepted
        if self.num_awaited_tokens:
            self.num_awaited_tokens -= 1
            steps[self._num_accepted_in_step] -= 1
            self._num_accepted_in_step += 1
            if self._num_accepted_in_step == len(steps):
                steps.append(0)
            steps[self._num_accepted_in_step] += 1
            return
        steps[0] += 1
        if verification is not None:
            self.num_drafts += verification.num_drafts
            self.num_awaited_tokens = verification.num_accepted
            self._num_accepted_in_step = 0


def acceptance_fields(acceptances: Iterable[Acceptance]) -> dict[str, Any]:
    """SGLang's `spec_` fields, for these choices together. There are none before the first token.

    Every step that gave a token counts, with drafts or without, so `spec_accept_length` is the tokens of a step.
    """
    num_drafts = 0
    steps_by_accepted = Counter[int]()
    for acceptance in acceptances:
        num_drafts += acceptance.num_drafts
        steps_by_accepted.update(dict(enumerate(acceptance.steps_by_accepted)))
    num_steps = steps_by_accepted.total()
    if not num_steps:
        return {}
    num_accepted = sum(accepted * steps for accepted, steps in steps_by_accepted.items())
    return {
        "spec_verify_ct": num_steps,
        "spec_accept_length": (num_steps + num_accepted) / num_steps,
        "spec_accept_rate": num_accepted / num_drafts if num_drafts else 0.0,
        "spec_num_proposed_drafts": num_drafts,
        "spec_num_correct_drafts": num_accepted,
        "spec_correct_drafts_histogram": [steps_by_accepted[accepted] for accepted in range(len(steps_by_accepted))],
    }
