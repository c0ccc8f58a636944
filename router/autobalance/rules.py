"""When workers should switch roles, and which. Pure.

It reads only what workers report, and takes them in an order that all balancers share. So balancers that decide at once
choose the same workers, and one that comes later finds a fresh switch, and waits.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from router.policy.policies import Role
from router.protocol.health import HealthReport

READ_SECONDS = 1.0
GAP_SECONDS = 3.0  # between readings, after which the earlier ones do not count
STRAINED = 0.85  # the load from which a role is a bottleneck
EASED = 0.7  # it gets no more workers than bring it to this, since the other's load may still be building
RELIEF = 0.9  # the role that gives must stay under this share of the other's load, and of a full one
CLEARING_SECONDS = 10.0  # in which a backlog of prompts should be gone
FULL_POOL = 0.9
MOST_FIXED = 0.8  # of the limit on the time per token
TURNING = 3  # times the interval, before a switch is undone
REGRET, LESSON = 6, 30  # intervals. A role that needs a worker back within the first keeps it for the second.


@dataclass(frozen=True)
class AutoBalanceSettings:
    min_prefill: int = 1
    min_decode: int = 1
    interval: float = 10.0
    seconds_per_token: float | None = None  # at which a decode worker counts as full


class RoleDemand(NamedTuple):
    """Of one role: how many workers it would keep fully loaded, and what shows that."""

    workers: float
    cause: str


class BalanceDecision(NamedTuple):
    reason: str
    role: Role | None = None  # that the chosen are to take
    chosen: Sequence[int] = ()  # their places among the readings


class RoleBalancer:
    """For the workers of one model."""

    def __init__(self, rules: AutoBalanceSettings) -> None:
        self._rules = rules
        self._members: list[tuple[str | None, str | None]] = []
        self._seen: deque[tuple[float, RoleDemand, RoleDemand]] = deque()
        self._counts: dict[str, int] = {}
        self._shrunk: dict[str, float] = {}  # when each role last lost a worker
        self._lessons: dict[str, tuple[int, float]] = {}  # the workers that a role keeps, and until when
        self._read = self._failed = -math.inf
        self._quickest = math.inf  # time per token, which further workers would not shorten

    def decide(self, workers: Sequence[HealthReport], now: float) -> BalanceDecision:
        """Call it every `READ_SECONDS`."""
        sides = {role: [each for each in workers if each.role == role] for role in ("prefill", "decode")}
        if (
            members := [(each.incarnation, each.role) for each in workers]
        ) != self._members or now - self._read > GAP_SECONDS:
            self._members = members
            self._seen.clear()
        self._read = now
        self._learn(counts := {role: len(own) for role, own in sides.items()}, now)
        self._seen.append((now, _prefill_need(sides["prefill"]), self._decode_need(sides["decode"], sides["prefill"])))
        if now - self._seen[0][0] < self._rules.interval / 2:
            return BalanceDecision("measuring, since the workers have changed")
        while now - self._seen[1][0] >= self._rules.interval / 2:
            self._seen.popleft()
        _, prefill, decode = zip(*self._seen, strict=True)
        least = {"prefill": self._rules.min_prefill, "decode": self._rules.min_decode}
        needs = {"prefill": _lasting(prefill), "decode": _lasting(decode)}
        loads = {role: needs[role].workers / max(1, counts[role]) for role in sides}
        short = {role: counts[role] < least[role] for role in sides}
        taker: Role = (
            "prefill" if (short["prefill"], loads["prefill"]) >= (short["decode"], loads["decode"]) else "decode"
        )
        giver = "decode" if taker == "prefill" else "prefill"
        state = ", and ".join(f"{role} is at {loads[role]:.0%} ({needs[role].cause})" for role in (taker, giver))
        if short[taker]:
            count, state = least[taker] - counts[taker], f"{taker} has fewer workers than its minimum of {least[taker]}"
        elif loads[taker] < STRAINED:
            return BalanceDecision(f"no bottleneck: {state}")
        elif not (count := _spare(needs[taker].workers, counts[taker], needs[giver].workers, counts[giver])):
            return BalanceDecision(f"{state}, so it has no worker to spare")
        if (count := min(count, counts[giver] - least[giver])) <= 0:
            return BalanceDecision(f"{state}, but {giver} is at its minimum of {least[giver]}")
        kept, until = self._lessons.get(giver, (0, 0.0))
        if now < until and not short[taker] and (count := min(count, counts[giver] - kept)) <= 0:
            return BalanceDecision(f"{state}, but {giver} has lately had too few with fewer than {kept}")
        if (wait := max(self._wait(workers, giver), self._failed + self._rules.interval - now)) > 0:
            return BalanceDecision(
                f"{state}, but the last order to switch is too fresh for another {math.ceil(wait)} s"
            )
        able = [at for at, each in enumerate(workers) if each.role == giver and each.switches is not None]
        if not able:
            return BalanceDecision(f"{state}, but no {giver} worker can switch")
        # First those that would be back in the role that they started with.
        able.sort(key=lambda at: ((workers[at].switches or 0) % 2 == 0, workers[at].incarnation or ""))
        return BalanceDecision(state, taker, able[:count])

    def pause(self, now: float) -> None:
        """A switch has failed, and is not to be tried again at once."""
        self._failed = now

    def _learn(self, counts: dict[str, int], now: float) -> None:
        """Loads grow faster than workers fall, so a switch that looked safe may have to be undone."""
        interval = self._rules.interval
        for role, count in counts.items():
            if count < self._counts.get(role, 0):
                self._shrunk[role] = now
            elif count > self._counts.get(role, count) and now - self._shrunk.pop(role, -math.inf) < REGRET * interval:
                self._lessons[role] = self._counts[role] + 1, now + LESSON * interval
        self._counts = counts

    def _wait(self, workers: Sequence[HealthReport], giver: str) -> float:
        waits = (
            self._rules.interval * (TURNING if each.role == giver else 1) - each.switch.age
            for each in workers
            if each.switch
        )
        return max(waits, default=0.0)

    def _decode_need(self, workers: list[HealthReport], senders: list[HealthReport]) -> RoleDemand:
        """A decode worker is as busy with one request as with many, so what counts is how full it is."""
        needs = [
            RoleDemand(sum(each.pool_use for each in workers) / FULL_POOL, "its pools"),
            RoleDemand(sum(each.running / (each.max_running or math.inf) for each in workers), "its batches"),
        ]
        if (limit := self._rules.seconds_per_token) is not None:
            times = [each.seconds_per_token for each in workers if each.seconds_per_token]
            fixed = self._quickest = min(self._quickest, MOST_FIXED * limit, *times)
            needs.append(RoleDemand(sum(time - fixed for time in times) / (limit - fixed), "its time per token"))
        need, room = max(needs), sum(each.pool_tokens or 0 for each in workers)
        if room and (blocked := sum(each.blocked_tokens for each in senders)):
            return RoleDemand(need.workers * (1 + min(1, blocked / room)), f"{need.cause}, and prompts wait for room")
        return need


def _prefill_need(workers: list[HealthReport]) -> RoleDemand:
    busy = sum(each.busy for each in workers)
    backlog = sum(
        max(0, each.waiting_tokens - each.blocked_tokens) / (each.prefill_rate or math.inf) for each in workers
    )
    cause = f"{backlog / max(1, len(workers)):.1f} s of prompts wait"
    return RoleDemand(busy + min(busy, backlog / CLEARING_SECONDS), cause)


def _lasting(needs: Sequence[RoleDemand]) -> RoleDemand:
    return RoleDemand(fmean(need.workers for need in needs), needs[-1].cause)


def _spare(wanted: float, takers: int, kept: float, givers: int) -> int:
    """Half the way to equal loads, since a switch takes a while to show. None that the other role cannot lose."""
    even = math.ceil((takers + givers) * wanted / (wanted + kept)) - takers
    bearable = givers - math.ceil(kept / (RELIEF * min(1, wanted / takers)))
    return max(0, min(math.ceil(even / 2), math.ceil(wanted / EASED) - takers, bearable))
