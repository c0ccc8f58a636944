"""When roles switch, and how a balancer follows."""

import asyncio

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from router.autobalance.rules import REVERSAL_INTERVALS, RoleBalancer
from router.protocol.health import HealthReport, LastRoleSwitch
from router.settings import AutoBalanceSettings
from tests.router.scripted import balancer, counted, counting, hang, succeed, synchronous, until

RULES = AutoBalanceSettings(interval=4)


class Workers:
    """Tother roles share a demand that is given in workers."""

    def __init__(self, prefill, decode):
        self.roles, self.switches = ["prefill"] * prefill + ["decode"] * decode, []

    def health(self, now, prefill, decode):
        def of(at, role):
            load, own = (prefill if role == "prefill" else decode) / self.roles.count(role), self.own(at)
            said = {"busy": min(1, load), "waiting_tokens": int(1e4 * max(0, load - 1)), "prefill_rate": 1000}
            said |= {"running": round(1000 * min(1, load)), "max_running": 1000, "switches": len(own)}
            return HealthReport(
                role=role,
                incarnation=f"{at * 7 % 17}",
                switch=LastRoleSwitch(now - own[-1], "") if own else None,
                **said,
            )

        return [of(at, role) for at, role in enumerate(self.roles)]

    def own(self, at):
        return [time for time, which, _ in self.switches if which == at]

    def run(self, balances, seconds, *demand):
        """All the balancers decide on the same readings, which is when they could fight."""
        for now in seconds:
            readings = self.health(now, *demand)
            for decision in [balance.decide(readings, now) for balance in balances]:
                for at in (at for at in decision.chosen if self.roles[at] != decision.role):
                    self.roles[at] = decision.role
                    self.switches.append((now, at, decision.role))
        return decision


@given(st.integers(1, 8), st.integers(1, 8), st.floats(0, 12), st.floats(0, 12), st.integers(1, 3))
def test_under_a_steady_demand_roles_settle_and_no_switch_is_undone(prefill, decode, prompts, answers, balancers):
    workers = Workers(prefill, decode)
    workers.run([RoleBalancer(RULES) for _ in range(balancers)], range(100), prompts, answers)
    assert len({role for _, _, role in workers.switches}) <= 1 and set(workers.roles) == {"prefill", "decode"}
    assert all(time < 60 for time, _, _ in workers.switches)
    if prompts / 0.75 + answers / 0.75 + 2 <= prefill + decode:
        assert max(prompts / workers.roles.count("prefill"), answers / workers.roles.count("decode")) < 0.86


def test_balancers_with_different_rules_keep_to_one_order_and_to_the_minimum():
    workers = Workers(2, 8)
    decision = workers.run(
        [RoleBalancer(AutoBalanceSettings(min_decode=3, interval=each)) for each in (4, 4, 6)], range(60), 20, 0.1
    )
    assert workers.roles.count("decode") == 3 and "minimum of 3" in decision.reason


def test_a_short_burst_switches_nothing_and_turning_back_takes_longer():
    workers, balances = Workers(2, 2), [RoleBalancer(AutoBalanceSettings(interval=10))]
    for seconds, demand in ((range(20), 0.2), (range(20, 22), 2), (range(22, 40), 0.2)):
        workers.run(balances, seconds, demand, 0.2)
    assert not workers.switches
    workers.run(balances, range(40, 47), 2.5, 0.2)
    workers.run(balances, range(47, 100), 0.2, 2.5)
    (first, moved, _), (second, back, role), *_ = workers.switches
    assert (second - first, back, role) == (REVERSAL_INTERVALS * 10, moved, "decode")


@pytest.mark.parametrize(
    ("decode", "blocked", "cause"),
    [
        ({"pool_use": 0.85}, 0, "pools"),
        ({"seconds_per_token": 0.05}, 0, "time per token"),
        ({"pool_use": 0.6}, 900, "room"),
    ],
)
def test_each_way_in_which_a_decode_worker_fills_is_a_reason(decode, blocked, cause):
    sender = HealthReport(role="prefill", waiting_tokens=blocked, blocked_tokens=blocked, prefill_rate=1, switches=0)
    readings, balance = (
        [sender, sender, HealthReport(role="decode", pool_tokens=1000, **decode)],
        RoleBalancer(AutoBalanceSettings(seconds_per_token=0.05)),
    )
    decision = [balance.decide(readings, now) for now in range(6)][-1]
    assert (decision.role, len(decision.chosen)) == ("decode", 1) and cause in decision.reason


def test_a_time_per_token_that_is_near_the_limit_even_for_one_request_is_no_bottleneck():
    readings = [HealthReport(role="prefill", switches=0)] * 3 + [
        HealthReport(role="decode", seconds_per_token=0.036, running=1)
    ]
    balance = RoleBalancer(AutoBalanceSettings(seconds_per_token=0.04))
    assert not any(balance.decide(readings, now).role for now in range(20))


