import pytest

from pdserve.kernels import choice

_verdicts = {}


@pytest.fixture(autouse=True)
def one_start_up_check_for_each_type(monkeypatch):
    """These tests load hundreds of models, and the check of the C++ kernels takes longer than most of the loads."""
    check = choice.first_disagreement

    def check_once(kernels, *types):
        if (kernels.name, types) not in _verdicts:
            _verdicts[kernels.name, types] = check(kernels, *types)
        return _verdicts[kernels.name, types]

    monkeypatch.setattr(choice, "first_disagreement", check_once)
