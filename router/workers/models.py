"""The workers by model and team. It is drawn up again after a change, so that a request only looks it up."""

import logging
import math
import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple, Self

from router.errors import RouteError
from router.policy.policies import Role
from router.workers.capacity import capacity
from router.workers.pairing import ModelWorkers, pairing_groups
from router.workers.worker import UNCHECKED, Fingerprint, Worker

log = logging.getLogger(__name__)

SETTLE_SECONDS = 3.0
"""How long a model's first worker waits for the other role to turn up. Workers register every two seconds."""
REMEMBER_SECONDS = 60.0
"""How long the size of a removed worker still counts, and then for as long as one is loading that may replace it."""
MOST_FORMER = 256
SAME_NAME = "Workers of one model need the same --served-model-name."


class WorkerSize(NamedTuple):
    """What a worker last reported, which may outlast it."""

    model: str | None
    role: Role
    fingerprint: Fingerprint
    capacity: float

    @classmethod
    def of(cls, worker: Worker) -> Self:
        return cls(worker.model, worker.role, worker.fingerprint, capacity(worker))


class ModelIndex:
    def __init__(self, workers: Mapping[str, Worker], strict: bool, *, whole: bool = False) -> None:
        """With `whole`, all the workers are there from the start, and no role is waited for."""
        self.starting = False  # more workers are known to be coming
        self.restarting = False  # `up` is starting a worker again
        self._workers, self._strict, self._whole = workers, strict, whole
        self._models: dict[str | None, ModelWorkers] = {}
        self._former: dict[str, None] = {}  # names that must not fall to the one model that is left
        self._removed: deque[tuple[float, WorkerSize]] = deque(maxlen=MOST_FORMER)  # and when, oldest first
        self._lone: set[tuple[str | None, Role]] = set()
        self._capacity: int | None = None
        self._stale, self._born = True, time.monotonic()

    def invalidate(self) -> None:
        self._stale = True

    def tick(self) -> None:
        """Time alone can end a model's start."""
        self._stale |= any(model.healthy and not model.settled for model in self._models.values())
        self.models()
        while self._removed and time.monotonic() - self._removed[0][0] > REMEMBER_SECONDS:
            if self.expects(ModelWorkers(self._removed[0][1].model)):
                break
            self._removed.popleft()

    def remember(self, removed: Worker) -> None:
        """Its successor may have another address, and says its size only when it has loaded."""
        self._removed.append((time.monotonic(), WorkerSize.of(removed)))

    def known_sizes(self, model: ModelWorkers) -> list[WorkerSize]:
        """Of the model's workers that have reported one, even if they are down or were lately removed."""
        listed = [WorkerSize.of(worker) for worker in model.workers]
        removed = [size for _, size in self._removed if size.model == model.name]
        return [size for size in listed + removed if size.capacity < math.inf]

    def models(self) -> dict[str | None, ModelWorkers]:
        """Never empty. The name is None while no worker has said one."""
        if self._stale:
            self._stale = False
            self._draw_up()
            self._announce()
        return self._models

    def find(self, name: str | None) -> ModelWorkers:
        models = self.models()
        if name is not None and name in models:
            return models[name]
        if name in self._former:
            return ModelWorkers(name)
        if len(models) == 1 and (name is None or None in models or not self._gathering()):
            return next(iter(models.values()))
        served = ", ".join(sorted(map(repr, models)))
        if name is None:
            raise RouteError(400, f"say which `model` is meant. These are served: {served}. {SAME_NAME}")
        raise RouteError(404, f"the model {name[:200]!r} is not served. These are: {served}")

    def capacity(self) -> int | None:
        self.models()
        return self._capacity

    def workers_serving_both_roles(self) -> set[Worker]:
        """Those that serve both roles."""
        return {
            w for model in self.models().values() for team in model.groups if not team.prefills for w in team.decodes
        }

    def expects(self, model: ModelWorkers | None) -> bool:
        """Whether a worker is loading that may turn out to serve it."""
        names = (None, model and model.name)
        if self.starting or self._gathering() or (self.restarting and model is not None):
            return True
        return any(w.loading and w.model in names for w in self._workers.values())

    def _gathering(self) -> bool:
        """A balancer that has just started may know only the first of several models."""
        young = time.monotonic() - self._born < SETTLE_SECONDS
        return young and any(w.registrations or w.status == UNCHECKED for w in self._workers.values())

    def _draw_up(self) -> None:
        names: list[str | None] = list(dict.fromkeys(w.model for w in self._workers.values() if w.model is not None))
        names = names or [None]
        before, self._models = self._models, {name: ModelWorkers(name) for name in names}
        for worker in self._workers.values():
            if worker.model is not None or len(names) == 1:
                self._models[worker.model or names[0]].workers.append(worker)
        for name, model in self._models.items():
            self._form_teams(model, before.get(name, model))
        gone = [*self._former, *(name for name in before if name is not None)]
        self._former = dict.fromkeys([name for name in gone if name not in self._models][-MOST_FORMER:])
        sizes = [w.max_running for model in self._models.values() for team in model.groups for w in team.decodes]
        self._capacity = sum(filter(None, sizes)) if sizes and all(sizes) else None

    def _form_teams(self, model: ModelWorkers, before: ModelWorkers) -> None:
        model.healthy = [worker for worker in model.workers if worker.status == "ok"]
        model.unequal = len(set(map(capacity, model.healthy))) > 1
        model.first_up, model.settled = before.first_up, before.settled
        if model.healthy and not model.settled:
            model.first_up = model.first_up or time.monotonic()
            roles = {worker.role for worker in model.healthy}
            coming = any(
                w.loading and w.role not in roles and w.model in (None, model.name) for w in self._workers.values()
            )
            waited = time.monotonic() - model.first_up >= SETTLE_SECONDS and not (coming or self.starting)
            model.settled = len(roles) == 2 or waited or self._whole
        model.groups = pairing_groups(model.healthy, alone=model.settled and not self._strict)

    def _announce(self) -> None:
        models = self._models.values()
        lone = {(m.name, team.decodes[0].role) for m in models for team in m.groups if not team.prefills}
        for model in models:
            now, before = ({role for name, role in pairs if name == model.name} for pairs in (lone, self._lone))
            if now - before:
                log.warning("%s", "; ".join(model.fallbacks()))
            elif before and not now and model.groups:
                log.info("each role%s has its own workers again", f" of {model.name!r}" if model.name else "")
        self._lone = lone
