"""An index of the workers by model and pairing group. It is rebuilt after a change, so a request only looks it up."""

import logging
import math
import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple, Self

from router.errors import RouteError
from router.protocol.health import Role
from router.workers.capacity import capacity
from router.workers.pairing import ModelWorkers, pairing_groups
from router.workers.worker import UNCHECKED, Fingerprint, Worker

log = logging.getLogger(__name__)

SETTLE_SECONDS = 3.0
"""How long a model's first worker waits for the other role to turn up. Workers register every two seconds."""
REMEMBER_SECONDS = 60.0
"""How long the size of a removed worker still counts, and then for as long as one is loading that may replace it."""
MAX_REMEMBERED = 256  # removed workers, and names of models that are gone
SAME_NAME_ADVICE = "Workers of one model need the same --served-model-name."


class WorkerSize(NamedTuple):
    """The capacity that a worker last reported, which is remembered beyond its removal."""

    model: str | None
    role: Role
    fingerprint: Fingerprint
    capacity: float

    @classmethod
    def of(cls, worker: Worker) -> Self:
        return cls(worker.model, worker.role, worker.fingerprint, capacity(worker))


class ModelIndex:
    """A view of `workers`, by the model that each serves. Whoever changes one of them calls `invalidate`."""

    def __init__(self, workers: Mapping[str, Worker], strict_roles: bool, *, complete: bool = False) -> None:
        """With `complete`, all the workers are there from the start, and no role is waited for."""
        self.starting = False  # more workers are known to be coming
        self.restarting = False  # `up` is starting a worker again
        self._workers = workers
        self._strict_roles = strict_roles
        self._complete = complete
        self._created_at = time.monotonic()

        self._stale = True
        self._models: dict[str | None, ModelWorkers] = {}
        self._max_running: int | None = None
        self._fallbacks: set[tuple[str | None, Role]] = set()  # the models and roles that serve alone, as last logged

        self._former_names: dict[str, None] = {}  # which must not fall to the one model that is left
        self._removed: deque[tuple[float, WorkerSize]] = deque(maxlen=MAX_REMEMBERED)  # and when, oldest first

    def invalidate(self) -> None:
        self._stale = True

    def tick(self) -> None:
        """Applies what changes with time alone: a model's start ends, and removed workers are forgotten."""
        if any(model.healthy and not model.settled for model in self._models.values()):
            self.invalidate()
        self.models()
        while self._removed:
            removed_at, size = self._removed[0]
            if time.monotonic() - removed_at <= REMEMBER_SECONDS or self.expects_worker(ModelWorkers(size.model)):
                break
            self._removed.popleft()

    def models(self) -> dict[str | None, ModelWorkers]:
        """All the models by name. It is never empty: while no worker has said a name, there is one under None."""
        if self._stale:
            self._stale = False
            self._rebuild()
            self._log_fallbacks()
        return self._models

    def find(self, name: str | None) -> ModelWorkers:
        """The model for a request's `model` field. A lone model answers to any name. Raises a 400 or a 404."""
        models = self.models()
        if name is not None and name in models:
            return models[name]
        if name in self._former_names:
            return ModelWorkers(name)
        if len(models) == 1 and (name is None or None in models or not self._is_gathering()):
            return next(iter(models.values()))
        served = ", ".join(sorted(map(repr, models)))
        if name is None:
            raise RouteError(400, f"say which `model` is meant. These are served: {served}. {SAME_NAME_ADVICE}")
        raise RouteError(404, f"the model {name[:200]!r} is not served. These are: {served}")

    def max_running(self) -> int | None:
        """How many sequences the healthy workers can decode at once. None unless all of them say."""
        self.models()
        return self._max_running

    def workers_serving_both_roles(self) -> set[Worker]:
        groups = (group for model in self.models().values() for group in model.groups)
        return {worker for group in groups if not group.prefills for worker in group.decodes}

    def expects_worker(self, model: ModelWorkers | None) -> bool:
        """Whether a worker is on its way that may turn out to serve this model, or with None an unknown one."""
        if self.starting or self._is_gathering() or (self.restarting and model is not None):
            return True
        names = (None, model and model.name)
        return any(worker.loading and worker.model in names for worker in self._workers.values())

    def remember_size(self, removed: Worker) -> None:
        """Its replacement may have another address, and says its size only when it has loaded."""
        self._removed.append((time.monotonic(), WorkerSize.of(removed)))

    def known_sizes(self, model: ModelWorkers) -> list[WorkerSize]:
        """The sizes of the model's workers that have reported one, even if they are down or were lately removed."""
        listed = [WorkerSize.of(worker) for worker in model.workers]
        removed = [size for _, size in self._removed if size.model == model.name]
        return [size for size in listed + removed if size.capacity < math.inf]

    def _is_gathering(self) -> bool:
        """Whether the balancer has only just started, and so may know only the first of several models."""
        if time.monotonic() - self._created_at >= SETTLE_SECONDS:
            return False
        return any(worker.registrations or worker.status == UNCHECKED for worker in self._workers.values())

    def _rebuild(self) -> None:
        workers = self._workers.values()
        names: list[str | None] = list(dict.fromkeys(worker.model for worker in workers if worker.model is not None))
        names = names or [None]
        previous = self._models
        self._models = {name: ModelWorkers(name) for name in names}
        for worker in workers:
            # One that names no model belongs to the only one, and among several to none.
            if worker.model is not None or len(names) == 1:
                self._models[worker.model or names[0]].workers.append(worker)
        for name, model in self._models.items():
            self._form_groups(model, previous.get(name, model))

        known_names = [*self._former_names, *(name for name in previous if name is not None)]
        gone = [name for name in known_names if name not in self._models]
        self._former_names = dict.fromkeys(gone[-MAX_REMEMBERED:])

        groups = [group for model in self._models.values() for group in model.groups]
        batch_sizes = [worker.max_running for group in groups for worker in group.decodes]
        self._max_running = sum(filter(None, batch_sizes)) if batch_sizes and all(batch_sizes) else None

    def _form_groups(self, model: ModelWorkers, previous: ModelWorkers) -> None:
        model.healthy = [worker for worker in model.workers if worker.healthy]
        model.unequal_sizes = len(set(map(capacity, model.healthy))) > 1
        model.first_healthy_at = previous.first_healthy_at
        model.settled = previous.settled
        if model.healthy and not model.settled:
            model.first_healthy_at = model.first_healthy_at or time.monotonic()
            model.settled = self._has_settled(model, model.first_healthy_at)
        model.groups = pairing_groups(model.healthy, allow_alone=model.settled and not self._strict_roles)

    def _has_settled(self, model: ModelWorkers, first_healthy_at: float) -> bool:
        """Whether a model has both roles, or has waited long enough for the second."""
        roles = {worker.role for worker in model.healthy}
        if len(roles) == 2 or self._complete:
            return True
        other_role_is_loading = any(
            worker.loading and worker.role not in roles and worker.model in (None, model.name)
            for worker in self._workers.values()
        )
        if other_role_is_loading or self.starting:
            return False
        return time.monotonic() - first_healthy_at >= SETTLE_SECONDS

    def _log_fallbacks(self) -> None:
        """Says when workers begin to serve both roles, and when that ends."""
        fallbacks: set[tuple[str | None, Role]] = set()
        for model in self._models.values():
            roles = {group.decodes[0].role for group in model.groups if not group.prefills}
            previous_roles = {role for name, role in self._fallbacks if name == model.name}
            if roles - previous_roles:
                log.warning("%s", "; ".join(model.describe_fallbacks()))
            elif previous_roles and not roles and model.groups:
                log.info("each role%s has its own workers again", f" of {model.name!r}" if model.name else "")
            fallbacks.update((model.name, role) for role in roles)
        self._fallbacks = fallbacks
