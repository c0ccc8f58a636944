"""Chooses the workers for each attempt at a request, and counts their load."""

import asyncio
import math
import random
import time
from collections.abc import Mapping
from enum import Enum, auto
from functools import cached_property

import msgspec

from router.errors import RouteError
from router.policy.policies import POLICIES
from router.policy.prompt_hash import hash_prompt
from router.settings import RouterSettings
from router.workers.capacity import MinCapacity, capacity, least_capacity, max_new_tokens_of, with_capacity
from router.workers.models import ModelIndex
from router.workers.pairing import (
    ModelWorkers,
    PairingGroup,
    largest_decode,
    largest_groups,
    largest_prefill,
    pairing_groups,
    with_decodes_of,
    with_prefills_of,
)
from router.workers.worker import Fingerprint, Worker, fingerprint_differences

GRACE_SECONDS = 2.0
"""How long a request waits when no worker can take it. For one that is loading it waits to its deadline."""
MOST_NAME_BYTES = 4096

Pair = tuple[Worker | None, Worker]

_name = msgspec.json.Decoder(str | None).decode


class SizingStrategy(Enum):
    """Which workers are large enough for a request. It goes down this list as workers turn out to be too small."""

    ESTIMATED = auto()
    LARGEST_PAIR = auto()
    LARGEST_ALONE = auto()  # a decode worker that is larger than every prefill worker


class RoutingInput:
    """One client request, over all its attempts."""

    def __init__(self, fields: Mapping[str, msgspec.Raw]) -> None:
        self.prompt = hash_prompt(fields)
        self.model = _model(fields["model"]) if "model" in fields else None
        self.failed_workers: list[Worker] = []  # they are chosen last
        self.pinned = False  # to workers that are compatible with its last placement
        self.suspect = False  # it may be killing workers, so one is always kept from it
        self.pair_fingerprint: Fingerprint = {}  # of its last placement
        self.decode_fingerprint: Fingerprint = {}  # that of the worker which writes the answer, which a successor must equal
        self.sizing = SizingStrategy.ESTIMATED
        self.min_capacity: MinCapacity | None = (
            None  # once it has outgrown the healthy workers. Smaller ones then count as missing.
        )
        self.prompt_tokens = self.prompt.tokens  # an estimate, until a worker has said
        self.generated_tokens = 0  # when it was last placed
        self._fields = fields

    @cached_property
    def max_new_tokens(self) -> int | None:
        return max_new_tokens_of(self._fields)

    @property
    def prefill_tokens(self) -> int:
        """What a prefill worker must hold. It computes the answer so far as well, and one more token."""
        return self.prompt_tokens + self.generated_tokens + 1

    @property
    def decode_tokens(self) -> int:
        return self.prefill_tokens if self.max_new_tokens is None else self.prompt_tokens + self.max_new_tokens


class Placement:
    """Without `prefill`, `decode` does it alone, whatever its role. Their load counts until `prefilled` and `close`."""

    def __init__(self, prefill: Worker | None, decode: Worker, tokens: int, uncached: int, local: bool) -> None:
        self.prefill, self.decode = prefill, decode
        self.down_counts = (
            {decode: decode.down_count} if prefill is None else {prefill: prefill.down_count, decode: decode.down_count}
        )
        self._tokens, self._uncached = tokens, uncached
        self._computing: Worker | None = decode if local or prefill is None else prefill
        self._open = True
        self._computing.queued_tokens += uncached
        decode.add_load(1, tokens)
        if prefill is not None:
            prefill.add_load(1, tokens)

    def end_prefill(self) -> None:
        if self._computing is not None:
            self._computing.queued_tokens -= self._uncached
            self._computing = None
            if self.prefill is not None:
                self.prefill.add_load(-1, -self._tokens)

    def close(self) -> None:
        self.end_prefill()
        if self._open:
            self._open = False
            self.decode.add_load(-1, -self._tokens)


