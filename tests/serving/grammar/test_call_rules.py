import random
from dataclasses import replace
from pathlib import Path

import pytest

from serving.errors import RequestError
from serving.grammar import budget
from serving.grammar.build import ToolRules
from serving.text.conversation import Call, Conversation, Message, Tool
from serving.text.template import read_template
from tests.models import SCRIPTED, shared
from tests.serving.grammar.walks import (
    BUILDER,
    VOCABULARY,
    allows,
    call_grammar,
    parse,
    random_arguments,
)
from tests.serving.text.test_calls import full

STRING = {"type": "string"}
INTEGER = {"type": "integer"}


def taking(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"]}


def call(name, value, key="v"):
    return full(f"<c>{name}<k>{key}</k><v>{value}</v></c>")


def allowed_among(outputs, tools, schema=None, **rules):
    grammar = BUILDER.for_answer(schema, "schema", ToolRules(tools, **rules))
    return [output for output in outputs if allows(grammar, output)]


STRICT = Tool("strict", parameters=taking(INTEGER), strict=True)
LOOSE = Tool("loose", parameters=taking(INTEGER))
GOOD = call("strict", 1)


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, ["", "Hi", GOOD, f"Hi{GOOD}", GOOD * 2]),
        ({"is_single": True}, ["", "Hi", GOOD, f"Hi{GOOD}"]),
        ({"is_required": True}, [GOOD, GOOD * 2]),
        ({"is_required": True, "is_single": True}, [GOOD]),
        ({"schema": INTEGER}, [GOOD, GOOD * 2, "7"]),
        ({"schema": INTEGER, "is_required": True}, [GOOD, GOOD * 2]),
    ],
)
def test_the_rules_say_where_text_and_calls_may_come(rules, expected):
    outputs = ["", "Hi", GOOD, f"Hi{GOOD}", GOOD * 2, f"{GOOD}Hi", call("other", 1)]
    if "schema" in rules:
        outputs += ["7", f"7{GOOD}"]
    assert allowed_among(outputs, [STRICT], **rules) == expected


def test_with_no_tools_a_call_can_only_be_spelled():
    [spelled] = VOCABULARY.encode_plain([GOOD])
    assert allowed_among([GOOD, spelled], []) == [spelled]


def test_a_regex_may_give_way_to_a_call():
    grammar = BUILDER.for_regex("a+", "regex", ToolRules([STRICT]))
    assert [text for text in ("aa", "b", GOOD) if allows(grammar, text)] == ["aa", GOOD]


def test_a_loose_tool_follows_its_schema_only_if_it_is_forced():
    right, wrong = call("loose", 1), call("loose", "x")
    outputs = [right, wrong, call("strict", "x"), full("<c>loose<k>v</k>x</c>")]
    assert allowed_among(outputs, [STRICT, LOOSE]) == [right, wrong]
    assert allowed_among(outputs, [STRICT, LOOSE], is_required=True) == [right]


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        (taking({"contains": STRING}), "contains"),
        (STRING, "type must be object"),
        ({"properties": {"v ": STRING}}, "space around it"),
        ({"anyOf": [taking({"enum": ["5"]}), taking(INTEGER)]}, "enum has '5'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_if_strict_and_free_if_not(parameters, cause):
    tool = Tool("f", parameters=parameters)
    outputs = [call("f", "x"), call("loose", "x")]
    assert allowed_among(outputs, [tool, LOOSE], is_required=True) == [call("f", "x")]
    with pytest.raises(RequestError, match=f"^tools: strict tool 'f': .*{cause}"):
        allowed_among([], [replace(tool, strict=True)])


def test_a_loose_tool_that_is_too_large_does_not_refuse_the_request(monkeypatch):
    monkeypatch.setattr(budget, "MAX_STEPS", 3000)
    large = Tool("large", parameters=taking({"enum": list(range(3000))}))
    outputs = [call("large", "x"), call("strict", "x")]
    assert allowed_among(outputs, [large, STRICT], is_required=True) == [call("large", "x")]


@pytest.mark.parametrize(
    ("schema", "readings", "refused"),
    [
        (STRING, {" 5\n": " 5\n", "": "", '"a"': '"a"', "null": "null"}, []),
        ({"type": ["string", "null"]}, {"null": None, "null ": "null ", "5": "5"}, []),
        ({"type": ["string", "integer"], "minimum": 10}, {"12": 12, "5.5": "5.5"}, ["5"]),
        ({"minimum": 10}, {"12": 12, "5a": "5a"}, ["5", " 5"]),
        ({"enum": ["1", 1, 2, " a"]}, {"1": "1", "2": 2, " a": " a"}, ["a", '"1"']),
        (
            {"type": ["string", "array"], "items": INTEGER},
            {"[1, 2]": [1, 2], "a[]": "a[]"},
            ['["a"]'],
        ),
        (STRING | {"pattern": r'^"\\$', "maxLength": 2}, {'"\\': '"\\'}, ['\\"\\\\']),
        ({"description": "Anything."}, {"[note] a": "[note] a", "[1]": [1]}, []),
    ],
)
def test_an_argument_is_allowed_only_as_the_parser_reads_it(schema, readings, refused):
    grammar = call_grammar(taking(schema))
    for text, value in readings.items():
        [tokens] = VOCABULARY.encode([call("f", text)])
        assert allows(grammar, tokens)
        _, calls = parse(grammar, tokens, [Tool("f", parameters=taking(schema))])
        assert calls == [Call("f", {"v": value})]
    assert not any(allows(grammar, call("f", text)) for text in refused)


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/$defs/a", "$defs": {"a": taking({"$ref": "#/$defs/b"}), "b": INTEGER}},
        {"anyOf": [taking(STRING | {"maxLength": 1}), taking(INTEGER | {"minimum": 50})]},
        {"additionalProperties": INTEGER, "propertyNames": {"enum": ["a", "b"]}},
        {"patternProperties": {"^a$": STRING}, "additionalProperties": False},
    ],
)
def test_random_calls_fit_parameters_of_any_form(parameters):
    assert any(random_arguments(parameters, random.Random(0), count=20))


