"""Chooses the prefill and the decode worker for each attempt at a request, and counts the load that it puts on them.

`Placer.place` goes from the request's model to its pairing groups, picks one by weight, and lets each role's policy
pick a worker in it. The rest narrows the groups for the rare request that has failed, has begun, or is very long.
"""

import asyncio
import math
import random
import time
from collections.abc import Mapping
from enum import Enum, auto
from functools import cached_property

import msgspec

from router.errors import MALFORMED_JSON, RouteError
from router.policy.policies import POLICIES
from router.policy.prompt_hash import hash_prompt
from router.settings import RouterSettings
from router.workers.capacity import MinCapacity, capacity, capacity_to_require, max_new_tokens_of, with_capacity
from router.workers.models import ModelIndex
from router.workers.pairing import (
    ModelWorkers,
    PairingGroup,
    largest_groups,
    max_decode_capacity,
    max_prefill_capacity,
    pairing_groups,
    with_decode_capacity,
    with_prefill_capacity,
)
from router.workers.worker import Fingerprint, Worker, fingerprint_differences

GRACE_SECONDS = 2.0
"""How long a request waits when no worker can take it. For one that is loading it waits to its deadline."""
POLL_SECONDS = 0.05
MAX_MODEL_NAME_BYTES = 4096

WorkerPair = tuple[Worker | None, Worker]
"""The prefill worker, or None if the second does the whole request, and the worker that decodes."""

_decode_model_name = msgspec.json.Decoder(str | None).decode


class SizingStrategy(Enum):
    """Which workers count as large enough for a request. It goes down this list as workers turn out to be too small."""

    ESTIMATED = auto()
    LARGEST_PAIR = auto()
    LARGEST_ALONE = auto()  # a decode worker that is larger than every prefill worker


class RoutingInput:
    """What placement knows of one client request. It is read from the body, and updated between attempts."""

    def __init__(self, fields: Mapping[str, msgspec.Raw]) -> None:
        self._fields = fields
        self.prompt = hash_prompt(fields)
        self.model = model_name_of(fields)

        # Its failures.
        self.failed_workers: list[Worker] = []  # one entry for each. They are chosen last.
        self.suspect = False  # it may be killing workers, so one is always kept from it

        # The version of its workers. Once the answer has begun, it is pinned to that.
        self.pinned = False
        self.pair_fingerprint: Fingerprint = {}  # of both together, which a prefill worker must not contradict
        self.decode_fingerprint: Fingerprint = {}  # which a worker that continues the answer must equal

        # Its size.
        self.prompt_tokens = self.prompt.num_tokens  # an estimate, until a worker has said
        self.generated_tokens = 0  # when it was last placed
        self.sizing = SizingStrategy.ESTIMATED
        self.min_capacity: MinCapacity | None = None  # set once it has outgrown all the healthy workers

    @cached_property
    def max_new_tokens(self) -> int | None:
        return max_new_tokens_of(self._fields)

    @property
    def prefill_tokens(self) -> int:
        """What a prefill worker must hold. It computes the answer so far as well, and one more token."""
        return self.prompt_tokens + self.generated_tokens + 1

    @property
    def decode_tokens(self) -> int:
        """What a decode worker must hold. Without a limit on the answer, that is only what there is so far."""
        if self.max_new_tokens is None:
            return self.prefill_tokens
        return self.prompt_tokens + self.max_new_tokens


class Placement:
    """The workers of one attempt. It counts towards their load until `end_prefill` and `close`, which may be repeated.

    Without `prefill`, `decode` does the whole request, whatever its role.
    """

    def __init__(
        self, prefill: Worker | None, decode: Worker, prompt_tokens: int, uncached_tokens: int, local_prefill: bool
    ) -> None:
        """With `local_prefill`, the decode worker is expected to compute the `uncached_tokens` by itself."""
        self.prefill = prefill
        self.decode = decode
        self.down_counts = {decode: decode.down_count}  # to tell later whether either has gone down since
        self._prompt_tokens = prompt_tokens
        self._uncached_tokens = uncached_tokens
        self._computing_worker: Worker | None = decode if local_prefill or prefill is None else prefill
        self._open = True

        self._computing_worker.queued_tokens += uncached_tokens
        decode.add_load(1, prompt_tokens)
        if prefill is not None:
            self.down_counts[prefill] = prefill.down_count
            prefill.add_load(1, prompt_tokens)

    def end_prefill(self) -> None:
        """Releases the load of computing the prompt."""
        if self._computing_worker is None:
            return
        self._computing_worker.queued_tokens -= self._uncached_tokens
        self._computing_worker = None
        if self.prefill is not None:
            self.prefill.add_load(-1, -self._prompt_tokens)

    def close(self) -> None:
        """Releases all the load."""
        self.end_prefill()
        if self._open:
            self._open = False
            self.decode.add_load(-1, -self._prompt_tokens)


