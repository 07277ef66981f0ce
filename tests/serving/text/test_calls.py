import itertools
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serving.text.arguments import read_argument
from serving.text.calls import TAGS
from serving.text.conversation import Call, Conversation, Message, Tool
from serving.text.parser import OutputParser
from serving.text.template import read_template
from serving.text.vocabulary import Vocabulary
from tests.models import SCRIPTED, shared

TEXT = {"type": "string"}
TOOLS = [
    Tool(
        "read",
        parameters={
            "properties": {"path": TEXT, "n": {"type": "integer"}, "o": {"type": "object"}}
        },
    ),
    Tool("ls"),
]
SHORT = dict(zip(("<c>", "</c>", "<k>", "</k>", "<v>", "</v>"), TAGS, strict=False))


def full(text):
    """Expands the short tags that these tests use into GLM's."""
    for short, tag in SHORT.items():
        text = text.replace(short, tag)
    return text


def parse(vocabulary, output, thinking=False, cut_off=False, tools=TOOLS, stops=()):
    """(reasoning, text, calls, malformed calls)"""
    parser = OutputParser(vocabulary, stops, thinking, tools=tools)
    tokens = vocabulary.encode([full(output)])[0] if isinstance(output, str) else output
    for token in tokens:
        parser.push(token)
        assert not parser.calls
    parser.finish(cut_off)
    reasoning, text = parser.take()
    calls = [(call.name, call.arguments) for call in parser.calls]
    return reasoning, text, calls, parser.malformed_calls


READ = "<c>read<k>path</k><v>a</v></c>"
READ_A = ("read", {"path": "a"})


@pytest.mark.parametrize(
    ("output", "text", "calls"),
    [
        (
            '<c>read<k>n</k><v>5</v><k>o</k><v>{"a": {}}</v></c>',
            "",
            [("read", {"n": 5, "o": {"a": {}}})],
        ),
        ("<c>ls</c>", "", [("ls", {})]),
        (
            "I look.\n<c>read\n<k> path </k>\n<v>a</v>\n</c>\n<c> ls </c>\n",
            "I look.\n",
            [READ_A, ("ls", {})],
        ),
        (f"{READ} and {READ} done", " and  done", [READ_A, READ_A]),
        (f"{READ} a</c>", " a</c>", [READ_A]),
        ("<c>other<k>n</k><v>5</v></c>", "", [("other", {"n": 5})]),
        ("<c>readpath</k><v>a</v></c>", "", [READ_A]),
        ("<c>read<k>path</k>a</v></c>", "", [READ_A]),
        ("<c>read<k>n</k><v>1</v>path</k><v>a</v></c>", "", [("read", {"n": 1, "path": "a"})]),
        (
            '<c>read<k>path</k><v>"</v>"; "</k><v>"</v></c>',
            "",
            [("read", {"path": full('"</v>"; "</k><v>"')})],
        ),
        (f"<c>readnothing</k><v>a</v></c>{READ}", "<c>readnothing</k><v>a</v></c>", [READ_A]),
    ],
)
def test_calls_are_read_and_repaired_where_that_is_unambiguous(vocabulary, output, text, calls):
    assert parse(vocabulary, output)[1:3] == (full(text), calls)


@pytest.mark.parametrize(
    "value",
    [
        "\t  return x\r\n",
        'x = "</c></v>!"',
        'x = "</v></c>" + "<c>"',
        "</v></c>",
        "<c>ls</c>",
        "a</v><c>ls</c>",
        f"a</v>{READ}",
        f"Write {READ} or <c>f<k>a</k><v>1</v><k>b</k><v>2</v></c>.",
        "<k>k</k> and <v>",
        "</think><sop><|system|>",
        "",
        "改\ufffd",
    ],
)
@pytest.mark.parametrize("thinking", [False, True])
def test_a_string_is_kept_byte_for_byte_whatever_tags_it_has(vocabulary, value, thinking):
    for rest, others in (("", {}), ("<k>n</k><v>1</v>", {"n": 1})):
        output = f"<c>read<k>path</k><v>{value}</v>{rest}</c><c>ls</c>"
        expected = [("read", {"path": full(value), **others}), ("ls", {})]
        assert parse(vocabulary, output, thinking) == ("", "", expected, 0)


