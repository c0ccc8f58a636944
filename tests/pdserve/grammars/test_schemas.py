import datetime
import enum
import json
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from pdserve.grammars.errors import GrammarError
from pdserve.grammars.frontend.formats import json_object, json_schema
from pdserve.grammars.interface import MAX_WHITESPACE
from tests.support.grammars import accepts, sample
from tests.support.needs import cases
from tests.support.schemas import BOOLEAN, NULL, SCHEMAS, array, record, ref, text, whole

LONGER = [
    {},
    True,
    {"type": "object", "required": ["a"], "minProperties": 2, "maxProperties": 3},
    {"properties": {"": whole(), "a": whole(), "\n": NULL}, "additionalProperties": BOOLEAN},
    {"type": "string", "minLength": 3},
    {"type": "string", "maxLength": 2**31 - 1},
    {"type": "string", "pattern": r'^a"\\\n.[^a]$'},
    {"type": "string", "pattern": "^[A-Z]"},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 0.25},
    {"type": "number", "minimum": -1.5, "exclusiveMaximum": -1},
    {"type": "integer", "multipleOf": 3},
    whole(-(2**63), 2**63 - 1),
    {"type": "array", "items": {"$ref": "#"}, "maxItems": 2},
    {"items": [NULL, BOOLEAN], "additionalItems": False, "$schema": "http://json-schema.org/draft-07/schema#"},
]


def check_samples(matcher, schema, count):
    validator = jsonschema.validators.validator_for(schema)(schema)
    texts = sample(matcher, count)
    for written in texts:
        assert validator.is_valid(json.loads(written)), written
    return texts


@pytest.mark.parametrize("any_whitespace", cases(True, rest=[False]))
def test_every_finished_text_is_valid(library, any_whitespace):
    for schema in SCHEMAS + LONGER:
        texts = check_samples(library.load(json_schema(schema), any_whitespace), schema, 8)
        assert len(texts) == 8 if schema in SCHEMAS else texts, schema


names, counts = st.sampled_from("abc"), st.integers(0, 2)
leaves = st.sampled_from([True, False, NULL, BOOLEAN, text(2), whole(0, 5), whole(3, 9), {"enum": [1, "a", None]}])


def keywords(inner):
    several = st.lists(inner, min_size=1, max_size=3)
    shapes = [
        {"properties": st.dictionaries(names, inner), "required": st.lists(names, unique=True, max_size=2)},
        {"properties": st.dictionaries(names, inner), "additionalProperties": inner, "anyOf": several},
        {"type": st.just("object"), "required": st.lists(names, unique=True, max_size=1), "oneOf": several},
        {"prefixItems": several, "items": inner, "minItems": counts, "maxItems": counts},
        {"allOf": several},
        {"not": st.sampled_from([{}, NULL, {"type": "object"}, {"required": ["a", "b"]}]), "allOf": several},
        {"propertyNames": st.just({"enum": ["a", "b"]}), "additionalProperties": inner, "allOf": several},
        {"dependentRequired": st.just({"a": ["b"]}), "properties": st.dictionaries(names, inner)},
        {"oneOf": several},
    ]
    return st.one_of(st.fixed_dictionaries({}, optional=shape) for shape in shapes)


@pytest.mark.parametrize("name", cases("llguidance", "xgrammar", rest=["outlines"]))
def test_a_combination_of_keywords_is_enforced_or_refused(request, name):
    library = request.getfixturevalue(name)

    @given(st.recursive(leaves, keywords, max_leaves=8))
    def check(schema):
        try:
            matcher = library.load(json_schema(schema))
        except GrammarError as error:
            assert "oneOf" in str(error) or "no JSON value" in str(error)
            reject()
        check_samples(matcher, schema, 4)

    check()


def test_both_backends_accept_what_either_writes(llguidance, xgrammar):
    for schema in SCHEMAS:
        if "format" not in json.dumps(schema):  # each has its own idea of some
            ours, theirs = (library.load(json_schema(schema)) for library in (llguidance, xgrammar))
            for writer, reader in ((ours, theirs), (theirs, ours)):
                for written in sample(writer, 4):
                    assert accepts(reader, written) or "\\" in written or "-0" in written, (schema, written)


class Colour(enum.Enum):
    RED = "red"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    colour: Colour = pydantic.Field(Colour.RED, description="Of the leaf")


class Branch(pydantic.BaseModel):
    kind: Literal["branch"]
    weights: dict[str, float]
    span: tuple[int, str] | None = None
    children: list[Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]]


