"""Schemas in the shapes that zod, pydantic and OpenAPI generators give them."""

import decimal
import json
from typing import Annotated, Literal

import pydantic
import pytest

from pdserve.grammars.frontend.formats import json_schema
from tests.pdserve.grammars.test_schemas import check_samples
from tests.support.grammars import accepts, sample
from tests.support.schemas import BOOLEAN, NULL, array, record, text, whole

STRING = {"type": "string"}
EMAIL = r"^(?!\.)(?!.*\.\.)[\w.+-]*[\w+-]@([a-z][a-z-]*\.)+[a-z]{2,}$"
DURATION = r"^P(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?(\d+M)?)?$"


def tagged(kind, **properties):
    return {"type": "object", "properties": {"kind": {"const": kind, "default": kind}, **properties}}


# Each schema, with values that it must allow and values that it must not.
CASES = {
    "an optional value": ({"anyOf": [{"anyOf": [{"not": {}}, text(3)]}, NULL]}, ["a", None], [1]),
    "an undefined property": ({"properties": {"a": {"not": {}}, "b": NULL}}, [{"b": None}], [{"a": None}]),
    "not a type": ({"type": ["boolean", "null"], "not": NULL}, [True], [None]),
    "not both": (
        {"properties": {"a": NULL, "b": NULL}, "not": {"required": ["a", "b"]}},
        [{}, {"a": None}, {"b": None}],
        [{"a": None, "b": None}],
    ),
    "a dependent property": (
        {"properties": {"a": NULL, "b": NULL}, "dependentRequired": {"a": ["b"]}},
        [{"b": None}, {"a": None, "b": None}],
        [{"a": None}],
    ),
    "an email address": (
        STRING | {"pattern": EMAIL, "format": "email"},
        ["a.b+c@example.org"],
        [".a@example.org", "a..b@example.org"],
    ),
    "inner lookaheads": (STRING | {"pattern": DURATION}, ["P1D", "PT2M", "P1DT3H"], ["P", "PT", "P1DT"]),
    "a password": (STRING | {"pattern": r"^(?=.*[A-Z])(?=.*\d).{4,}$"}, ["1abC", "A 1 b"], ["abc1", "A1b"]),
    "a counting lookahead": (STRING | {"pattern": r"^(?=.{1,5}\.?$)[a-z]+(\.[a-z]+)*$"}, ["ab.cd"], ["abc.def"]),
    "two patterns and a length": (
        text(4) | {"allOf": [{"pattern": "^a.*"}, {"pattern": ".*z$"}]},
        ["az", "a bz"],
        ["a", "za", "abcdz"],
    ),
    "a record by an enum": (
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": BOOLEAN},
        [{}, {"b": True}, {"a": True, "b": False}],
        [{"c": True}, {"a": 1}],
    ),
    "a record by a pattern": (
        {"type": "object", "propertyNames": {"pattern": "^x-[a-z]+$", "maxLength": 4}, "additionalProperties": NULL},
        [{"x-a": None, "x-bc": None}],
        [{"y": None}, {"x-abc": None}, {"x-a": 1}],
    ),
    "a set": (array({"enum": ["a", "b", "c"]}, 3, 1) | {"uniqueItems": True}, [["c", "a"]], [[], ["a", "b", "a"]]),
    "tags with defaults": (
        {"oneOf": [tagged("cat", lives=whole()), tagged("dog")]},
        [{"kind": "cat", "lives": 9}, {"kind": "dog"}],
        [{}],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_keywords_are_enforced(library, name):
    schema, valid, invalid = CASES[name]
    matcher = library.load(json_schema(schema))
    assert [value for value in valid + invalid if accepts(matcher, json.dumps(value))] == valid
    check_samples(matcher, schema, 3)


def test_a_bound_may_be_made_exclusive_by_a_flag(library):
    matcher = library.load(json_schema(whole(0, 2) | {"exclusiveMinimum": True, "exclusiveMaximum": False}))
    assert [number for number in range(4) if accepts(matcher, str(number))] == [1, 2]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Order(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    sizes: set[Literal["s", "m", "l"]]
    counts: dict[Literal["s", "m"], bool]


def test_pydantic_reads_whatever_its_schema_allows(library):
    texts = sample(library.load(json_schema(Order.model_json_schema())), 10)
    assert {type(Order.model_validate_json(written).pet) for written in texts} == {Cat, Dog}

    price = pydantic.TypeAdapter(decimal.Decimal)
    matcher = library.load(json_schema(record(price=price.json_schema())))
    assert accepts(matcher, '{"price": "-12.50"}')
