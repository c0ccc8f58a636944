import pytest

from tests.support.cluster import Servers


@pytest.fixture
def servers():
    with Servers() as started:
        yield started


@pytest.fixture(scope="module")
def module_servers():
    with Servers() as started:
        yield started


@pytest.fixture(scope="session")
def colocated(tiny):
    """`pdserve serve` on the tiny model: the oracle for every cluster of it."""
    with Servers() as started:
        yield started.start("serve", model=tiny, threads=1).wait()