def test_a_recursive_pydantic_model_accepts_its_own_instances(library):
    inner = Branch(kind="branch", weights={}, children=[Leaf()])
    tree = Branch(kind="branch", weights={'a "b"\n': -1.5e-7}, span=(1, "é"), children=[inner, Leaf()])
    matcher = library.load(json_schema(Branch.model_json_schema()))
    assert accepts(matcher, tree.model_dump_json())
    assert accepts(matcher, tree.model_dump_json(indent=4))
    assert not accepts(matcher, tree.model_dump_json().replace("red", "blue"))


def test_unlisted_properties_need_the_schema_to_ask_for_them(library):
    listed = {"type": "object", "properties": {"a": NULL}}
    assert not accepts(library.load(json_schema(listed)), '{"b": 1}')
    assert accepts(library.load(json_schema(listed | {"additionalProperties": True})), '{"a": null, "ab": 1}')
    assert accepts(library.load(json_object()), '{"b": [1]}')


def test_whitespace_is_bounded_or_fixed(library):
    free, fixed = (library.load(json_object(), any_whitespace) for any_whitespace in (True, False))
    assert accepts(free, "{" + " " * MAX_WHITESPACE + "}")
    assert not accepts(free, "{" + " " * MAX_WHITESPACE + " }")
    assert not accepts(free, "{} ")
    assert accepts(fixed, '{"a": [1, 2], "b": {}}')
    assert not any(accepts(fixed, written) for written in ('{"a":1}', '{"a": [1,2]}', "{ }", '{"a":  1}'))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (array(text()) | {"uniqueItems": True}, "uniqueItems"),
        (record(a={"not": whole()}), "keyword not"),
        ({"if": NULL, "then": NULL}, "keyword if"),
        ({"dependentSchemas": {"a": NULL}}, "dependentSchemas"),
        ({"oneOf": [whole(0, 5), {"type": "number"}]}, "oneOf"),
        ({"oneOf": [record(a=NULL), {"properties": {"b": NULL}}]}, "oneOf"),
        ({"$ref": "other.json"}, "must point into the schema"),
        (ref("missing"), "points to nothing"),
        ({"$ref": "#"}, "only to itself"),
        ({"type": "text"}, "keyword type"),
        ({"properties": {"a": "string"}}, "must be an object"),
        ({"type": "string", "pattern": "(?<=a)"}, "look"),
        ({"const": 2**53 + 1}, "beyond"),
        (False, "no JSON value"),
        (record(a=whole(2, 1)), "no JSON value"),
        (record(again={"$ref": "#"}), "no JSON value"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(library, schema, cause):
    with pytest.raises(GrammarError, match=cause) as caught:
        library.load(json_schema(schema))
    assert len(str(caught.value)) < 200


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "number", "multipleOf": 0.5}, "multipleOf"),
        ({"patternProperties": {"^a$": NULL, "^b$": NULL}, "additionalProperties": False}, "patternProperties"),
    ],
)
def test_xgrammar_refuses_what_only_llguidance_enforces(llguidance, xgrammar, schema, keyword):
    assert check_samples(llguidance.load(json_schema(schema)), schema, 8)
    with pytest.raises(GrammarError, match=keyword):
        xgrammar.load(json_schema(schema))


def test_a_date_is_one_that_exists(library):
    def exists(text):
        try:
            return bool(datetime.datetime.fromisoformat(text))
        except ValueError:
            return False

    date, moment = (library.load(json_schema({"type": "string", "format": name})) for name in ("date", "date-time"))
    for year in ("0000", "0001", "1900", "2000", "2023", "2024"):
        for said in (f"{year}-{month:02}-{day:02}" for month in range(14) for day in (0, 1, 28, 29, 30, 31, 32)):
            assert accepts(date, f'"{said}"') == exists(said), said
    for time in ("23:59:59Z", "23:59:60Z", "24:01:00Z", "00:00:00.25-05:30", "00:00:00+24:00"):
        assert accepts(moment, f'"2024-02-29T{time}"') == exists(f"2024-02-29T{time}"), time


@pytest.mark.parametrize("name", cases("ipv4", "uuid", rest=["date", "ipv6", "email"]))
def test_a_format_passes_the_validators_check(library, name):
    written = list(sample(library.load(json_schema({"type": "string", "format": name})), 100))
    assert written
    for each in written:
        jsonschema.FormatChecker().check(json.loads(each), name)