class Placer:
    """Places requests on the workers of a `ModelIndex`, with one policy for each role."""

    def __init__(self, models: ModelIndex, settings: RouterSettings) -> None:
        self._models = models
        self._settings = settings
        self._random = random.Random(settings.random_seed)
        self._policies = {
            role: POLICIES[name](self._random.getrandbits(63)) for role, name in settings.policies.items()
        }

    def place(self, request: RoutingInput) -> Placement | None:
        """Chooses the workers for an attempt. Returns None if there are none now; `wait_to_place` says why."""
        model = self._find_model(request.model)
        if model is None:
            return None
        if request.failed_workers or request.pinned or request.min_capacity:
            groups = self._groups_for_retry(request, model, model.healthy)
        elif model.unequal_sizes:
            groups = self._large_enough(request, model.groups)
        else:
            groups = model.groups

        pair = self._choose_pair(request, groups)
        if pair is not None and request.suspect:
            pair = self._spare_a_worker(request, model, pair)
        if pair is None:
            return None
        request.model = model.name or request.model  # it stays with this model even if another turns up
        return self._assign(request, *pair)

    def _choose_pair(self, request: RoutingInput, groups: list[PairingGroup]) -> WorkerPair | None:
        if not groups:
            return None
        if len(groups) == 1:
            group = groups[0]
        else:
            (group,) = self._random.choices(groups, weights=[group.weight for group in groups])
        decode_policy = self._policies[group.decodes[0].role]
        if not group.prefills:
            return None, decode_policy.choose(group.decodes, request.prompt, local_prefill_below=math.inf)
        prefill = self._policies["prefill"].choose(group.prefills, request.prompt, local_prefill_below=math.inf)
        decode = decode_policy.choose(group.decodes, request.prompt, self._settings.local_prefill_below)
        return prefill, decode

    def _assign(self, request: RoutingInput, prefill: Worker | None, decode: Worker) -> Placement:
        """Tells the request and the policies of a choice, and starts to count its load."""
        fingerprint = decode.fingerprint if prefill is None else {**prefill.fingerprint, **decode.fingerprint}
        request.pair_fingerprint = {**request.pair_fingerprint, **fingerprint} if request.pinned else fingerprint
        request.decode_fingerprint = decode.fingerprint

        uncached_tokens = self._policies[decode.role].assign(decode, request.prompt)
        local_prefill = uncached_tokens < self._settings.local_prefill_below
        if prefill is not None and not local_prefill:
            uncached_tokens = self._policies["prefill"].assign(prefill, request.prompt)
        return Placement(prefill, decode, request.prompt.num_tokens, uncached_tokens, local_prefill)

    def _find_model(self, name: str | None) -> ModelWorkers | None:
        try:
            return self._models.find(name)
        except RouteError:
            return None

    def forget(self, worker: Worker) -> None:
        """Tells the policies that the worker's prefix cache is empty, or that it is gone."""
        for policy in self._policies.values():
            policy.forget(worker)

    # Waiting for workers.

    def can_serve(self, model_name: str | None) -> bool:
        """Whether the model has a pairing group."""
        model = self._find_model(model_name)
        return model is not None and bool(model.groups)

    async def wait_for_workers(self, model_name: str | None) -> PairingGroup:
        """Waits until the model has a pairing group. Raises if none is to be expected."""
        grace_ends = time.monotonic() + GRACE_SECONDS
        while True:
            model = self._find_model_unless_expected(model_name)
            if model is not None and model.groups:
                return model.groups[0]
            if model is not None and self._should_give_up(model, grace_ends):
                raise model.no_group_error()
            await asyncio.sleep(POLL_SECONDS)

    async def wait_to_place(self, request: RoutingInput) -> Placement:
        """Places the request as soon as that is possible. Raises if no suitable worker is to be expected."""
        grace_ends = time.monotonic() + GRACE_SECONDS
        while (placement := self.place(request)) is None:
            model = self._find_model_unless_expected(request.model)
            if model is not None and self._should_give_up(model, grace_ends):
                raise self._why_not_placed(request, model)
            await asyncio.sleep(POLL_SECONDS)
        return placement

    def _find_model_unless_expected(self, name: str | None) -> ModelWorkers | None:
        """Returns None for an unknown model that a worker which is loading may turn out to serve."""
        try:
            return self._models.find(name)
        except RouteError as error:
            if error.status == 404 and self._models.expects_worker(None):
                return None
            raise

    def _should_give_up(self, model: ModelWorkers, grace_ends: float) -> bool:
        # A model that has only one role so far is about to get the other, or to be served without it.
        is_settling = model.healthy and not model.settled and not self._settings.strict_roles
        return time.monotonic() > grace_ends and not is_settling and not self._models.expects_worker(model)

    def _why_not_placed(self, request: RoutingInput, model: ModelWorkers) -> RouteError:
        if request.suspect and self._groups_for_retry(request, model, model.healthy):
            return RouteError(503, "workers were lost while they ran this request, so the last ones are kept from it")
        if request.min_capacity is not None and model.healthy:
            return model.too_small_error(request.min_capacity)
        if not (request.pinned and model.healthy):
            return model.no_group_error()

        # The answer has begun, and no worker is of its version.
        fingerprint = request.decode_fingerprint
        decodes = [worker for worker in model.healthy if worker.role == "decode"]
        if any(worker.fingerprint == fingerprint for worker in decodes):
            return model.no_worker_error("prefill", request.pair_fingerprint)
        if any(fingerprint_differences(fingerprint, worker.fingerprint) for worker in decodes):
            return model.no_worker_error("decode", fingerprint)
        return model.no_equal_worker_error(fingerprint)

    # Later attempts, and migrations.

    def place_migration(self, request: RoutingInput, source: Worker) -> Placement | None:
        """Chooses the worker that is to take over a running request with its KV cache. None if it should stay."""
        model = self._find_model(request.model)
        if model is None or (request.suspect and len(model.healthy) < 2):
            return None
        equal = [other for other in model.healthy if other is not source and other.fingerprint == source.fingerprint]
        # An answer without a limit might be cut short on a smaller worker, and can finish where it is.
        num_tokens = math.inf if request.max_new_tokens is None else request.decode_tokens
        suitable = with_capacity(equal, capacity_to_require(num_tokens, capacity(source)))

        # A prefill worker may stand in, unless the source has become one itself, and so is as good as any.
        targets = [worker for worker in suitable if worker.role == "decode"]
        has_switched = source.role == "prefill" and source.healthy
        if not targets and not has_switched and not self._settings.strict_roles:
            targets = suitable
        if not targets:
            return None
        policy = self._policies[targets[0].role]
        target = policy.choose(_least_failed(targets, request), request.prompt, local_prefill_below=0)
        policy.assign(target, request.prompt)
        return Placement(None, target, request.prompt.num_tokens, uncached_tokens=0, local_prefill=True)

    def _groups_for_retry(
        self, request: RoutingInput, model: ModelWorkers, workers: list[Worker]
    ) -> list[PairingGroup]:
        """Groups those of `workers` that suit the request's version and size, and have failed it least."""
        needed = request.min_capacity
        if needed is None:
            groups = self._compatible_groups(request, model, workers)
        else:
            # Smaller workers count as missing, so the other role may stand in for them.
            large = [worker for worker in workers if capacity(worker) >= needed.for_role(worker.role)]
            groups = self._compatible_groups(request, model, large)
            groups = with_decode_capacity(groups, needed.decode)  # a prefill worker that is alone must hold it all
        if model.unequal_sizes:
            groups = self._large_enough(request, groups)

        # First the workers within each group, and then the groups by the worse of their two roles.
        groups = [
            PairingGroup(_least_failed(group.prefills, request), _least_failed(group.decodes, request), group.weight)
            for group in groups
        ]
        failures = [max(map(request.failed_workers.count, group.prefills[:1] + group.decodes[:1])) for group in groups]
        fewest = min(failures, default=0)
        return [group for group, count in zip(groups, failures, strict=True) if count == fewest]

    def _compatible_groups(
        self, request: RoutingInput, model: ModelWorkers, workers: list[Worker]
    ) -> list[PairingGroup]:
        """Groups `workers`. An answer that has begun goes on only where the fingerprint is the same, key for key."""
        allow_alone = model.settled and not self._settings.strict_roles
        if not request.pinned:
            return pairing_groups(workers, allow_alone=allow_alone)
        equal = [worker for worker in workers if worker.fingerprint == request.decode_fingerprint]
        prefills = [
            worker
            for worker in workers
            if worker.role == "prefill" and not fingerprint_differences(request.pair_fingerprint, worker.fingerprint)
        ]
        groups = pairing_groups(list(dict.fromkeys([*equal, *prefills])), allow_alone=allow_alone)
        return [group for group in groups if group.decodes[0].fingerprint == request.decode_fingerprint]

    def _spare_a_worker(self, request: RoutingInput, model: ModelWorkers, pair: WorkerPair) -> WorkerPair | None:
        """For a suspect request: `pair` if that leaves a worker untouched, else another choice that does, or None.

        A worker that has failed the request may be dying, so it counts as the spared one only for want of another.
        """
        spares = _least_failed(model.healthy, request)
        if any(worker not in pair for worker in spares):
            return pair
        for spare in spares:
            others = [worker for worker in model.healthy if worker is not spare]
            other_pair = self._choose_pair(request, self._groups_for_retry(request, model, others))
            if other_pair is not None:
                return other_pair
        return None

    # Workers of unequal size.

    def _large_enough(self, request: RoutingInput, groups: list[PairingGroup]) -> list[PairingGroup]:
        """Narrows the groups to the workers that the request's `SizingStrategy` allows."""
        if not groups:
            return groups
        if request.sizing is SizingStrategy.ESTIMATED:
            decode_capacity = capacity_to_require(request.decode_tokens, max_decode_capacity(groups))
            groups = with_decode_capacity(groups, decode_capacity)
            largest_prefill = max_prefill_capacity(groups)
            # A worker's refusal shows that a new prompt is too long. For an answer that has begun we know it.
            alone = request.pinned and largest_prefill < request.prefill_tokens <= max_decode_capacity(groups)
            groups = with_prefill_capacity(groups, capacity_to_require(request.prefill_tokens, largest_prefill))
        else:
            groups = largest_groups(groups)
            prefill_tokens = min(request.prefill_tokens, max_decode_capacity(groups))
            has_outgrown_prefills = request.pinned and max_prefill_capacity(groups) < prefill_tokens
            alone = has_outgrown_prefills or request.sizing is SizingStrategy.LARGEST_ALONE
        if alone and not self._settings.strict_roles:
            return [group._replace(prefills=[]) for group in groups]
        return groups

    def place_on_larger(
        self, request: RoutingInput, prefill: Worker | None, decode: Worker, decode_above: float = 0
    ) -> Placement | None:
        """Places a request that these two refused or cut short, with its next `SizingStrategy`.

        Returns None if no other workers can hold more, or no decode worker more than `decode_above` tokens.
        """
        model = self._find_model(request.model)
        if model is None or request.min_capacity or not model.unequal_sizes:
            return None
        groups = self._compatible_groups(request, model, model.healthy)
        if not groups:
            return None
        decode_capacity = max_decode_capacity(groups)
        if decode_capacity <= decode_above:
            return None

        prefill_capacity = max_prefill_capacity(largest_groups(groups))
        tried_prefill_capacity = capacity(prefill or decode)
        has_larger_pair = decode_capacity > capacity(decode) or prefill_capacity > tried_prefill_capacity
        is_larger_alone = decode_capacity > tried_prefill_capacity and not self._settings.strict_roles
        if request.sizing is SizingStrategy.ESTIMATED and has_larger_pair:
            request.sizing = SizingStrategy.LARGEST_PAIR
        elif request.sizing is not SizingStrategy.LARGEST_ALONE and is_larger_alone:
            request.sizing = SizingStrategy.LARGEST_ALONE
        else:
            return None
        return self.place(request)

    def require_capacity(self, request: RoutingInput, needed: MinCapacity, *, served_before: bool) -> bool:
        """Sets the `min_capacity` of a request that `place_on_larger` cannot place. Returns whether it is to go on.

        It goes on only if a worker that is away can hold it, or one has `served_before`. Otherwise a client could make
        prefill workers decode at will.
        """
        model = self._find_model(request.model)
        if model is None:
            return False
        known = request.min_capacity or MinCapacity()
        needed = MinCapacity(max(needed.prefill, known.prefill), max(needed.decode, known.decode))
        if needed == known:
            return False
        if not (served_before or self._could_hold_if_healthy(request, model, needed)):
            return False
        request.min_capacity = needed
        request.sizing = SizingStrategy.LARGEST_PAIR
        return True

    def _could_hold_if_healthy(self, request: RoutingInput, model: ModelWorkers, needed: MinCapacity) -> bool:
        sizes = self._models.known_sizes(model)
        if request.pinned:
            fingerprints: list[Fingerprint] = [request.decode_fingerprint, {}]  # a worker that is loading has none
            sizes = [size for size in sizes if size.role == "prefill" or size.fingerprint in fingerprints]
        roles = {size.role for size in sizes if size.capacity >= needed.for_role(size.role)}
        return "decode" in roles and ("prefill" in roles or not self._settings.strict_roles)


def _least_failed(workers: list[Worker], request: RoutingInput) -> list[Worker]:
    """Those of the workers that have failed this request least often."""
    fewest = min(map(request.failed_workers.count, workers), default=0)
    return [worker for worker in workers if request.failed_workers.count(worker) == fewest]


def model_name_of(fields: Mapping[str, msgspec.Raw]) -> str | None:
    """The model that a body names, if any."""
    raw = fields.get("model")
    if raw is None:
        return None
    try:
        if len(raw) <= MAX_MODEL_NAME_BYTES:
            return _decode_model_name(raw) or None
    except MALFORMED_JSON:
        pass
    raise RouteError(400, f"`model` must be a string of at most {MAX_MODEL_NAME_BYTES:,} bytes")