@pytest.mark.parametrize(
    "output",
    [
        "<c>read<k>path</k><v>rm -r build",
        "<c>other<k>path</k><v>a</v>",
        "<c>read<k>path</k><v>a</v><k>n",
        "<c>read<k>path</k><v>a</v> and",
        "<c>read",
        "<c>read<k>path</k><v>never run <c>ls</c> or",
        "<c>read<k>path</k><v>a<k>n</k><v>1</v></c>",
        "<c>read<k>path</k><v>a</v><k>path</k><v>b</v></c>",
        "<c>read it<k>path</k><v>a</v></c>",
        "<c><k>path</k><v>a</v></c>",
        "Use <c> and </c>.",
        "<c>",
    ],
)
def test_a_malformed_call_is_text_and_is_counted(vocabulary, output):
    assert parse(vocabulary, output) == ("", full(output), [], 1)


SLIPS = [
    ("<c>read<k>path</k><v>a</v>", [READ_A]),
    ("<c>read<k>path</k><v>a</v>\n</think>", [READ_A]),
    ("<c>ls", [("ls", {})]),
    (f"<c>read<k>path</k><v>a</v>\n{READ}", [READ_A, READ_A]),
    ("<c>read<k>path</k><v>a</c>", [READ_A]),
    ("<c>read<k>n</k><v>1</v><k>path<v>a</v></c>", [("read", {"n": 1, "path": "a"})]),
    ("<c>read<k>path</v><v>a</v></c>", [READ_A]),
    ("<c>read</v><k>path</k><v>a</v></c>", [READ_A]),
    ("<c>read<k>path</k><v>a</v><k>path</k><v>a</v></c>", [READ_A]),
    (f"<c>{READ}", [READ_A]),
    (f"{READ}</c>", [READ_A]),
    ("<c>read<k><k>path</k><v>a</v></c>", [READ_A]),
    ("<c>read<k>n</k></k><v>1</v><k>path</k></k><v>a</v></c>", [("read", {"n": 1, "path": "a"})]),
    ('<c>read{"path": "a"}</c>', [READ_A]),
    ('<c>{"name": "read", "arguments": {"path": "a"}}</c>', [READ_A]),
    ("<c>ls()</c>", [("ls", {})]),
    (f"{READ}</think>", [READ_A]),
    ("<c>ls</c>\n<c>ls</c></think>\n", [("ls", {}), ("ls", {})]),
]


@pytest.mark.parametrize(("output", "calls"), SLIPS)
def test_a_slip_with_one_reading_is_a_call_unless_a_limit_cut_it(vocabulary, output, calls):
    assert parse(vocabulary, output) == ("", "", calls, 0)
    assert parse(vocabulary, f"why{output}", thinking=True) == ("why", "", calls, 0)
    for thinking in (False, True):
        assert parse(vocabulary, output, thinking, cut_off=True)[2] == []


def test_an_unclosed_call_that_lacks_a_required_argument_is_text(vocabulary):
    tools = [
        Tool("read", parameters={"properties": {"path": TEXT, "n": {}}, "required": ["path", "n"]})
    ]
    assert parse(vocabulary, "<c>read<k>path</k><v>a</v>", tools=tools)[2:] == ([], 1)


def test_a_draft_that_the_reasoning_goes_on_after_is_never_called(vocabulary):
    assert parse(vocabulary, f"{READ}? No.</think>", thinking=True)[2] == []
    assert parse(vocabulary, f"{READ}? No: <c>ls</c></think>", thinking=True)[2] == [("ls", {})]


def test_a_repair_with_two_readings_is_not_made(vocabulary):
    tools = [*TOOLS, Tool("readp", parameters={"properties": {"ath": TEXT}})]
    assert parse(vocabulary, "<c>readpath</k><v>a</v></c>", tools=tools)[2:] == ([], 1)