class Placer:
    def __init__(self, roster: ModelIndex, settings: RouterSettings) -> None:
        self._roster, self._settings, self._chance = roster, settings, random.Random(settings.random_seed)
        self._policies = {
            role: POLICIES[name](self._chance.getrandbits(63)) for role, name in settings.policies.items()
        }

    def forget(self, worker: Worker) -> None:
        for policy in self._policies.values():
            policy.forget(worker)

    def place(self, job: RoutingInput) -> Placement | None:
        try:
            model = self._roster.find(job.model)
        except RouteError:
            return None  # `wait_to_place` says why
        if job.failed_workers or job.pinned or job.min_capacity:
            teams = self._teams(job, model, model.healthy)
        else:
            teams = self._large_enough(job, model.groups) if model.unequal else model.groups
        pair = self._choose(job, teams)
        if pair is not None and job.suspect:
            pair = self._spare_one(job, model, pair)
        if pair is None:
            return None
        prefill, decode = pair
        job.model = model.name or job.model  # it stays with this model even if another turns up
        version = decode.fingerprint if prefill is None else {**prefill.fingerprint, **decode.fingerprint}
        job.pair_fingerprint = {**job.pair_fingerprint, **version} if job.pinned else version
        job.decode_fingerprint = decode.fingerprint
        uncached = self._policies[decode.role].assign(decode, job.prompt)
        local = uncached < self._settings.local_prefill_below
        if prefill is not None and not local:
            uncached = self._policies["prefill"].assign(prefill, job.prompt)
        return Placement(prefill, decode, job.prompt.tokens, uncached, local)

    def place_on_larger(
        self, job: RoutingInput, prefill: Worker | None, decode: Worker, decode_above: float = 0
    ) -> Placement | None:
        """For a request that these two refused or cut short. None if no other workers can hold more, or no decode
        worker more than `decode_above` tokens."""
        try:
            model = self._roster.find(job.model)
        except RouteError:
            return None
        if job.min_capacity or not (model.unequal and (teams := self._compatible(job, model, model.healthy))):
            return None
        decode_capacity, prefill_capacity = largest_decode(teams), largest_prefill(largest_groups(teams))
        if decode_capacity <= decode_above:
            return None
        tried_prefill = capacity(prefill or decode)
        if job.sizing is SizingStrategy.ESTIMATED and (
            decode_capacity > capacity(decode) or prefill_capacity > tried_prefill
        ):
            job.sizing = SizingStrategy.LARGEST_PAIR
        elif job.sizing is not SizingStrategy.LARGEST_ALONE and decode_capacity > tried_prefill:
            if self._settings.strict_roles:
                return None
            job.sizing = SizingStrategy.LARGEST_ALONE
        else:
            return None
        return self.place(job)

    def require_capacity(self, job: RoutingInput, need: MinCapacity, *, served_before: bool) -> bool:
        """For a request that `place_on_larger` cannot place. Whether it is to go on, which it does if a worker that is
        away can hold it, or one has `served_before`. Else a client could make prefill workers decode at will."""
        try:
            model = self._roster.find(job.model)
        except RouteError:
            return False
        known = job.min_capacity or MinCapacity()
        need = MinCapacity(max(need.prefill, known.prefill), max(need.decode, known.decode))
        if need == known or not (served_before or self._could_hold(job, model, need)):
            return False
        job.min_capacity, job.sizing = need, SizingStrategy.LARGEST_PAIR
        return True

    def _could_hold(self, job: RoutingInput, model: ModelWorkers, need: MinCapacity) -> bool:
        """If all the workers were healthy."""
        sizes = self._roster.known_sizes(model)
        if job.pinned:  # one that is loading has no fingerprint
            sizes = [
                size for size in sizes if size.role == "prefill" or size.fingerprint in ({}, job.decode_fingerprint)
            ]
        roles = {size.role for size in sizes if size.capacity >= need.of(size.role)}
        return "decode" in roles and ("prefill" in roles or not self._settings.strict_roles)

    async def wait_to_place(self, job: RoutingInput) -> Placement:
        give_up = time.monotonic() + GRACE_SECONDS
        while (placement := self.place(job)) is None:
            if (model := self._model_unless_loading(job.model)) is not None:
                self._give_up_unless_expected(model, give_up, self._refusal(job, model))
            await asyncio.sleep(0.05)
        return placement

    def can_serve(self, name: str | None) -> bool:
        try:
            return bool(self._roster.find(name).groups)
        except RouteError:
            return False

    async def wait_for_group(self, name: str | None) -> PairingGroup:
        give_up = time.monotonic() + GRACE_SECONDS
        while (model := self._model_unless_loading(name)) is None or not model.groups:
            if model is not None:
                self._give_up_unless_expected(model, give_up, model.shortage())
            await asyncio.sleep(0.05)
        return model.groups[0]

    def place_migration(self, job: RoutingInput, leaving: Worker) -> Placement | None:
        """Who takes over a running request with its state."""
        try:
            healthy = self._roster.find(job.model).healthy
        except RouteError:
            return None
        fitting = [w for w in healthy if w is not leaving and w.fingerprint == leaving.fingerprint]
        # An answer without a limit might be cut short on a smaller worker, and can finish where it is.
        tokens = math.inf if job.max_new_tokens is None else job.decode_tokens
        fitting = with_capacity(fitting, least_capacity(tokens, capacity(leaving)))
        switched = leaving.role == "prefill" and leaving.status == "ok"  # and so as good as any prefill worker
        stays = self._settings.strict_roles or switched
        workers = [w for w in fitting if w.role == "decode"] or ([] if stays else fitting)
        if not workers or (job.suspect and len(healthy) < 2):
            return None
        policy = self._policies[workers[0].role]
        policy.assign(worker := policy.choose(_least_failed(workers, job), job.prompt, 0), job.prompt)
        return Placement(None, worker, job.prompt.tokens, 0, True)

    def _teams(self, job: RoutingInput, model: ModelWorkers, workers: list[Worker]) -> list[PairingGroup]:
        """Of those that fit the job, and have failed it least."""
        if job.min_capacity is None:
            teams = self._compatible(job, model, workers)
        else:
            teams = self._compatible(job, model, [w for w in workers if capacity(w) >= job.min_capacity.of(w.role)])
            teams = with_decodes_of(teams, job.min_capacity.decode)  # a prefill worker that is alone must hold it all
        if model.unequal:
            teams = self._large_enough(job, teams)
        teams = [
            PairingGroup(_least_failed(team.prefills, job), _least_failed(team.decodes, job), team.weight)
            for team in teams
        ]
        failures = [max(map(job.failed_workers.count, team.prefills[:1] + team.decodes[:1])) for team in teams]
        return [team for team, count in zip(teams, failures, strict=True) if count == min(failures)]

    def _compatible(self, job: RoutingInput, model: ModelWorkers, workers: list[Worker]) -> list[PairingGroup]:
        """An answer that has begun goes on only where the fingerprint is the same, key for key."""
        alone = model.settled and not self._settings.strict_roles
        if not job.pinned:
            return pairing_groups(workers, alone=alone)
        equal = [w for w in workers if w.fingerprint == job.decode_fingerprint]
        prefills = [
            w
            for w in workers
            if w.role == "prefill" and not fingerprint_differences(job.pair_fingerprint, w.fingerprint)
        ]
        teams = pairing_groups(list(dict.fromkeys([*equal, *prefills])), alone=alone)
        return [team for team in teams if team.decodes[0].fingerprint == job.decode_fingerprint]

    def _large_enough(self, job: RoutingInput, teams: list[PairingGroup]) -> list[PairingGroup]:
        if not teams:
            return teams
        if job.sizing is SizingStrategy.ESTIMATED:
            teams = with_decodes_of(teams, least_capacity(job.decode_tokens, largest_decode(teams)))
            largest = largest_prefill(teams)
            # A worker's refusal shows that a new prompt is too long. For an answer that has begun we know it.
            alone = job.pinned and largest < job.prefill_tokens <= largest_decode(teams)
            teams = with_prefills_of(teams, least_capacity(job.prefill_tokens, largest))
        else:
            teams = largest_groups(teams)
            outgrown = job.pinned and largest_prefill(teams) < min(job.prefill_tokens, largest_decode(teams))
            alone = outgrown or job.sizing is SizingStrategy.LARGEST_ALONE
        if alone and not self._settings.strict_roles:
            return [team._replace(prefills=[]) for team in teams]
        return teams

    def _choose(self, job: RoutingInput, teams: list[PairingGroup]) -> Pair | None:
        if not teams:
            return None
        team = teams[0] if len(teams) == 1 else self._chance.choices(teams, [team.weight for team in teams])[0]
        policy = self._policies[team.decodes[0].role]
        if not team.prefills:
            return None, policy.choose(team.decodes, job.prompt, math.inf)
        prefill = self._policies["prefill"].choose(team.prefills, job.prompt, math.inf)
        return prefill, policy.choose(team.decodes, job.prompt, self._settings.local_prefill_below)

    def _spare_one(self, job: RoutingInput, model: ModelWorkers, pair: Pair) -> Pair | None:
        """One that has failed it may be dying, so it is spared only for want of another."""
        spares = _least_failed(model.healthy, job)
        if any(worker not in pair for worker in spares):
            return pair
        others = ([worker for worker in model.healthy if worker is not spare] for spare in spares)
        return next(filter(None, (self._choose(job, self._teams(job, model, rest)) for rest in others)), None)

    def _model_unless_loading(self, name: str | None) -> ModelWorkers | None:
        try:
            return self._roster.find(name)
        except RouteError as error:
            if error.status == 404 and self._roster.expects(None):
                return None
            raise

    def _give_up_unless_expected(self, model: ModelWorkers, deadline: float, refusal: RouteError) -> None:
        settling = model.healthy and not model.settled and not self._settings.strict_roles
        if time.monotonic() > deadline and not settling and not self._roster.expects(model):
            raise refusal

    def _refusal(self, job: RoutingInput, model: ModelWorkers) -> RouteError:
        if job.suspect and self._teams(job, model, model.healthy):
            return RouteError(503, "workers were lost while they ran this request, so the last ones are kept from it")
        if job.min_capacity is not None and model.healthy:
            return model.lack_of_capacity(job.min_capacity)
        if not (job.pinned and model.healthy):
            return model.shortage()
        decodes = [worker for worker in model.healthy if worker.role == "decode"]
        if any(worker.fingerprint == job.decode_fingerprint for worker in decodes):
            return model.lack("prefill", job.pair_fingerprint)
        if any(fingerprint_differences(job.decode_fingerprint, worker.fingerprint) for worker in decodes):
            return model.lack("decode", job.decode_fingerprint)
        return model.lack_of_equal(job.decode_fingerprint)


def _least_failed(workers: list[Worker], job: RoutingInput) -> list[Worker]:
    fewest = min(map(job.failed_workers.count, workers), default=0)
    return [worker for worker in workers if job.failed_workers.count(worker) == fewest]


def _model(raw: msgspec.Raw) -> str | None:
    try:
        if len(raw) <= MOST_NAME_BYTES:
            return _name(raw) or None
    except (ValueError, msgspec.DecodeError):
        pass
    raise RouteError(400, f"`model` must be a string of at most {MOST_NAME_BYTES:,} bytes")
