"""Which workers of a model may serve a request together, and why none may."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from router.errors import RouteError
from router.policy.policies import Role
from router.workers.capacity import MinCapacity, capacity, with_capacity
from router.workers.worker import Fingerprint, Worker, fingerprint_differences

OTHER: dict[Role, Role] = {"prefill": "decode", "decode": "prefill"}


class PairingGroup(NamedTuple):
    """Any of its prefill workers pairs with any that decodes. With none, those that decode are alone."""

    prefills: list[Worker]
    decodes: list[Worker]  # of one role and one fingerprint
    weight: int


def pairing_groups(workers: Sequence[Worker], *, alone: bool) -> list[PairingGroup]:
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
        fitting = (other for other in kinds if not fingerprint_differences(fingerprint, other[0].fingerprint))
        partners = [worker for other in fitting if other[0].role != role for worker in other]
        if role == "decode" if partners else alone:
            teams.append(PairingGroup(partners, kind, sum(worker.max_running or 1 for worker in kind + partners)))
    return teams


def largest_decode(teams: Sequence[PairingGroup]) -> float:
    """The longest request that any of their decode workers can hold."""
    return max(capacity(worker) for team in teams for worker in team.decodes)


def largest_prefill(teams: Sequence[PairingGroup]) -> float:
    """The same for the workers that compute their prompts."""
    return max(capacity(worker) for team in teams for worker in team.prefills or team.decodes)


def with_decodes_of(teams: Sequence[PairingGroup], tokens: float) -> list[PairingGroup]:
    """The teams, less the decode workers that cannot hold so many tokens."""
    narrowed = (team._replace(decodes=with_capacity(team.decodes, tokens)) for team in teams)
    return [team for team in narrowed if team.decodes]


def with_prefills_of(teams: Sequence[PairingGroup], tokens: float) -> list[PairingGroup]:
    """The same for prefill workers. A team that this leaves without any is dropped."""
    able = (team for team in teams if largest_prefill([team]) >= tokens)
    return [team._replace(prefills=with_capacity(team.prefills, tokens)) for team in able]


def largest_groups(teams: Sequence[PairingGroup]) -> list[PairingGroup]:
    """The largest decode workers, with the largest of their partners."""
    teams = with_decodes_of(teams, largest_decode(teams))
    return with_prefills_of(teams, largest_prefill(teams))


@dataclass
class ModelWorkers:
    name: str | None
    workers: list[Worker] = field(default_factory=list)
    healthy: list[Worker] = field(default_factory=list)
    groups: list[PairingGroup] = field(default_factory=list)
    unequal: bool = False  # some of the healthy workers can hold a longer request than others
    first_up: float | None = None
    settled: bool = False  # its start is over, so a role that is missing is no longer waited for

    def lack(self, role: Role, fingerprint: Fingerprint) -> RouteError:
        """Why no worker of this role fits."""
        whose = f" of {self.name!r}" if self.name else ""
        for worker in self.healthy:
            if worker.role == role and (keys := fingerprint_differences(fingerprint, worker.fingerprint)):
                values = ", ".join(f"{key} ({worker.fingerprint[key]}, not {fingerprint[key]})" for key in keys[:4])
                return RouteError(409, f"no {role} worker{whose} is compatible: {worker.url} differs in {values}")
        states = [f"{worker.url}: {worker.status}" for worker in self.workers if worker.role == role]
        return RouteError(
            503, f"no {role} worker{whose} is available ({'; '.join(states[:4]) or 'none is registered'})"
        )

    def lack_of_equal(self, fingerprint: Fingerprint) -> RouteError:
        """Why no worker can continue an answer, though some differ only in keys that one side lacks."""
        for worker in self.healthy:
            if worker.role == "decode" and (keys := sorted(fingerprint.keys() ^ worker.fingerprint.keys())):
                whose = f" of {self.name!r}" if self.name else ""
                return RouteError(
                    409,
                    f"no decode worker{whose} is known to answer like the one that began: "
                    f"only one of that and {worker.url} reports its {', '.join(keys[:4])}",
                )
        return self.lack("decode", fingerprint)

    def lack_of_capacity(self, need: MinCapacity) -> RouteError:
        whose = f" of {self.name!r}" if self.name else ""
        away = [f"{worker.url}: {worker.status}" for worker in self.workers if worker.status != "ok"]
        return RouteError(
            503,
            f"no workers{whose} that can hold this request of at least {need.decode:.0f} tokens are available "
            f"({'; '.join(away[:4]) or 'the larger ones were removed, or are not compatible'})",
        )

    def shortage(self) -> RouteError:
        """Why it has no team."""
        if self.healthy:
            return self.lack(OTHER[self.healthy[0].role], self.healthy[0].fingerprint)
        return RouteError(503, f"{self.lack('prefill', {})}, and {self.lack('decode', {})}")

    def fallbacks(self) -> list[str]:
        lone = [team.decodes[0] for team in self.groups if not team.prefills]
        return [f"{w.role} workers serve both roles, as {self.lack(OTHER[w.role], w.fingerprint)}" for w in lone]
