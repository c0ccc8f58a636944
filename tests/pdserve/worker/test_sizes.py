import pytest

from pdserve.errors import StartupError
from tests.support.engine import load


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_total_tokens": 10**13}, "Lower --max-total-tokens"),
        ({"max_total_tokens": 3}, "less than one page"),
        ({"context_length": 10**6}, "beyond the model's 16384"),
    ],
)
def test_a_size_that_cannot_work_is_refused(tiny, settings, cause):
    with pytest.raises(StartupError, match=cause):
        load(tiny, **settings)
