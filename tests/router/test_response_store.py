"""Stored responses continue conversations, within their bounds of memory and time."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.http.body import parse_fields
from router.protocol.response_store import ResponseStore, StoreError, item_id

SECONDS = 60


def user(text):
    return {"role": "user", "content": text}


def respond(store, name, given_input="Hello", *, now=0, max_bytes=1 << 20, **fields):
    """Serves a request as `resp_NAME`, and returns the input that a worker would get."""
    parsed = parse_fields(memoryview(json.dumps({"input": given_input} | fields, indent=1).encode()))
    if turn := store.begin(parsed, max_bytes, now):
        store.add(turn, json.dumps({"id": f"resp_{name}", "output": [{"said": name}]}).encode(), now)
    return json.loads(bytes(parsed["input"]))


def test_each_branch_of_a_conversation_has_its_own_past():
    store = ResponseStore(1 << 20, SECONDS)
    respond(store, "a", 'é"')
    respond(store, "b", [], previous_response_id="resp_a")
    start = [user('é"'), {"said": "a"}]
    assert respond(store, "c", None, previous_response_id="resp_b") == [*start, {"said": "b"}]
    assert respond(store, "d", [user("x")], previous_response_id="resp_a") == [*start, user("x")]
    store.delete("resp_a", 0)
    with pytest.raises(StoreError, match="'resp_a' not found"):
        respond(store, "e", previous_response_id="resp_c")


def test_a_reference_stands_for_a_stored_item():
    store = ResponseStore(1 << 20, SECONDS)
    respond(store, "a")
    reference = {"type": "item_reference", "id": item_id("msg", "resp_a", 0)}
    assert respond(store, "b", [reference, user("item_reference")]) == [{"said": "a"}, user("item_reference")]
    for unknown in ("msg_a_1", "msg_x_0", "msg_a_²", None):
        with pytest.raises(StoreError, match="not found"):
            respond(store, "c", [reference | {"id": unknown}])


def test_a_small_request_cannot_grow_past_the_limit_on_a_body():
    store = ResponseStore(1 << 20, SECONDS)
    respond(store, "a" * 200, "b" * 900)
    references = [{"type": "item_reference", "id": f"msg_{'a' * 200}_0"}] * 5
    for fields in ({"previous_response_id": f"resp_{'a' * 200}"}, {"given_input": references}):
        with pytest.raises(StoreError) as raised:
            respond(store, "c", max_bytes=1000, **fields)
        assert raised.value.status == 413


def test_a_conversation_lasts_as_long_as_it_is_continued():
    store = ResponseStore(1 << 20, SECONDS)
    respond(store, "other")
    respond(store, 0)
    for turn in range(1, 5):
        assert len(respond(store, turn, previous_response_id=f"resp_{turn - 1}", now=50 * turn)) == 2 * turn + 1
    with pytest.raises(StoreError, match="for 60 s"):
        store.get("resp_other", 200)
    with pytest.raises(StoreError):
        store.get("resp_4", 260)
    assert store.num_bytes == 0


@given(st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 5))))
def test_memory_is_bounded_and_what_is_kept_can_be_continued(requests):
    store, kept = ResponseStore(8000, SECONDS), []
    for name, (size, back) in enumerate(requests):
        respond(store, name, "a" * size, previous_response_id=kept[-back] if 0 < back <= len(kept) else None)
        assert store.num_bytes <= 8000
        kept = [each for each in [*kept, f"resp_{name}"] if is_stored(store, each)]
        assert kept


def is_stored(store, response_id):
    try:
        return bool(store.get(response_id, 0))
    except StoreError:
        return False
