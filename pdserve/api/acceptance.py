"""How many draft tokens were accepted: of one choice, for its response, and of a whole worker, for its metrics."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from pdserve.ipc.messages import ReplicaLoad
from pdserve.ipc.request import Verification


class AcceptanceTotals(NamedTuple):
    """Counts of tokens and drafts, and the two figures that SGLang derives from them."""

    num_tokens: int = 0
    num_drafts: int = 0
    num_accepted: int = 0

    @classmethod
    def of(cls, loads: list[ReplicaLoad]) -> "AcceptanceTotals":
        """Those of these replicas, since their engine started."""
        names = ("generated_tokens", "spec_draft_tokens", "spec_accepted_tokens")
        return cls(*(sum(load.counts.get(name, 0) for load in loads) for name in names))

    def since(self, earlier: "AcceptanceTotals") -> "AcceptanceTotals":
        return AcceptanceTotals(*(now - then for now, then in zip(self, earlier, strict=True)))

    @property
    def num_steps(self) -> int:
        """The steps that gave a token, counted once for each sequence in them, whether or not it had drafts."""
        return self.num_tokens - self.num_accepted

    @property
    def accept_length(self) -> float | None:
        """The tokens that a step gave a sequence, on average. None before the first."""
        return self.num_tokens / self.num_steps if self.num_steps else None

    @property
    def accept_rate(self) -> float:
        """The share of drafts that were accepted."""
        return self.num_accepted / self.num_drafts if self.num_drafts else 0.0


class Acceptance:
    """Counts the steps that gave one choice its tokens.

    It goes by the tokens that the choice takes, so a draft beyond a stop string does not count as accepted. A token
    from a resume log counts as a step without drafts, since the log is the same with and without speculation.
    """

    __slots__ = ("_num_accepted_in_step", "_num_awaited_tokens", "num_drafts", "steps_by_accepted")

    def __init__(self) -> None:
        self.num_drafts = 0
        self.steps_by_accepted = [0]  # the number of steps that accepted no draft, one draft, and so on
        self._num_awaited_tokens = 0  # that the latest step has given, and the choice has yet to take
        self._num_accepted_in_step = 0

    def add_token(self, verification: Verification | None) -> None:
        """Counts the choice's next token. The first of a step that verified drafts comes with its `verification`."""
        steps = self.steps_by_accepted
        if self._num_awaited_tokens:
            self._num_awaited_tokens -= 1
            steps[self._num_accepted_in_step] -= 1
            self._num_accepted_in_step += 1
            if self._num_accepted_in_step == len(steps):
                steps.append(0)
            steps[self._num_accepted_in_step] += 1
            return
        steps[0] += 1
        if verification is not None:
            self.num_drafts += verification.num_drafts
            self._num_awaited_tokens = verification.num_accepted
            self._num_accepted_in_step = 0


def acceptance_fields(acceptances: Iterable[Acceptance]) -> dict[str, Any]:
    """SGLang's `spec_` fields, for these choices together. There are none before the first token."""
    num_drafts = 0
    steps_by_accepted = Counter[int]()
    for acceptance in acceptances:
        num_drafts += acceptance.num_drafts
        steps_by_accepted.update(dict(enumerate(acceptance.steps_by_accepted)))
    num_steps = steps_by_accepted.total()
    if not num_steps:
        return {}
    num_accepted = sum(accepted * steps for accepted, steps in steps_by_accepted.items())
    totals = AcceptanceTotals(num_steps + num_accepted, num_drafts, num_accepted)
    return {
        "spec_verify_ct": num_steps,
        "spec_accept_length": totals.accept_length,
        "spec_accept_rate": totals.accept_rate,
        "spec_num_proposed_drafts": num_drafts,
        "spec_num_correct_drafts": num_accepted,
        "spec_correct_drafts_histogram": [steps_by_accepted[accepted] for accepted in range(len(steps_by_accepted))],
    }
