"""What counts against a request as a worker that it may have killed."""

import pytest

from router.errors import RouteError
from router.policy.placement import RoutingInput
from router.proxy.leg import FailureKind, LegFailure
from router.proxy.retries import FailedAttempt, RetryPolicy
from router.workers.worker import Worker


def worker(role):
    return Worker(role, "http://127.0.0.1:1", None, lambda: None, status="ok")


def fail(retries, pair, culprit, kind, *statuses):
    """The culprit goes through these statuses during the attempt."""
    down_counts = {each: each.down_count for each in pair if each is not None}
    for status in statuses:
        culprit.set_status(status)
    failure = LegFailure(RouteError(503, "no"), culprit, kind)
    retries.record(FailedAttempt(failure, pair, down_counts), advanced=False)
    retries.raise_if_exhausted(failure)


def test_a_worker_that_refused_while_it_drained_and_then_exited_is_no_loss():
    prefill, drained, killed = map(worker, ("prefill", "decode", "decode"))
    retries = RetryPolicy(routing := RoutingInput({}), attempts=3)
    fail(retries, (prefill, drained), drained, FailureKind.UNKNOWN, "draining", "cannot connect")
    fail(retries, (prefill, killed), killed, FailureKind.WORKER_LOST, "cannot connect")
    assert not routing.suspect


def test_a_worker_that_its_peer_loses_before_the_balancer_does_is_one_loss():
    prefill, frozen = pair = worker("prefill"), worker("decode")
    retries = RetryPolicy(routing := RoutingInput({}), attempts=3)
    fail(retries, pair, prefill, FailureKind.UNKNOWN)
    fail(retries, pair, frozen, FailureKind.WORKER_LOST, "no answer for 4 s")
    assert not routing.suspect


@pytest.mark.parametrize(("kind", "status"), [(FailureKind.WORKER_LOST, "stuck"), (FailureKind.UNKNOWN, "starting")])
def test_a_worker_that_recovers_each_time_is_a_loss_each_time(kind, status):
    retries, decode = RetryPolicy(RoutingInput({}), attempts=3), worker("decode")
    for _ in range(2):
        fail(retries, (None, decode), decode, kind, status, "ok")
    with pytest.raises(RouteError):
        fail(retries, (None, decode), decode, kind, status, "ok")
