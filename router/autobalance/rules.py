"""Decides when workers should switch roles, and which. Pure.

It reads only what workers report, and takes them in an order that all balancers share. So balancers that decide at once
choose the same workers, and one that comes later finds a fresh switch, and waits.

A role's *demand* is the number of workers that it would keep fully loaded, and its *load* is that over the number that
it has. The role with the higher load is the *taker*, and the other the *giver*.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from router.protocol.health import ROLES, HealthReport, Role
from router.settings import AutoBalanceSettings

READ_SECONDS = 1.0
MAX_GAP_SECONDS = 3.0  # between readings, after which the earlier ones do not count

BOTTLENECK_LOAD = 0.85
TARGET_LOAD = 0.7  # the taker gets no more workers than bring it to this, since the giver's load may still be building
MAX_GIVER_LOAD = 0.9  # after a switch, as a fraction of the taker's load and of a full one

BACKLOG_SECONDS = 10.0  # in which a backlog of prompts should be gone
FULL_POOL_USE = 0.9
MAX_FIXED_TOKEN_TIME = 0.8  # the part of the limit on the time per token that may be put down to the model itself

# These are multiples of --auto-balance-interval.
REVERSAL_INTERVALS = 3  # before a switch is undone
REGRET_INTERVALS = 6  # a role that needs a worker back within this time
FLOOR_INTERVALS = 30  # then keeps it for this long


class RoleDemand(NamedTuple):
    workers: float
    cause: str  # what shows it


class BalanceDecision(NamedTuple):
    """Which workers are to switch, if any, and why."""

    reason: str
    role: Role | None = None  # that the chosen are to take
    chosen: Sequence[int] = ()  # their positions among the reports


class _DemandReading(NamedTuple):
    at: float
    demands: dict[Role, RoleDemand]


class RoleBalancer:
    """Balances the roles of the workers of one model."""

    def __init__(self, settings: AutoBalanceSettings) -> None:
        self._settings = settings
        self._minimums: dict[Role, int] = {"prefill": settings.min_prefill, "decode": settings.min_decode}
        self._members: list[tuple[str | None, str | None]] = []  # the incarnations and roles at the last reading
        self._readings: deque[_DemandReading] = deque()
        self._least_token_time = math.inf  # which further workers would not shorten
        self._failed_at = -math.inf

        self._counts: dict[Role, int] = {}
        self._shrunk_at: dict[Role, float] = {}  # when each role last lost a worker
        self._floors: dict[Role, tuple[int, float]] = {}  # the workers that a role keeps, and until when

    def decide(self, reports: Sequence[HealthReport], now: float) -> BalanceDecision:
        """Takes in the reports of the healthy workers. Call it every `READ_SECONDS`."""
        by_role = {role: [report for report in reports if report.role == role] for role in ROLES}
        counts = {role: len(by_role[role]) for role in ROLES}
        self._update_floors(counts, now)
        demands = self._measure(reports, by_role, now)
        if demands is None:
            return BalanceDecision("measuring, since the workers have changed")

        # A role below its minimum comes first, and then the one with the higher load.
        loads = {role: demands[role].workers / max(1, counts[role]) for role in ROLES}
        below_minimum = {role: counts[role] < self._minimums[role] for role in ROLES}
        taker = max(ROLES, key=lambda role: (below_minimum[role], loads[role]))
        giver: Role = "decode" if taker == "prefill" else "prefill"
        reason = ", and ".join(f"{role} is at {loads[role]:.0%} ({demands[role].cause})" for role in (taker, giver))

        # How many workers the taker should get.
        if below_minimum[taker]:
            num_switches = self._minimums[taker] - counts[taker]
            reason = f"{taker} has fewer workers than its minimum of {self._minimums[taker]}"
        elif loads[taker] < BOTTLENECK_LOAD:
            return BalanceDecision(f"no bottleneck: {reason}")
        else:
            num_switches = _num_spare(demands[taker].workers, counts[taker], demands[giver].workers, counts[giver])
            if not num_switches:
                return BalanceDecision(f"{reason}, so it has no worker to spare")

        # How many the giver may lose, and whether now.
        num_switches = min(num_switches, counts[giver] - self._minimums[giver])
        if num_switches <= 0:
            return BalanceDecision(f"{reason}, but {giver} is at its minimum of {self._minimums[giver]}")
        floor, floor_ends = self._floors.get(giver, (0, 0.0))
        if now < floor_ends and not below_minimum[taker]:
            num_switches = min(num_switches, counts[giver] - floor)
            if num_switches <= 0:
                return BalanceDecision(f"{reason}, but {giver} has lately had too few with fewer than {floor}")
        wait = self._seconds_to_wait(reports, giver, now)
        if wait > 0:
            return BalanceDecision(
                f"{reason}, but the last order to switch is too fresh for another {math.ceil(wait)} s"
            )

        candidates = _switch_candidates(reports, giver)
        if not candidates:
            return BalanceDecision(f"{reason}, but no {giver} worker can switch")
        return BalanceDecision(reason, taker, candidates[:num_switches])

    def note_failed_switch(self, now: float) -> None:
        """So that it is not tried again at once."""
        self._failed_at = now

    def _measure(
        self, reports: Sequence[HealthReport], by_role: dict[Role, list[HealthReport]], now: float
    ) -> dict[Role, RoleDemand] | None:
        """Each role's mean demand over half an interval. None until the same workers have been read for so long."""
        readings = self._readings
        members = [(report.incarnation, report.role) for report in reports]
        if members != self._members or (readings and now - readings[-1].at > MAX_GAP_SECONDS):
            self._members = members
            readings.clear()
        prefill = _prefill_demand(by_role["prefill"])
        decode = self._decode_demand(by_role["decode"], by_role["prefill"])
        readings.append(_DemandReading(now, {"prefill": prefill, "decode": decode}))

        window = self._settings.interval / 2
        if now - readings[0].at < window:
            return None
        while now - readings[1].at >= window:
            readings.popleft()
        return {
            role: RoleDemand(fmean(reading.demands[role].workers for reading in readings), latest.cause)
            for role, latest in readings[-1].demands.items()
        }

    def _decode_demand(self, decodes: list[HealthReport], prefills: list[HealthReport]) -> RoleDemand:
        """A decode worker is as busy with one request as with many, so what counts is how full it is."""
        demands = [
            RoleDemand(sum(report.pool_use for report in decodes) / FULL_POOL_USE, "its pools"),
            RoleDemand(sum(report.running / (report.max_running or math.inf) for report in decodes), "its batches"),
        ]
        limit = self._settings.seconds_per_token
        if limit is not None:
            token_times = [report.seconds_per_token for report in decodes if report.seconds_per_token]
            fixed = self._least_token_time = min(self._least_token_time, MAX_FIXED_TOKEN_TIME * limit, *token_times)
            excess = sum(seconds - fixed for seconds in token_times)
            demands.append(RoleDemand(excess / (limit - fixed), "its time per token"))
        demand = max(demands)

        # Prompts that wait on prefill workers for room to be granted are demand that does not show yet.
        pool_tokens = sum(report.pool_tokens or 0 for report in decodes)
        blocked_tokens = sum(report.blocked_tokens for report in prefills)
        if pool_tokens and blocked_tokens:
            growth = 1 + min(1, blocked_tokens / pool_tokens)
            return RoleDemand(demand.workers * growth, f"{demand.cause}, and prompts wait for room")
        return demand

    def _update_floors(self, counts: dict[Role, int], now: float) -> None:
        """Learns from a switch that was undone. Loads grow faster than workers fall, so it may have looked safe."""
        interval = self._settings.interval
        for role, count in counts.items():
            previous = self._counts.get(role, count)
            if count < previous:
                self._shrunk_at[role] = now
            elif count > previous:
                shrunk_at = self._shrunk_at.pop(role, -math.inf)
                if now - shrunk_at < REGRET_INTERVALS * interval:
                    self._floors[role] = (previous + 1, now + FLOOR_INTERVALS * interval)
        self._counts = counts

    def _seconds_to_wait(self, reports: Sequence[HealthReport], giver: Role, now: float) -> float:
        """Until the last switch, made or failed, is an interval old. One that would be undone must be older."""
        interval = self._settings.interval
        waits = [self._failed_at + interval - now]
        for report in reports:
            if report.switch is not None:
                num_intervals = REVERSAL_INTERVALS if report.role == giver else 1
                waits.append(num_intervals * interval - report.switch.age)
        return max(waits)


