"""Finds which keywords of a schema keep a grammar from compiling, by leaving keywords out and trying again.

So a failure is handled alike whether it shows in our frontend or only in a library. A schema that is marked
`best_effort` goes on without those keywords. Any other is refused, and the first of them is named.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pdserve.grammars.errors import GrammarError
from pdserve.grammars.frontend.formats import GrammarSpec
from pdserve.grammars.frontend.schema_keywords import Schema, is_constraint

Failure = Callable[[GrammarSpec], str | None]  # why a spec does not compile, or None if it does

# Keywords whose value is a schema or a list of them, and those whose value has a schema for each name.
_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
# Keywords are put back in rounds, as some compile only once others are there. Any that is not listed is in round 2.
_ROUNDS = {
    **dict.fromkeys(("properties", "items", "prefixItems", "allOf", "anyOf"), 0),
    **dict.fromkeys(("type", "enum", "const"), 1),
    **dict.fromkeys(("patternProperties", "propertyNames", "multipleOf"), 3),
    **dict.fromkeys(("oneOf", "uniqueItems", "minProperties", "maxProperties"), 4),
}


class _Keyword(NamedTuple):
    name: str
    pointer: str  # to the schema that has it

    def __str__(self) -> str:
        return f"{self.name} at {self.pointer[:200]}"


def relax(spec: GrammarSpec, failure: Failure) -> list[str]:
    """Changes the `best_effort` schemas of a spec so that each compiles, and says what was left out.

    Raises GrammarError if another schema does not compile.
    """
    notes = []
    outcomes: dict[str, Schema] = {}  # a tool's schema stands in several places
    for node in _schema_nodes(spec):
        key = repr(node)
        if key not in outcomes and failure(node):
            kept: set[_Keyword] = set()
            owner = f" of the tool {node['tool']!r}" if "tool" in node else ""
            for keyword, reason in _failing_keywords(node, kept, failure):
                if not node.get("best_effort"):
                    raise GrammarError(f"cannot enforce {keyword}{owner}: {reason}")
                notes.append(f"{keyword}{owner}")
            if node.get("best_effort"):
                outcomes[key] = _restricted(node, kept)
        node["json_schema"] = outcomes.setdefault(key, node["json_schema"])
    return notes


def drop_schemas(spec: GrammarSpec) -> list[str]:
    """Lets each `best_effort` schema of a spec take any object, and says what was left out."""
    nodes = [node for node in _schema_nodes(spec) if node.get("best_effort")]
    for node in nodes:
        node["json_schema"] = {"type": "object"}
    return ["the schemas of all tools that are not strict, which are too costly together"] if nodes else []


def _schema_nodes(spec: GrammarSpec) -> Iterator[GrammarSpec]:
    """The parts of a spec that hold a schema, in order."""
    to_visit: list[Any] = [spec]
    while to_visit:
        part = to_visit.pop()
        if isinstance(part, list):
            to_visit += reversed(part)
        elif isinstance(part, dict) and part.get("type") != "json_schema":
            to_visit += [part[field] for field in ("elements", "content", "tags") if field in part]
        elif isinstance(part, dict) and isinstance(part.get("json_schema"), dict):
            yield part


def _failing_keywords(node: GrammarSpec, kept: set[_Keyword], failure: Failure) -> Iterator[tuple[_Keyword, str]]:
    """The keywords that cannot be enforced, each with the reason. The others are added to `kept`, by bisection."""
    if failure(node | {"json_schema": _restricted(node, kept)}):  # no keyword is the cause
        return
    untried = [sorted(_keywords_of(node["json_schema"]), key=lambda keyword: _ROUNDS.get(keyword.name, 2))]
    while untried:
        keywords = untried.pop()
        reason = failure(node | {"json_schema": _restricted(node, kept.union(keywords))})
        if reason is None:
            kept.update(keywords)
        elif len(keywords) == 1:
            yield keywords[0], reason
        else:
            middle = len(keywords) // 2
            untried += [keywords[middle:], keywords[:middle]]


def _keywords_of(schema: Schema) -> list[_Keyword]:
    keywords = []

    def note(keyword: _Keyword) -> bool:
        keywords.append(keyword)
        return True

    _filtered(schema, "#", note)
    return keywords


def _restricted(node: GrammarSpec, kept: set[_Keyword]) -> Schema:
    """A node's schema with only these keywords. A tool's arguments stay an object."""
    schema: Schema = _filtered(node["json_schema"], "#", kept.__contains__)
    return schema | {"type": "object"} if "tool" in node else schema


def _filtered(schema: Any, pointer: str, keeps: Callable[[_Keyword], bool]) -> Any:
    """A schema without the constraints that `keeps` turns down."""
    if isinstance(schema, list):
        return [_filtered(item, f"{pointer}/{index}", keeps) for index, item in enumerate(schema)]
    if not isinstance(schema, dict):
        return schema if isinstance(schema, bool) or keeps(_Keyword("the value", pointer)) else {}
    result = {}
    for name, value in schema.items():
        is_kept = not (is_constraint(name) or name == "$id") or keeps(_Keyword(name, pointer))
        may_be_any_of = name == "oneOf" and keeps(_Keyword("anyOf", f"{pointer}/oneOf"))
        if name in _HOLD_SCHEMAS:
            value = _filtered(value, f"{pointer}/{name}", keeps)
        elif name in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            value = {key: _filtered(inner, f"{pointer}/{name}/{key}", keeps) for key, inner in value.items()}
        if is_kept:
            result[name] = value
        elif may_be_any_of:
            result.setdefault("anyOf", value)
    if "patternProperties" in schema and "patternProperties" not in result:  # its names would be forbidden now
        result["additionalProperties"] = True
    return result