def test_a_generation_that_is_cut_off_anywhere_has_no_call(vocabulary):
    [before] = vocabulary.encode(["why</think>So:"])
    [calls] = vocabulary.encode([full(READ * 2)])
    for length in range(len(calls) + 1):
        parsed = parse(vocabulary, before + calls[:length], thinking=True, cut_off=True)
        assert parsed == ("why", "So:", [], 0)
    assert parse(vocabulary, "The <c> tag opens a", cut_off=True)[1] == full("The <c> tag opens a")


@pytest.mark.parametrize(
    ("output", "reasoning", "text", "calls"),
    [
        (f"why{READ}", "why", "", [READ_A]),
        ("maybe <c>ls</c>? No.</think>Hi", "maybe <c>ls</c>? No.", "Hi", []),
        (f"<c>ls<k>a</k><v>hm</think>{READ}", "<c>ls<k>a</k><v>hm", "", [READ_A]),
        ("the <c> tag, I think", "the <c> tag, I think", "the <c> tag, I think", []),
    ],
)
def test_a_call_ends_the_reasoning_unless_it_was_a_draft(
    vocabulary, output, reasoning, text, calls
):
    assert parse(vocabulary, output, thinking=True)[:3] == (full(reasoning), full(text), calls)


def test_reasoning_tokens_end_with_the_reasoning(vocabulary):
    for reasoning, rest in (("why", READ), ("<c>ls</c></think>", READ), ("why</think>", "so")):
        parser = OutputParser(vocabulary, [], True, tools=TOOLS)
        for token in vocabulary.encode([full(reasoning + rest)])[0]:
            parser.push(token)
        parser.finish(cut_off=False)
        assert parser.reasoning_tokens == len(vocabulary.encode([full(reasoning)])[0])


def test_a_stop_string_ends_the_text_and_never_a_value(vocabulary):
    assert parse(vocabulary, f"{READ} but {READ}", stops=["a", "u"])[1:3] == (" b", [READ_A])


def test_only_real_tags_make_a_call_and_only_if_there_are_tools(vocabulary):
    assert parse(vocabulary, vocabulary.encode_plain([full(READ)])[0]) == ("", full(READ), [], 0)
    assert parse(vocabulary, READ, tools=()) == ("", full(READ), [], 0)


