"""Collectives over real gloo groups."""

import pytest
import torch

from pdserve.kernels.reference.kernels import ReferenceKernels
from pdserve.parallel.group import ONE_TRIP_BYTES
from tests.support.ranks import each, places

kernels = ReferenceKernels()


@pytest.mark.parametrize("size", [2, 3])
def test_a_sum_is_taken_in_the_order_of_the_members_whatever_its_size(size):
    torch.manual_seed(size)
    groups = [place.tp_group for place in places(tp=size)]
    for rows in (0, 1, 5, ONE_TRIP_BYTES // 100 + 1):
        terms = torch.randn(size, rows, 25)
        for total in each(lambda group, terms=terms: group.all_reduce(kernels, terms[group.rank].clone()), groups):
            assert torch.equal(total, sum(terms))


@pytest.mark.parametrize("by_hand", [("cpu",), ()], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("counts", [(2, 0, 5), (0, 0, 0)])
def test_members_stack_any_numbers_of_rows_and_get_back_their_own(counts, by_hand, monkeypatch):
    monkeypatch.setattr("pdserve.parallel.group.POINT_TO_POINT_DEVICES", by_hand)
    shares = [torch.randn(count, 7) for count in counts]

    def there_and_back(place):
        own = shares[place.dp_group.rank]
        stacked = place.dp_group.all_gather(kernels, own)
        assert torch.equal(stacked, torch.cat(shares))
        assert torch.equal(place.dp_group.reduce_scatter(kernels, stacked, own), own + own + own)

    each(there_and_back, places(dp=3))
