"""Which workers of a model may serve a request together, and the errors for when none may."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from router.errors import RouteError
from router.protocol.health import Role
from router.workers.capacity import MinCapacity, capacity, with_capacity
from router.workers.worker import Fingerprint, Worker, fingerprint_differences

OTHER_ROLE: dict[Role, Role] = {"prefill": "decode", "decode": "prefill"}
MAX_NAMED = 4  # workers or keys, in an error


class PairingGroup(NamedTuple):
    """Workers of one version: any of its `prefills` pairs with any of its `decodes`.

    There are several groups during a rolling upgrade. In a group without `prefills`, each of the `decodes` serves whole
    requests alone, and they may then be prefill workers.
    """

    prefills: list[Worker]
    decodes: list[Worker]  # of one role and one fingerprint
    weight: int  # for its share of the traffic: the sequences that its workers can run


def pairing_groups(workers: Sequence[Worker], *, allow_alone: bool) -> list[PairingGroup]:
    """Groups these workers. With `allow_alone`, those that have no partner of the other role make groups too."""
    cohorts = _cohorts(workers)
    groups = []
    for cohort in cohorts:
        role = cohort[0].role
        partners: list[Worker] = []
        for other in cohorts:
            if other[0].role != role and not fingerprint_differences(cohort[0].fingerprint, other[0].fingerprint):
                partners += other
        # Prefill workers that have partners are in the groups of those.
        if (partners and role == "decode") or (not partners and allow_alone):
            weight = sum(worker.max_running or 1 for worker in cohort + partners)
            groups.append(PairingGroup(partners, cohort, weight))
    return groups


def _cohorts(workers: Sequence[Worker]) -> list[list[Worker]]:
    """Splits workers by their role and fingerprint, which cannot be hashed."""
    cohorts: list[list[Worker]] = []
    for worker in workers:
        for cohort in cohorts:
            if cohort[0].role == worker.role and cohort[0].fingerprint == worker.fingerprint:
                cohort.append(worker)
                break
        else:
            cohorts.append([worker])
    return cohorts


def max_decode_capacity(groups: Sequence[PairingGroup]) -> float:
    """The longest request that any of their decode workers can hold."""
    return max(capacity(worker) for group in groups for worker in group.decodes)


def max_prefill_capacity(groups: Sequence[PairingGroup]) -> float:
    """The longest request that any of the workers which compute their prompts can hold."""
    return max(capacity(worker) for group in groups for worker in group.prefills or group.decodes)


def with_decode_capacity(groups: Sequence[PairingGroup], num_tokens: float) -> list[PairingGroup]:
    """The groups, less the decode workers that cannot hold so many tokens. A group left with none is dropped."""
    narrowed = (group._replace(decodes=with_capacity(group.decodes, num_tokens)) for group in groups)
    return [group for group in narrowed if group.decodes]


def with_prefill_capacity(groups: Sequence[PairingGroup], num_tokens: float) -> list[PairingGroup]:
    """The groups, less the prefill workers that cannot hold so many tokens. A group left with none is dropped."""
    able = (group for group in groups if max_prefill_capacity([group]) >= num_tokens)
    return [group._replace(prefills=with_capacity(group.prefills, num_tokens)) for group in able]


def largest_groups(groups: Sequence[PairingGroup]) -> list[PairingGroup]:
    """The largest decode workers, with the largest of their partners."""
    groups = with_decode_capacity(groups, max_decode_capacity(groups))
    return with_prefill_capacity(groups, max_prefill_capacity(groups))


@dataclass
class ModelWorkers:
    """The workers that serve one model. Its methods word why they cannot take a request."""

    name: str | None
    workers: list[Worker] = field(default_factory=list)
    healthy: list[Worker] = field(default_factory=list)
    groups: list[PairingGroup] = field(default_factory=list)  # of the healthy ones
    unequal_sizes: bool = False  # some of the healthy workers can hold a longer request than others
    first_healthy_at: float | None = None
    settled: bool = False  # its start is over, so a role that is missing is no longer waited for

    def no_group_error(self) -> RouteError:
        """Why it has no pairing group."""
        if self.healthy:
            return self.no_worker_error(OTHER_ROLE[self.healthy[0].role], self.healthy[0].fingerprint)
        return RouteError(503, f"{self.no_worker_error('prefill', {})}, and {self.no_worker_error('decode', {})}")

    def no_worker_error(self, role: Role, fingerprint: Fingerprint) -> RouteError:
        """Why no worker of this role goes with this fingerprint."""
        for worker in self.healthy:
            keys = fingerprint_differences(fingerprint, worker.fingerprint)[:MAX_NAMED]
            if worker.role == role and keys:
                values = ", ".join(f"{key} ({worker.fingerprint[key]}, not {fingerprint[key]})" for key in keys)
                message = f"no {role} worker{self._of_name} is compatible: {worker.url} differs in {values}"
                return RouteError(409, message)
        statuses = _statuses([worker for worker in self.workers if worker.role == role])
        return RouteError(503, f"no {role} worker{self._of_name} is available ({statuses or 'none is registered'})")

    def no_equal_worker_error(self, fingerprint: Fingerprint) -> RouteError:
        """Why no worker can continue an answer, though some differ only in keys that one side lacks."""
        for worker in self.healthy:
            keys = sorted(fingerprint.keys() ^ worker.fingerprint.keys())[:MAX_NAMED]
            if worker.role == "decode" and keys:
                return RouteError(
                    409,
                    f"no decode worker{self._of_name} is known to answer like the one that began: "
                    f"only one of that and {worker.url} reports its {', '.join(keys)}",
                )
        return self.no_worker_error("decode", fingerprint)

    def too_small_error(self, needed: MinCapacity) -> RouteError:
        """Why no worker is large enough."""
        statuses = _statuses([worker for worker in self.workers if not worker.healthy])
        return RouteError(
            503,
            f"no workers{self._of_name} that can hold this request of at least {needed.decode:.0f} tokens are "
            f"available ({statuses or 'the larger ones were removed, or are not compatible'})",
        )

    def describe_fallbacks(self) -> list[str]:
        """A sentence for each group whose workers serve both roles, with the reason."""
        sentences = []
        for group in self.groups:
            if not group.prefills:
                worker = group.decodes[0]
                reason = self.no_worker_error(OTHER_ROLE[worker.role], worker.fingerprint)
                sentences.append(f"{worker.role} workers serve both roles, as {reason}")
        return sentences

    @property
    def _of_name(self) -> str:
        return f" of {self.name!r}" if self.name else ""


def _statuses(workers: list[Worker]) -> str:
    return "; ".join(f"{worker.url}: {worker.status}" for worker in workers[:MAX_NAMED])
