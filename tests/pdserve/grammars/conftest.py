import importlib.util

import pytest

from tests.support.grammars import Library
from tests.support.needs import need


@pytest.fixture(scope="session")
def llguidance():
    return Library("llguidance")


@pytest.fixture(scope="session")
def xgrammar():
    need(importlib.util.find_spec("xgrammar"), "pdserve[xgrammar]")
    return Library("xgrammar")


@pytest.fixture(scope="session")
def outlines():
    need(importlib.util.find_spec("outlines_core"), "pdserve[outlines]")
    return Library("outlines")


@pytest.fixture(params=["llguidance", "xgrammar"])
def library(request):
    return request.getfixturevalue(request.param)
