import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve.api.input.bodies import GenerateBody
from pdserve.api.input.parsing import parse
from router.errors import RouteError
from router.http.body import SMALL_BODY_BYTES, parse_fields
from router.protocol.surrogates import MAX_REPAIRS

PIECES = [r"\ud83d", r"\uDE00", r"\uDBFF", r"\udc80", r"\ud7ff", r"\u0041", r"\\", r"\"", "ud83d", "é"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=6), st.sampled_from([0, SMALL_BODY_BYTES]))
def test_balancer_and_worker_read_a_lone_surrogate_as_a_browser_does(pieces, padding):
    text = "".join(pieces)
    raw = f'{{"text": "{text}", "other{text}": ["{text}"]}}'.encode() + b" " * padding
    expected = json.loads(raw)["text"].encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert msgspec.json.decode(parse_fields(memoryview(raw))["text"]) == expected
    assert parse(raw, GenerateBody).text == parse(bytearray(raw), GenerateBody).text == expected


@pytest.mark.parametrize("text", [b"\0\0\\ud83d", b"\\ud83d\\x", b"\\ud83d" * (MAX_REPAIRS + 1)], ids=len)
def test_the_repair_hides_no_other_fault_and_is_bounded(text):
    with pytest.raises(RouteError, match="not a valid JSON"):
        parse_fields(memoryview(b'{"text": "%s"}' % text))
