import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve.api.input import limits, parsing
from pdserve.api.input.parsing import check_json_size, parse_bootstrap
from pdserve.errors import RequestError

strings = st.text('"\\[]{},a', max_size=12)
values = st.recursive(strings | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(strings, inner))


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, dict | list) else 0


@given(values, st.sampled_from([1, 2, 3, 7, 4096]))
def test_depth_is_exact_wherever_the_slices_cut_strings_and_escapes(value, size):
    def nested(levels):
        return b"[" * levels + json.dumps([value, "[{" * 60]).encode() + b"]" * levels

    room = limits.MAX_DEPTH - depth([value])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "SCAN_SLICE_BYTES", size)
        check_json_size(nested(room), 10)
        with pytest.raises(RequestError, match="100 levels"):
            check_json_size(nested(room + 1), 10)


def test_a_list_of_numbers_may_be_as_long_as_the_context():
    check_json_size(json.dumps({"input_ids": [[7] * 50_000] * 3, "text": "," * 99_999}).encode(), 50_000)
    with pytest.raises(RequestError, match="prompt is too long"):
        check_json_size(json.dumps({"input_ids": [7] * 50_001}).encode(), 50_000)


@pytest.mark.parametrize(
    "item",
    [
        pytest.param(b"[]", id="lists"),
        pytest.param(b"{}", id="objects", marks=pytest.mark.matrix),
        pytest.param(b'"ab"', id="strings", marks=pytest.mark.matrix),
        pytest.param(b"7", id="numbers"),
        pytest.param(b"[" + b"300," * 999 + b"1]", id="lists of numbers"),
    ],
)
def test_a_body_that_would_take_gigabytes_to_parse_is_refused_in_megabytes(item):
    raw = bytearray(b'{"bootstrap_room": 3, "x": [' + (item + b",") * (30_000_000 // (len(item) + 1)) + b"0]}")
    tracemalloc.start()
    try:
        with pytest.raises(RequestError):
            check_json_size(raw, 8192)
        assert parse_bootstrap(raw).bootstrap_room == 3  # so that the other leg can be told
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