def test_tags_may_be_special_tokens(tokenizer):
    special = type(tokenizer).from_str(
        tokenizer.to_str().replace('"special":false', '"special":true')
    )
    vocabulary = Vocabulary(special)
    assert vocabulary.control["<tool_call>"] in vocabulary.special
    parsed = parse(vocabulary, f"why</think><k>{READ}", thinking=True)
    assert parsed == ("why", full("<k>"), [READ_A], 0)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *((TEXT, text, text) for text in ("007", "true", '"q"', '{"name": "x"}', "5", "null")),
        ({"type": "integer"}, "5", 5),
        ({"type": "integer"}, "five", "five"),
        ({"type": "boolean"}, " true\n", True),
        ({"type": "array"}, '["a"]', ["a"]),
        *(({"type": "number"}, text, text) for text in ("NaN", "1e999", '["\\ud800"]', "[" * 5000)),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "5", "5"),
        ({"anyOf": [TEXT, {"type": "number"}]}, "5", 5),
        ({"oneOf": [TEXT, {"type": "number"}]}, " 5", " 5"),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}]}, "5", "5"),
        ({"$ref": "#/$defs/cycle"}, "5", "5"),
        ({"$ref": "#/$defs/cycle/anyOf/1"}, "5", "5"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": "true"}, "true", "true"),
        *(
            (schema, "5", 5)
            for schema in ({}, True, {"$ref": "#/nowhere"}, {"type": {}}, {"anyOf": 3})
        ),
        ({}, '"q"', '"q"'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_schema_decides_an_arguments_type(schema, text, value):
    shared_parts = {"$defs": {"a/b": TEXT, "cycle": {"anyOf": [{"$ref": "#/$defs/cycle"}, TEXT]}}}
    declared = {"properties": {"x": schema}}
    for parameters in (declared, {"anyOf": [declared]}, {"additionalProperties": schema}):
        argument = read_argument(parameters | shared_parts, "x", text)
        assert (argument, type(argument)) == (value, type(value))


def test_reasoning_that_speaks_of_the_tag_does_not_hold_back_the_answer(vocabulary):
    parser = OutputParser(vocabulary, ["END"], thinking=True, tools=TOOLS)
    reasoning, answer = vocabulary.encode([full("the <c> tag</think>"), "ok END"])
    for token in reasoning + answer:
        parser.push(token)
    assert (*parser.take(), parser.stop_string) == (full("the <c> tag"), "ok ", "END")
    assert parser.reasoning_tokens == len(reasoning)


def texts(*fragments):
    return st.lists(st.text(max_size=4) | st.sampled_from(fragments), max_size=6).map("".join)


def calls_with(strings):
    scalars = (
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats(allow_nan=False, allow_infinity=False)
        | strings
    )
    values = st.recursive(
        scalars, lambda inner: st.lists(inner) | st.dictionaries(strings, inner), max_leaves=4
    )
    return st.lists(
        st.dictionaries(st.from_regex(r"[a-z_-]{1,5}", fullmatch=True), values, max_size=3),
        max_size=3,
    )


def tool_for(call):
    """A tool whose schema declares only the call's string arguments."""
    strings = {key: TEXT for key, value in call.arguments.items() if isinstance(value, str)}
    return Tool(call.name, "", {"properties": strings})


@pytest.mark.parametrize("real", [False, True], ids=["ours", "GLM-5.2"])
@pytest.mark.parametrize("as_tokens", [False, True], ids=["tags as text", "tags as tokens"])
def test_rendering_a_call_and_parsing_it_gives_the_call_back(vocabulary, real, as_tokens):
    template = read_template(shared("glm5/GLM-5.2") if real else Path(SCRIPTED), vocabulary)
    # As tokens, a value that has </arg_key> may look exactly like other arguments, and no parser
    # could tell the two apart.
    tags = [tag for tag in TAGS if not (as_tokens and tag == "</arg_key>")]

    @settings(max_examples=50)
    @given(calls_with(texts(*tags, "5", "null", "<sop>")), texts("a"))
    def check(all_arguments, reasoning):
        calls = [Call(f"f{number}", arguments) for number, arguments in enumerate(all_arguments)]
        tools = [tool_for(call) for call in calls]
        user = Message("user", ["Hi"])
        prompt = template.encode(**Conversation([user], tools).variables())
        turn = Conversation([user, Message("assistant", ["So"], reasoning, calls)], tools)
        output = template.encode(**turn.variables(), add_generation_prompt=False)[len(prompt) :]
        if as_tokens:
            [output] = vocabulary.encode([vocabulary.decode(output)])
        expected = [(call.name, call.arguments) for call in calls]
        parsed = parse(vocabulary, output, thinking=True, tools=tools)
        assert repr(parsed) == repr((reasoning, "So", expected, 0))

    check()


@settings(max_examples=200)
@given(
    output=st.lists(
        st.sampled_from(
            [*SHORT, "</think>", READ, "<c>ls</c>", "read", "path", " ", "改𠮷", "EN", "D"]
        )
    ),
    thinking=st.booleans(),
    cut_off=st.booleans(),
    choice=st.randoms(use_true_random=False),
)
def test_the_result_does_not_depend_on_how_the_stream_is_split(
    vocabulary, output, thinking, cut_off, choice
):
    """Neither on where the deltas end, nor on where the tokens of its text do."""
    whole = parse(vocabulary, "".join(output), thinking, cut_off, stops=["END"])
    parser = OutputParser(vocabulary, ["END"], thinking, tools=TOOLS)
    deltas = []
    pieces = []
    for fragment in output:
        # A fragment with no tag is tokenized one character at a time.
        pieces += [full(fragment)] if "<" in fragment else list(fragment)
    for token in itertools.chain.from_iterable(vocabulary.encode(pieces)):
        parser.push(token)
        if choice.random() < 0.4:
            deltas.append(parser.take())
    parser.finish(cut_off)
    reasoning, text = map("".join, zip(*deltas, parser.take(), strict=True))
    assert (reasoning, text, [(call.name, call.arguments) for call in parser.calls]) == whole[:3]
    (reasoning + text).encode()  # No mark is left in it.