def test_a_burst_of_prompts_takes_no_more_workers_than_it_needs_from_a_role_whose_load_is_yet_to_come():
    workers = Workers(2, 6)
    workers.run([RoleBalancer(RULES)], range(20), 2.05, 0.2)
    assert workers.roles.count("prefill") == 3


def test_a_switch_that_had_to_be_undone_is_not_soon_tried_again():
    workers, balances = Workers(6, 2), [RoleBalancer(RULES), RoleBalancer(RULES)]
    for now in range(120):  # one decode worker has over twice the load of two
        workers.run(balances, [now], 5.25, 0.7 if workers.roles.count("decode") > 1 else 1)
    assert [role for _, _, role in workers.switches] == ["prefill", "decode"]


def test_a_role_that_has_lost_its_workers_gets_one_unless_the_others_are_fixed():
    for switches, role in ((0, "decode"), (None, None)):
        balance, readings = RoleBalancer(RULES), [HealthReport(role="prefill", switches=switches)] * 2
        assert [balance.decide(readings, now) for now in range(4)][-1].role == role


def switchable(said, status=200):
    async def health(_):
        return web.json_response(said)

    async def role(request):
        if status == 200:
            asked = await request.json()
            said.update(role=asked["role"], switches=said["switches"] + 1, switch={"age": 0, "reason": asked["reason"]})
        return web.json_response({"error": {"message": "it will not"}}, status=status)

    return {"/health": health, "/role": role, "/generate": succeed}


@synchronous
async def test_a_balancer_follows_a_switch_and_the_restart_that_undoes_it():
    said = {"role": "decode", "switches": 0}
    async with balancer([succeed], [succeed, switchable(said)]) as rig:
        worker = [*rig.registry.workers.values()][-1]
        said.update(role="prefill", switches=1, switch={"age": 1, "reason": "<b>so</b>"})
        await until(lambda: worker.role == "prefill")
        (shown,) = (await rig.call("GET", "/status"))[1]["switches"]
        assert (shown["url"], shown["role"], shown["reason"], worker.status) == (
            worker.url,
            "prefill",
            "<b>so</b>",
            "ok",
        )
        said.update(role="decode", switches=0, switch=None)
        await until(lambda: worker.role == "decode")
        said.update(role="prefill")
        await until(lambda: worker.status == "it is a prefill worker")


@synchronous
async def test_a_queued_request_leaves_a_worker_that_has_switched_which_stays_in_use():
    said = {"role": "decode", "switches": 0}

    async def switch(_):
        said.update(role="prefill", switches=1)

    old = switchable(said) | {"/generate": counting(switch, b":!role prefill\n\n:!queued\n\n", hang)}
    async with balancer(
        [succeed], [old, counting()], policies={"prefill": "round_robin", "decode": "round_robin"}
    ) as rig:
        _, worker, other = rig.registry.workers.values()
        rig.state.placer._policies["prefill"].choose = lambda workers, *_, **__: workers[0]
        assert await rig.post({"stream": True}) == (200, counted())
        assert (worker.role, worker.status) == ("prefill", "ok")
        assert {seen.headers["x-pdserve-leg"] for seen in rig.seen if seen.worker in (worker.url, other.url)} == {
            "decode"
        }


@synchronous
async def test_nothing_is_switched_among_workers_of_two_versions():
    def of(role, version, **more):
        return switchable({"role": role, "switches": 0, "fingerprint": {"weights": version}, **more})

    decodes, settings = (
        [of("decode", 1), of("decode", 2)],
        {"balance": AutoBalanceSettings(interval=0.4), "strict_roles": True},
    )
    async with balancer([of("prefill", 1, busy=1)], decodes, **settings) as rig:
        await until(lambda: "one version" in str(rig.state.balance_reasons))
        assert not rig.seen


@pytest.mark.parametrize("status", [200, 409])
@synchronous
async def test_auto_balance_orders_a_switch_with_its_reason_or_says_why_that_failed(status):
    strained = {"role": "prefill", "switches": 0, "busy": 1}
    idle = [switchable({"role": "decode", "switches": 0, "incarnation": name}, status) for name in "ab"]
    async with balancer(
        [switchable(strained)], idle, balance=AutoBalanceSettings(interval=0.4), cluster_proof="proof"
    ) as rig:
        await until(lambda: rig.registry.switches or "409 it will not" in str(rig.state.balance_reasons))
        await asyncio.sleep(0.1)
        assert {(seen.path, seen.headers["x-pdserve-key"]) for seen in rig.seen} == {("/role", "proof")}
        assert [each.reason[:19] for each in rig.registry.switches] == ["prefill is at 100% "] * (status == 200)
