from pathlib import Path

import pytest
from hypothesis import settings

from pdserve.models.loading.files import locate_model
from tests.support import gpu

gpu.choose_device()  # before transformers can import Triton, and before the fork server takes the environment

from tests.support import models  # noqa: E402
from tests.support.cluster import Servers  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory) -> Path:
    """A small random Llama with a byte-level tokenizer and a chat template."""
    return models.save_tiny(tmp_path_factory.mktemp("tiny"), "llama", tokenizer=True, max_position_embeddings=16384)


@pytest.fixture(scope="session")
def smol() -> Path:
    return locate_model(models.SMOL)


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
