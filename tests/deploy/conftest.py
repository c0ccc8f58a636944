import pytest

from tests.support.kubernetes import control_plane


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as started:
        yield started
