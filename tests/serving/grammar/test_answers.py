import datetime
import enum
import ipaddress
import json
import random
import re
import uuid
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from serving.errors import RequestError
from serving.grammar import budget
from serving.grammar.json_rules import MAX_WIDTH
from serving.grammar.strings import CHUNK_LENGTH
from tests.serving.grammar.schemas import random_schema
from tests.serving.grammar.walks import (
    BUILDER,
    allows,
    answer_grammar,
    random_answers,
    random_arguments,
)

STRING = {"type": "string"}
INTEGER = {"type": "integer"}


def with_pattern(pattern):
    return STRING | {"pattern": pattern}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize(
    "num_schemas", [60, pytest.param(5000, marks=pytest.mark.soak)], ids=["few", "many"]
)
def test_every_answer_and_call_fits_its_random_schema(num_schemas):
    for seed in range(num_schemas):
        rng = random.Random(seed)
        assert random_answers(random_schema(rng), rng, count=3)
        assert random_arguments(random_schema(rng, is_object=True), rng, count=3)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(gt=0, le=9, examples=[3])


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Owner(pydantic.BaseModel):
    """Has a description."""

    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    id: uuid.UUID
    token: pydantic.UUID4
    born: datetime.date
    seen: datetime.datetime
    wakes: datetime.time
    sleeps: datetime.timedelta
    site: pydantic.AnyUrl
    address: ipaddress.IPv6Address
    home: Path
    likes: set[Colour]
    counts: dict[Colour, int]
    pair: tuple[bool, float]
    heir: "Owner | None" = None


def test_pydantic_reads_whatever_its_schema_yields():
    schema = Owner.model_json_schema()
    rng = random.Random(0)
    texts = random_answers(schema, rng, 8) + list(map(json.dumps, random_arguments(schema, rng, 8)))
    assert len([Owner.model_validate_json(text) for text in texts]) >= 8


ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)
ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
OPTIONAL = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER, "c": INTEGER}}

