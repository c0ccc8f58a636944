"""Which workers of a model may serve a request together, and why none may."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from router.errors import RouteError
from router.policy import Role
from router.worker import Fingerprint, Worker, differences

OTHER: dict[Role, Role] = {"prefill": "decode", "decode": "prefill"}


class Team(NamedTuple):
    """Any of its prefill workers pairs with any that decodes. With none, those that decode are alone."""

    prefills: list[Worker]
    decodes: list[Worker]  # of one role and one fingerprint
    capacity: int


def teams_of(workers: Sequence[Worker], *, alone: bool) -> list[Team]:
    kinds: list[list[Worker]] = []
    for worker in workers:
        for kind in kinds:
            if kind[0].role == worker.role and kind[0].fingerprint == worker.fingerprint:
                kind.append(worker)
                break
        else:
            kinds.append([worker])
    teams = []
    for kind in kinds:
        role, fingerprint = kind[0].role, kind[0].fingerprint
        fitting = (other for other in kinds if not differences(fingerprint, other[0].fingerprint))
        partners = [worker for other in fitting if other[0].role != role for worker in other]
        if role == "decode" if partners else alone:
            teams.append(Team(partners, kind, sum(worker.max_running or 1 for worker in kind + partners)))
    return teams


@dataclass
class Model:
    name: str | None
    workers: list[Worker] = field(default_factory=list)
    healthy: list[Worker] = field(default_factory=list)
    teams: list[Team] = field(default_factory=list)
    first_up: float | None = None
    settled: bool = False  # its start is over, so a role that is missing is no longer waited for

    def lack(self, role: Role, fingerprint: Fingerprint) -> RouteError:
        """Why no worker of this role fits."""
        whose = f" of {self.name!r}" if self.name else ""
        for worker in self.healthy:
            if worker.role == role and (keys := differences(fingerprint, worker.fingerprint)):
                values = ", ".join(f"{key} ({worker.fingerprint[key]}, not {fingerprint[key]})" for key in keys[:4])
                return RouteError(409, f"no {role} worker{whose} is compatible: {worker.url} differs in {values}")
        states = [f"{worker.url}: {worker.status}" for worker in self.workers if worker.role == role]
        return RouteError(
            503, f"no {role} worker{whose} is available ({'; '.join(states[:4]) or 'none is registered'})"
        )

    def shortage(self) -> RouteError:
        """Why it has no team."""
        if self.healthy:
            return self.lack(OTHER[self.healthy[0].role], self.healthy[0].fingerprint)
        return RouteError(503, f"{self.lack('prefill', {})}, and {self.lack('decode', {})}")

    def fallbacks(self) -> list[str]:
        lone = [team.decodes[0] for team in self.teams if not team.prefills]
        return [f"{w.role} workers serve both roles, as {self.lack(OTHER[w.role], w.fingerprint)}" for w in lone]
