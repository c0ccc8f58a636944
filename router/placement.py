"""Chooses the workers for each attempt at a request, and counts their load."""

import asyncio
import math
import random
import time
from collections.abc import Mapping

import msgspec

from router.errors import RouteError
from router.policy import POLICIES
from router.prompt import prompt_of
from router.roster import Roster
from router.settings import Settings
from router.teams import Model, Team, teams_of
from router.worker import Fingerprint, Worker, differences

GRACE_SECONDS = 2.0
"""How long a request waits when no worker can take it. For one that is loading it waits to its deadline."""
MOST_NAME_BYTES = 4096

Pair = tuple[Worker | None, Worker]

_name = msgspec.json.Decoder(str | None).decode


class Job:
    """One client request, over all its attempts."""

    def __init__(self, fields: Mapping[str, msgspec.Raw]) -> None:
        self.prompt = prompt_of(fields)
        self.model = _model(fields["model"]) if "model" in fields else None
        self.failed: list[Worker] = []  # they are chosen last
        self.pinned = False  # to workers that are compatible with its last placement
        self.suspect = False  # it may be killing workers, so one is always kept from it
        self.version: Fingerprint = {}  # of its last placement


class Placement:
    """Without `prefill`, `decode` does it alone, whatever its role. Their load counts until `prefilled` and `close`."""

    def __init__(self, prefill: Worker | None, decode: Worker, tokens: int, uncached: int, local: bool) -> None:
        self.prefill, self.decode = prefill, decode
        self.lapses = {decode: decode.lapses} if prefill is None else {prefill: prefill.lapses, decode: decode.lapses}
        self._tokens, self._uncached = tokens, uncached
        self._computing: Worker | None = decode if local or prefill is None else prefill
        self._open = True
        self._computing.queued += uncached
        decode.count(1, tokens)
        if prefill is not None:
            prefill.count(1, tokens)

    def prefilled(self) -> None:
        if self._computing is not None:
            self._computing.queued -= self._uncached
            self._computing = None
            if self.prefill is not None:
                self.prefill.count(-1, -self._tokens)

    def close(self) -> None:
        self.prefilled()
        if self._open:
            self._open = False
            self.decode.count(-1, -self._tokens)