# Each has a schema, texts that its grammar allows, and texts that it does not.
EXAMPLES = {
    "whitespace": (
        record(a={"type": "array"}),
        ['{"a":[1,2]}', '{"a": [1, 2]}', '{\n\t"a": [\n' + " " * 64 + "1\n\t]\n}", '{ "a": [ ] }'],
        [' {"a": []}', '{"a": []}\n', '{\n\n"a": []}', '{"a": [1,\n' + " " * 65 + "2]}"],
    ),
    "client's options": (
        {"type": "array", "x-guidance": {"whitespace_pattern": "x*", "lenient": True}},
        ["[]"],
        ["[x]"],
    ),
    "escapes": (
        STRING | {"maxLength": 1},
        [r'"\ud83d\ude42"', r'"\/"', r'"\u00e9"', '"🙂"'],
        [r'"\ud83d"', r'"\ude42"', '"\n"', '"ab"'],
    ),
    "doubles": (
        {"type": "number"},
        ["0", "-0.5", "1e-07", "6.02E+23", "0.00012345678901234567"],
        ["1e999", "9" * 400, "01", "NaN"],
    ),
    "rounding": (
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
        ["0.2", "0.9999999999999999", "1e-300"],
        ["0", "0.0", "1e-400", "0.99999999999999999"],
    ),
    "short decimals": (
        {"type": "number", "minimum": -1.5, "maximum": 0.25},
        ["-1", "-1.50", "0", "0.2", "0.250"],
        ["-1.51", "0.251", "1"],
    ),
    "large integers": (
        INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1},
        [str(2**63 - 1), str(-(2**63))],
        [str(2**63), "1.5"],
    ),
    "draft 4": (INTEGER | {"minimum": 1, "exclusiveMinimum": True}, ["2"], ["1"]),
    "cents": ({"type": "number", "multipleOf": 0.01}, ["4.51", "-3"], ["4.511"]),
    "hours": (INTEGER | {"multipleOf": 3600, "minimum": 1, "maximum": 9000}, ["7200"], ["0", "72"]),
    "nullable": (STRING | {"nullable": True}, ['""'], ["null"]),
    "definitions": (
        {"$ref": "#/definitions/a%20b~1", "definitions": {"a b/": INTEGER}},
        ["1"],
        ['""'],
    ),
    "old tuple": (
        {"type": "array", "items": [INTEGER, STRING], "additionalItems": False},
        ['[1, ""]', "[1]"],
        ['[""]', '[1, "", 1]'],
    ),
    "huge counts": (
        {"type": "array", "items": STRING | {"maxLength": 10**30}, "maxItems": 10**18},
        ['["a"]'],
        ["[1]"],
    ),
    "set": (
        {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True, "maxItems": 2},
        ["[]", "[3, 1]"],
        ["[1, 1]", "[1, 2, 3]"],
    ),
    "undeclared keys": (
        OPTIONAL,
        ["{}", '{"b": 1}', '{"a": 1, "c": 1}'],
        ['{"d": 1}', '{"a": 1,}'],
    ),
    "dodging keys": (
        record(a=INTEGER) | {"additionalProperties": STRING},
        ['{"a": 1, "ab": ""}'],
        ['{"a": 1, "a": ""}', r'{"a": 1, "\u0061": ""}'],
    ),
    "pattern keys": (
        record(xa=INTEGER) | {"patternProperties": {"^x": {"minimum": 5}, "y$": False}},
        ['{"xa": 5, "xb": 6}'],
        ['{"xa": 4}', '{"xa": 5, "xy": 6}'],
    ),
    "one property": (
        OPTIONAL | {"minProperties": 1, "maxProperties": 1},
        ['{"c": 1}'],
        ["{}", '{"a": 1, "b": 1}'],
    ),
    "zod's optional": ({"anyOf": [{"not": {}}, INTEGER]}, ["1"], ["null"]),
    "allOf": (
        {"allOf": [record(a=INTEGER), record(b=STRING)]},
        ['{"a": 1, "b": ""}'],
        ['{"a": 1}'],
    ),
    "oneOf of constants": (
        {"oneOf": [{"enum": [1, 2]}, {"enum": [2, True]}]},
        ["1", "true"],
        ["2"],
    ),
    "oneOf by keys": ({"oneOf": [record(a=INTEGER), record(b=INTEGER)]}, ['{"b": 1}'], ["{}"]),
    "endless option": (
        {
            "anyOf": [INTEGER, {"$ref": "#/$defs/a"}],
            "$defs": {"a": record(a={"$ref": "#/$defs/a"})},
        },
        ["1"],
        ["{}"],
    ),
    "lookaheads": (with_pattern(ZOD_EMAIL), ['"a.b@c.de"'], ['".a@c.de"', '"a..b@c.de"']),
    "zod's duration": (
        with_pattern(ZOD_DURATION) | {"format": "duration"},
        ['"P1W"', '"P1DT2H"'],
        ['"P"', '"P1DT"'],
    ),
    "unanchored": (with_pattern("b|^c"), ['"abc"', '"ca"'], ['"ac"']),
    "dialects": (
        with_pattern(r"^\d\D\W.$"),
        ['"1a-é"'],
        ['"٣a-a"', '"1٣-a"', '"1aéa"', r'"1a-\r"', r'"1a-a\n"'],
    ),
    "class syntax": (with_pattern(r"^[a&&[][\s\S]\p{Lu}{x}$"), [r'"&\"É{x}"'], ['"baA{x}"']),
    "leap years": (
        STRING | {"format": "date"},
        ['"2024-02-29"', '"2000-02-29"'],
        ['"2023-02-29"', '"1900-02-29"', '"0000-01-01"'],
    ),
}


@pytest.mark.parametrize(("schema", "allowed", "refused"), EXAMPLES.values(), ids=EXAMPLES)
def test_a_grammar_allows_only_what_fits(schema, allowed, refused):
    grammar = answer_grammar(schema)
    assert [text for text in allowed + refused if allows(grammar, text)] == allowed


def test_a_reply_cannot_begin_an_option_that_never_ends():
    schema, _, _ = EXAMPLES["endless option"]
    assert len(random_answers(schema, random.Random(0), 20)) == 20


@pytest.mark.parametrize("least", [0, CHUNK_LENGTH + 1])
def test_a_long_string_is_counted_exactly(least):
    most = 3 * CHUNK_LENGTH + 1
    grammar = answer_grammar(STRING | {"minLength": least, "maxLength": most})
    for length in (5, CHUNK_LENGTH, CHUNK_LENGTH + 1, 2 * CHUNK_LENGTH, most, most + 1):
        assert allows(grammar, json.dumps("q" * length)) == (least <= length <= most)


