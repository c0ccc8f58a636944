"""Fixtures for all the tests. torch is imported only by those that need it, so that other runs start at once."""

from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import gpu

gpu.choose_device()  # before transformers can import Triton, and before the fork server takes the environment

from tests.support.cluster import Servers  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """For `--dist loadgroup`: tests that share servers run in one process. Those of deploy/ share a control plane."""
    if config.getoption("loadgroup", default=False):
        for item in items:
            folder = item.path.parent.name
            item.add_marker(pytest.mark.xdist_group(folder if folder == "deploy" else f"{folder}.{item.path.stem}"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory) -> Path:
    """A small random Llama with a byte-level tokenizer and a chat template."""
    from tests.support.models import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"), "llama", tokenizer=True, max_position_embeddings=16384)


@pytest.fixture(scope="session")
def smol() -> Path:
    """The folder of a small published chat model."""
    from pdserve.models.loading.hub import locate_model
    from tests.support.models import SMOL

    return locate_model(SMOL)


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