@pytest.mark.parametrize("parameters", [{}, {"type": "object", "properties": {}}])
def test_a_tool_with_no_parameters_gets_no_arguments(parameters):
    grammar = call_grammar(parameters)
    assert allows(grammar, full("<c>f</c>"))
    assert not allows(grammar, call("f", 1))


@pytest.mark.parametrize("source", ["scripted", "glm5/GLM-5.2"])
def test_a_call_is_allowed_as_the_template_writes_it(source):
    inner = {"type": "object", "additionalProperties": {"type": "array"}}
    examples = {
        "text": (STRING, ' "é"\n\tline\\ '),
        "größe": ({"type": "number", "minimum": 0}, 1e-05),
        "flag": ({"type": "boolean"}, False),
        "nothing": ({"type": ["string", "null"]}, None),
        "when": (STRING | {"format": "date-time"}, "2024-02-29T10:00:00+01:00"),
        "inner": (inner, {"名": [1.5, "a\n\x01", {"b": True}], "": []}),
    }
    schema = {"properties": {key: schema for key, (schema, _) in examples.items()}}
    arguments = {key: value for key, (_, value) in examples.items()}
    template = read_template(Path(SCRIPTED) if source == "scripted" else shared(source), VOCABULARY)
    messages = [Message("user", ["Hi"]), Message("assistant", calls=[Call("f", arguments)])]
    prompt = template.encode(**Conversation(messages).variables())
    start = prompt.index(VOCABULARY.control["<tool_call>"])
    end = prompt.index(VOCABULARY.control["</tool_call>"])
    assert allows(call_grammar(schema), prompt[start : end + 1])


def test_a_custom_tool_follows_its_regex():
    outputs = [call("f", "12", "input"), call("f", "x", "input"), call("f", "12")]
    assert allowed_among(outputs, [Tool("f", kind="custom", input_regex=r"\d{2}")]) == outputs[:1]


def test_a_custom_tool_with_a_bad_regex_takes_any_input():
    outputs = [call("f", "x", "input"), call("f", "x")]
    assert allowed_among(outputs, [Tool("f", kind="custom", input_regex="(")]) == outputs[:1]


def test_a_strict_tool_with_space_around_its_name_is_refused():
    with pytest.raises(RequestError, match="its name has space"):
        allowed_among([], [replace(STRICT, name="strict ")])


@pytest.mark.parametrize(
    "tool",
    [
        Tool("f", kind="custom", input_regex="(?s:.*)"),
        Tool("f", kind="custom", input_regex="(?-u:[^a])*"),
        Tool("f", parameters={"properties": {"input": STRING | {"pattern": "^(?!a)"}}}),
        Tool(
            "f",
            parameters={"patternProperties": {"^x": False}, "additionalProperties": {"minimum": 1}},
        ),
    ],
    ids=range(4),
)
def test_no_negation_lets_a_control_token_into_a_call(tool):
    outputs = [call("f", text, "input") for text in ("b", "b<|endoftext|>", "<think>")]
    outputs.append(call("f", "b", "<|endoftext|>"))
    assert allowed_among(outputs, [tool], is_required=True) == outputs[:1]
