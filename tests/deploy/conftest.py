import pytest

from tests.support.kubernetes import control_plane


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    """From here to the end of the package, tests are on its network, and cannot share servers with others."""
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as started:
        yield started