def _prefill_demand(prefills: list[HealthReport]) -> RoleDemand:
    """The time that they compute for, and at most as much again for their backlog."""
    busy = sum(report.busy for report in prefills)
    backlog_seconds = sum(
        max(0, report.waiting_tokens - report.blocked_tokens) / (report.prefill_rate or math.inf) for report in prefills
    )
    cause = f"{backlog_seconds / max(1, len(prefills)):.1f} s of prompts wait"
    return RoleDemand(busy + min(busy, backlog_seconds / BACKLOG_SECONDS), cause)


def _num_spare(taker_demand: float, num_takers: int, giver_demand: float, num_givers: int) -> int:
    """How many workers to switch: half the way to equal loads, since a switch takes a while to show."""
    to_equal_loads = math.ceil((num_takers + num_givers) * taker_demand / (taker_demand + giver_demand)) - num_takers
    to_target_load = math.ceil(taker_demand / TARGET_LOAD) - num_takers
    max_giver_load = MAX_GIVER_LOAD * min(1, taker_demand / num_takers)
    giver_can_lose = num_givers - math.ceil(giver_demand / max_giver_load)
    return max(0, min(math.ceil(to_equal_loads / 2), to_target_load, giver_can_lose))


def _switch_candidates(reports: Sequence[HealthReport], giver: Role) -> list[int]:
    """The positions of the giver's workers that can switch. First come those that would be back in their first role."""

    def preference(position: int) -> tuple[bool, str]:
        report = reports[position]
        has_first_role = (report.switches or 0) % 2 == 0
        return has_first_role, report.incarnation or ""

    able = (position for position, report in enumerate(reports) if report.role == giver and report.switches is not None)
    return sorted(able, key=preference)
