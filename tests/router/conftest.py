import pytest


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    """The balancer's own pauses, which tests would only sit out."""
    monkeypatch.setattr("router.workers.registry.PROBE_SECONDS", 0.1)
    monkeypatch.setattr("router.autobalance.loop.READ_SECONDS", 0.05)
    monkeypatch.setattr("router.proxy.admission.RECHECK_SECONDS", 0.02)
    monkeypatch.setattr("router.proxy.retries.FIRST_DELAY", 0.01)
    monkeypatch.setattr("router.policy.placement.POLL_SECONDS", 0.01)
