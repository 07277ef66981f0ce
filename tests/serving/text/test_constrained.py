"""The parser reads a constrained output as the worker that made it did."""

import pytest

from serving.protocol.sampling import Constraint
from serving.text.conversation import Tool
from serving.text.json_text import MAX_ARGUMENT_DEPTH
from serving.text.parser import OutputParser
from serving.text.stops import StopStrings
from tests.serving.text.test_calls import READ, READ_A, TOOLS, full

GRAMMAR = Constraint("start: /.*/", starts_in_reasoning=True)


def read(vocabulary, output, constraint, cut_off=False, tools=TOOLS):
    """(reasoning, text, calls)"""
    parser = OutputParser(vocabulary, (), True, tools=tools, constraint=constraint)
    for token in vocabulary.encode([full(output)])[0]:
        parser.push(token)
    parser.finish(cut_off)
    return *parser.take(), [(call.name, call.arguments) for call in parser.calls]


@pytest.mark.parametrize("reasoning", [READ, "<c>read<k>path</k><v>", "<think>a"])
@pytest.mark.parametrize(("answer", "text", "calls"), [("", "", []), (READ, "", [READ_A])])
def test_with_a_grammar_nothing_in_the_reasoning_is_a_call(
    vocabulary, reasoning, answer, text, calls
):
    output = f"{reasoning}</think>{answer}"
    assert read(vocabulary, output, GRAMMAR) == (full(reasoning), text, calls)


def test_reasoning_that_a_stop_token_ends_is_not_the_answer(vocabulary):
    assert read(vocabulary, f"a{READ}", GRAMMAR) == (full(f"a{READ}"), "", [])


def test_an_answer_comes_through_byte_for_byte(vocabulary):
    answer = '{\n\t"é": " \\n🙂 " }'
    assert read(vocabulary, f"a</think>{answer}", GRAMMAR) == ("a", answer, [])


def test_calls_that_are_cut_off_are_dropped(vocabulary):
    output = f"</think>{READ}<c>read<k>path</k><v>a"
    assert read(vocabulary, output, GRAMMAR, cut_off=True) == ("", "", [])


def test_a_key_that_comes_twice_keeps_its_last_value(vocabulary):
    output = "</think><c>read<k>path</k><v>b</v><k>path</k><v>a</v></c>"
    assert read(vocabulary, output, GRAMMAR) == ("", "", [READ_A])


@pytest.mark.parametrize(("spare", "is_call"), [(0, False), (1, True)])
def test_only_a_forced_end_of_thinking_ends_the_reasoning_inside_a_call(vocabulary, spare, is_call):
    start = "<c>read<k>path</k><v>a"
    budget = len(vocabulary.encode([full(start)])[0]) + spare
    constraint = Constraint(starts_in_reasoning=True, thinking_budget=budget)
    output = f"{start}</think>b</think>c</v></c>"
    as_call = ("", "", [("read", {"path": "a</think>b</think>c"})])
    as_reasoning = (full(start), full("b</think>c</v></c>"), [])
    assert read(vocabulary, output, constraint) == (as_call if is_call else as_reasoning)


@pytest.mark.parametrize(("min_tokens", "text"), [(0, "1"), (2, "1"), (3, "1#$2"), (6, "1#$2#$3")])
def test_a_stop_string_ends_only_after_min_tokens(vocabulary, min_tokens, text):
    parser = OutputParser(vocabulary, ["#$"], thinking=False, min_tokens=min_tokens)
    for [token] in vocabulary.encode([*"1#$2#$3"]):
        parser.push(token)
    parser.finish(cut_off=True)
    assert parser.take() == ("", text)


@pytest.mark.parametrize(
    ("depth", "is_call"), [(MAX_ARGUMENT_DEPTH, True), (MAX_ARGUMENT_DEPTH + 1, False)]
)
def test_a_strict_tool_never_gets_a_deep_array_as_a_string(vocabulary, depth, is_call):
    tool = Tool("f", parameters={"properties": {"v": {"type": "array"}}}, strict=True)
    output = f"</think><c>f<k>v</k><v>{'[' * depth}{']' * depth}</v></c>"
    _, _, calls = read(vocabulary, output, GRAMMAR, tools=[tool])
    assert bool(calls) == is_call


def test_a_stop_string_that_was_passed_over_does_not_match_later():
    stops = StopStrings(["a", "abc"])
    pieces = [stops.push("a", may_match=False), stops.push("x")]
    assert (pieces, stops.matched) == (["", "ax"], None)