class Placer:
    def __init__(self, roster: Roster, settings: Settings) -> None:
        self._roster, self._settings, self._chance = roster, settings, random.Random(settings.random_seed)
        self._policies = {
            role: POLICIES[name](self._chance.getrandbits(63)) for role, name in settings.policies.items()
        }

    def forget(self, worker: Worker) -> None:
        for policy in self._policies.values():
            policy.forget(worker)

    def place(self, job: Job) -> Placement | None:
        try:
            model = self._roster.find(job.model)
        except RouteError:
            return None  # `wait_to_place` says why
        teams = self._teams(job, model, model.healthy) if job.failed or job.pinned else model.teams
        pair = self._choose(job, teams)
        if pair is not None and job.suspect:
            pair = self._spare_one(job, model, pair)
        if pair is None:
            return None
        prefill, decode = pair
        job.model = model.name or job.model  # it stays with this model even if another turns up
        version = decode.fingerprint if prefill is None else {**prefill.fingerprint, **decode.fingerprint}
        job.version = {**job.version, **version} if job.pinned else version
        uncached = self._policies[decode.role].assign(decode, job.prompt)
        local = uncached < self._settings.local_prefill_below
        if prefill is not None and not local:
            uncached = self._policies["prefill"].assign(prefill, job.prompt)
        return Placement(prefill, decode, job.prompt.tokens, uncached, local)

    async def wait_to_place(self, job: Job) -> Placement:
        give_up = time.monotonic() + GRACE_SECONDS
        while (placement := self.place(job)) is None:
            if (model := self._model_unless_loading(job.model)) is not None:
                self._give_up_unless_expected(model, give_up, self._refusal(job, model))
            await asyncio.sleep(0.05)
        return placement

    def has_team(self, name: str | None) -> bool:
        try:
            return bool(self._roster.find(name).teams)
        except RouteError:
            return False

    async def wait_for_team(self, name: str | None) -> Team:
        give_up = time.monotonic() + GRACE_SECONDS
        while (model := self._model_unless_loading(name)) is None or not model.teams:
            if model is not None:
                self._give_up_unless_expected(model, give_up, model.shortage())
            await asyncio.sleep(0.05)
        return model.teams[0]

    def successor(self, job: Job, leaving: Worker) -> Placement | None:
        """Who takes over a running request with its state."""
        try:
            healthy = self._roster.find(job.model).healthy
        except RouteError:
            return None
        version = {**job.version, **leaving.fingerprint}
        fitting = [w for w in healthy if w is not leaving and not differences(version, w.fingerprint)]
        switched = leaving.role == "prefill" and leaving.status == "ok"  # and so as good as any prefill worker
        stays = self._settings.strict_roles or switched
        workers = [w for w in fitting if w.role == "decode"] or ([] if stays else fitting)
        if not workers or (job.suspect and len(healthy) < 2):
            return None
        policy = self._policies[workers[0].role]
        policy.assign(worker := policy.choose(_least_failed(workers, job), job.prompt, 0), job.prompt)
        return Placement(None, worker, job.prompt.tokens, 0, True)

    def _teams(self, job: Job, model: Model, workers: list[Worker]) -> list[Team]:
        """Of those that fit the job, and have failed it least."""
        if job.pinned:
            workers = [worker for worker in workers if not differences(job.version, worker.fingerprint)]
        teams = [
            Team(_least_failed(team.prefills, job), _least_failed(team.decodes, job), team.capacity)
            for team in teams_of(workers, alone=model.settled and not self._settings.strict_roles)
        ]
        failures = [max(map(job.failed.count, team.prefills[:1] + team.decodes[:1])) for team in teams]
        return [team for team, count in zip(teams, failures, strict=True) if count == min(failures)]

    def _choose(self, job: Job, teams: list[Team]) -> Pair | None:
        if not teams:
            return None
        team = teams[0] if len(teams) == 1 else self._chance.choices(teams, [team.capacity for team in teams])[0]
        policy = self._policies[team.decodes[0].role]
        if not team.prefills:
            return None, policy.choose(team.decodes, job.prompt, math.inf)
        prefill = self._policies["prefill"].choose(team.prefills, job.prompt, math.inf)
        return prefill, policy.choose(team.decodes, job.prompt, self._settings.local_prefill_below)

    def _spare_one(self, job: Job, model: Model, pair: Pair) -> Pair | None:
        """One that has failed it may be dying, so it is spared only for want of another."""
        spares = _least_failed(model.healthy, job)
        if any(worker not in pair for worker in spares):
            return pair
        others = ([worker for worker in model.healthy if worker is not spare] for spare in spares)
        return next(filter(None, (self._choose(job, self._teams(job, model, rest)) for rest in others)), None)

    def _model_unless_loading(self, name: str | None) -> Model | None:
        try:
            return self._roster.find(name)
        except RouteError as error:
            if error.status == 404 and self._roster.expects(None):
                return None
            raise

    def _give_up_unless_expected(self, model: Model, deadline: float, refusal: RouteError) -> None:
        settling = model.healthy and not model.settled and not self._settings.strict_roles
        if time.monotonic() > deadline and not settling and not self._roster.expects(model):
            raise refusal

    def _refusal(self, job: Job, model: Model) -> RouteError:
        if job.suspect and self._teams(job, model, model.healthy):
            return RouteError(503, "workers were lost while they ran this request, so the last ones are kept from it")
        if not (job.pinned and model.healthy):
            return model.shortage()
        fits = any(w.role == "decode" and not differences(job.version, w.fingerprint) for w in model.healthy)
        return model.lack("prefill" if fits else "decode", job.version)


def _least_failed(workers: list[Worker], job: Job) -> list[Worker]:
    fewest = min(map(job.failed.count, workers), default=0)
    return [worker for worker in workers if job.failed.count(worker) == fewest]


def _model(raw: msgspec.Raw) -> str | None:
    try:
        if len(raw) <= MOST_NAME_BYTES:
            return _name(raw) or None
    except (ValueError, msgspec.DecodeError):
        pass
    raise RouteError(400, f"`model` must be a string of at most {MOST_NAME_BYTES:,} bytes")
