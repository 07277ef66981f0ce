import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from glm_jax.errors import SetupError
from serving.text.detokenizer import Detokenizer
from serving.text.parser import OutputParser, opens_reasoning
from serving.text.stops import StopStrings
from serving.text.vocabulary import Vocabulary


@given(tokens=st.lists(st.integers(0, 400)), skip=st.booleans())
def test_pieces_join_to_what_the_tokenizer_decodes(tokenizer, vocabulary, tokens, skip):
    detokenizer = Detokenizer(vocabulary, skip)
    text = "".join(map(detokenizer.push, tokens)) + detokenizer.flush()
    assert text == tokenizer.decode(tokens, skip_special_tokens=skip)


@pytest.mark.parametrize("text", ["改 a𠮷 👩‍💻 삼", "\ufffd" * 5000], ids=["split", "replacement"])
def test_each_character_comes_out_with_its_last_byte(vocabulary, text):
    detokenizer = Detokenizer(vocabulary, True)
    [tokens] = vocabulary.encode([text])
    pieces = [detokenizer.push(token) for token in tokens]
    assert [piece for piece in pieces if piece] == list(text)


def test_every_token_has_its_own_name(vocabulary):
    assert len({vocabulary.name(token) for token in range(384)}) == 384


def test_another_kind_of_tokenizer_is_refused():
    with pytest.raises(SetupError, match="byte-level"):
        Vocabulary(Tokenizer(models.BPE()))


@settings(max_examples=300)
@given(
    st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3)
)
def test_text_ends_before_the_first_stop_however_it_is_split(pieces, stops):
    text = "".join(pieces)
    cutter = StopStrings(stops)
    ends = [
        (end, end - len(stop))
        for end in range(len(text) + 1)
        for stop in stops
        if text[:end].endswith(stop)
    ]
    end, start = min(ends, default=(len(text), len(text)))
    assert "".join(map(cutter.push, pieces)) + cutter.flush() == text[:start]
    assert cutter.matched == (text[start:end] or None)


def test_only_what_may_become_a_stop_is_held():
    cutter = StopStrings(["END", ""])
    assert [cutter.push(piece) for piece in ("a EE", "N", "T")] == ["a E", "", "ENT"]


@pytest.mark.parametrize(
    ("output", "cut_off", "expected"),
    [
        ("why</think>so", False, ("why", "so")),
        ("a</think>b</think>c", False, ("a", "b</think>c")),
        ("It is 4.", False, ("It is 4.", "It is 4.")),
        ("It is", True, ("It is", "")),
        ("say END</think>ok END more", False, ("say END", "ok ")),
        ("</think>the EN", True, ("", "the EN")),
    ],
)
def test_reasoning_is_split_from_the_answer(vocabulary, output, cut_off, expected):
    parser = OutputParser(vocabulary, ["END"], thinking=True)
    for token in vocabulary.encode([output])[0]:
        parser.push(token)
    parser.finish(cut_off)
    assert (parser.take(), parser.take()) == (expected, ("", ""))


def test_the_end_of_the_prompt_says_whether_output_is_reasoning(vocabulary):
    prompts = vocabulary.encode(["a<think>", "a<think>\n", "<think></think>", "<think>a", ""])
    prompts += vocabulary.encode_plain(["<think>"])
    opens = [opens_reasoning(vocabulary, prompt) for prompt in prompts]
    assert opens == [True, True, False, False, False, False]