def chain(length):
    links = {str(index): record(a={"$ref": f"#/$defs/{index + 1}"}) for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): INTEGER}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (record(a={"not": STRING}), "not at #/properties/a is not supported"),
        ({"if": STRING, "x-guidance": {"lenient": True}}, "if at #"),
        ({"type": "array", "items": STRING, "uniqueItems": True}, "uniqueItems"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        (OPTIONAL | {"maxProperties": 2}, "maxProperties"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        (OPTIONAL | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, "oneOf"),
        ({"$ref": "other.json#/a"}, "nothing is fetched"),
        ({"$ref": "#/$defs/a"}, "points to nothing"),
        ({"$ref": "#"}, "$ref at # is a cycle"),
        (record(a={"$ref": "#"}), "every value needs another through $ref"),
        (chain(1000), "nest too deeply"),
        ({"prefixItems": [True] * 201}, "prefixItems at # may have at most"),
        ({"anyOf": [{"type": "array", "maxItems": n} for n in range(13)]}, "arrays and patterns"),
        ({"type": "text"}, "type at #"),
        ({"properties": []}, "properties at # must be an object"),
        ({"items": 1}, "#/items must be an object or a boolean"),
        (STRING | {"minLength": 10**9}, "minLength"),
        (record(a=INTEGER | {"minimum": 0.2, "maximum": 0.8}), "between minimum and maximum"),
        (INTEGER | {"multipleOf": 1_000_003}, "multipleOf"),
        (STRING | {"enum": [1]}, "enum"),
        (with_pattern("^a{3}$") | {"maxLength": 2}, "no string matches pattern"),
        (with_pattern(r"(a)\1"), r"has \1"),
        (with_pattern("(?<=a)b"), "lookbehind"),
        (with_pattern("((?!a).)*"), "lookahead"),
        ({"allOf": [with_pattern(f"a{n}.*b") for n in range(12)]}, "too many patterns"),
        (with_pattern("(?=.*a)" * 12), "too many patterns"),
        (with_pattern("a?" * 1000), "groups and quantifiers"),
        (with_pattern("(?i)" + "." * 100), "character classes"),
        (with_pattern("^(((.{0,30}){0,30}){0,30}){0,30}$"), "too complex"),
        ({"properties": dict.fromkeys(map(str, range(501)), True)}, "optional properties"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_honoured_is_refused_by_its_keyword(schema, cause):
    with pytest.raises(RequestError, match=f"^schema: .*{re.escape(cause)}") as caught:
        answer_grammar(schema)
    assert (caught.value.status, caught.value.param) == (400, "schema")


@pytest.mark.parametrize(("limit", "value"), [("MAX_STEPS", 5000), ("MAX_CPU_SECONDS", -1)])
def test_combinations_that_multiply_run_out_of_budget(monkeypatch, limit, value):
    monkeypatch.setattr(budget, limit, value)
    factors = [{"anyOf": [{"maxLength": n}, {"maxLength": n + 1}]} for n in range(8)]
    with pytest.raises(RequestError, match="too complex"):
        answer_grammar(STRING | {"allOf": factors, "title": limit})


def test_a_regex_matches_the_whole_answer():
    grammar = BUILDER.for_regex(r"\d+/(a|é)", "regex")
    assert [text for text in ("12/é", "12/", "x1/a", "٣/a") if allows(grammar, text)] == ["12/é"]


@pytest.mark.parametrize("regex", ["(", "a\\", "[a&&b]", r"\bword", "a?" * 40_000], ids=range(5))
def test_a_bad_regex_is_refused(regex):
    with pytest.raises(RequestError, match=r"^regex: "):
        BUILDER.for_regex(regex, "regex")


def test_the_order_of_properties_makes_another_grammar():
    first = answer_grammar(record(a=STRING, b=STRING))
    assert answer_grammar(record(a=STRING, b=STRING)) is first
    assert answer_grammar(record(b=STRING, a=STRING)) != first


def test_a_tighter_schema_and_its_fallback_share_one_budget(monkeypatch):
    monkeypatch.setattr(budget, "MAX_STEPS", 10_000)
    small, medium = ({"enum": list(range(size))} for size in (2, 1000))
    large = {"anyOf": [INTEGER] * 9000}
    assert allows(BUILDER.for_answer(small, "schema", tighter_schema=large), "1")
    assert allows(BUILDER.for_answer(medium, "schema"), "1")
    with pytest.raises(RequestError, match="too complex"):
        BUILDER.for_answer(medium, "schema", tighter_schema=large)


def test_the_widest_object_stays_within_a_workers_limits():
    schema = {"type": "object", "properties": {f"k{n}": dict(STRING) for n in range(MAX_WIDTH - 1)}}
    assert allows(answer_grammar(schema), '{"k0": "a", "k1": "b", "k400": "c"}')
    assert random_answers(schema, random.Random(0), 1)
