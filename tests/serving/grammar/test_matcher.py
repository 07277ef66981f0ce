import random
from pathlib import Path

import numpy as np
import pytest
from llguidance import LLMatcher, LLParserLimits
from tokenizers import Tokenizer, models

from glm_jax.checkpoint.files import read_stop_tokens, read_tokenizer
from serving.grammar.build import GrammarBuilder, ToolRules
from serving.grammar.matcher import ConstraintError, Matchers
from serving.protocol.sampling import Constraint
from serving.text.conversation import Tool
from serving.text.vocabulary import Vocabulary
from tests.models import GLM5
from tests.serving.grammar.schemas import random_schema

TOKENIZER = read_tokenizer(Path(GLM5))
EOS = read_stop_tokens(Path(GLM5))
MATCHERS = Matchers(TOKENIZER, EOS)
EVERYTHING = set(range(TOKENIZER.get_vocab_size()))
A, B, X, END = map(TOKENIZER.token_to_id, ["a", "b", "x", "</think>"])
EXITS = {*TOKENIZER.get_added_tokens_decoder(), *map(TOKENIZER.token_to_id, '"]},')}
A_OR_B = LLMatcher.grammar_from_regex("a|b")


def allowed(matcher, drafts=()):
    """The tokens for the next position, and for the one after each draft."""
    (masks,) = MATCHERS.masks([matcher], [drafts])
    masks += [None] * (1 + len(drafts) - len(masks))
    return [EVERYTHING if mask is None else tokens_in(mask) & EVERYTHING for mask in masks]


def tokens_in(mask):
    return set(np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist())


def test_reasoning_is_free_but_for_its_end_and_the_grammar_begins_after_it():
    matcher = MATCHERS.start(Constraint(A_OR_B, starts_in_reasoning=True), [X])
    reasoning = EVERYTHING - EOS
    drafts = [X, END, A, min(EOS)]
    assert allowed(matcher, drafts) == [reasoning, reasoning, {A, B}, EOS, EVERYTHING]
    matcher.advance(drafts[:3])
    assert allowed(matcher) == [EOS] and not matcher.is_free
    matcher.advance([min(EOS), X])
    assert matcher.is_free


def test_the_end_of_thinking_is_forced_once_the_budget_is_spent():
    budget = Constraint(starts_in_reasoning=True, thinking_budget=3)
    matcher = MATCHERS.start(budget, [X])
    assert allowed(matcher, [X, X, END]) == [EVERYTHING, EVERYTHING, {END}, EVERYTHING]
    assert not matcher.is_free
    assert MATCHERS.start(budget, [X, END]).is_free
    no_thinking = Constraint(A_OR_B, starts_in_reasoning=True, thinking_budget=0)
    assert allowed(MATCHERS.start(no_thinking, []), [END]) == [{END}, {A, B}]


def test_a_grammar_that_llguidance_gives_up_on_allows_nothing_and_not_eos(monkeypatch):
    limits = LLParserLimits(max_lexer_states=30)
    monkeypatch.setattr("serving.grammar.matcher.PARSER_LIMITS", limits)
    matcher = MATCHERS.start(Constraint(LLMatcher.grammar_from_regex("[ab]{200}")), [])
    for _ in range(199):
        (tokens,) = allowed(matcher)
        if A not in tokens:
            break
        matcher.advance([A])
    assert tokens == set()


@pytest.mark.parametrize(
    ("matchers", "grammar", "output", "cause"),
    [
        (MATCHERS, "start: missing", [], "the grammar is not valid.*missing"),
        (MATCHERS, "{not JSON", [], "the grammar is not valid"),
        (MATCHERS, A_OR_B, [X], "does not follow the grammar"),
        (Matchers(TOKENIZER, []), A_OR_B, [], "no EOS token"),
        (Matchers(Tokenizer(models.WordLevel({"a": 0})), [0]), A_OR_B, [], "its tokenizer"),
    ],
    ids=["rule", "json", "output", "eos", "tokenizer"],
)
def test_a_constraint_that_cannot_be_followed_names_the_cause(matchers, grammar, output, cause):
    with pytest.raises(ConstraintError, match=cause):
        matchers.start(Constraint(grammar), output)


def test_a_grammar_is_compiled_once_and_each_request_has_its_own_state():
    matchers = Matchers(TOKENIZER, EOS)
    first, second = (matchers.start(Constraint(A_OR_B), output) for output in ([A], []))
    assert matchers._compiled.cache_info().misses == 1
    assert (allowed(first), allowed(second)) == ([EOS], [{A, B}])


def check_drafts_change_no_mask(constraint, rng, longest=120):
    """One matcher sees a token at a time. The other sees drafts too, of which some are wrong."""
    plain = MATCHERS.start(constraint, [])
    tokens = []
    expected = []
    while len(tokens) < longest and not plain.is_free:
        (choices,) = allowed(plain)
        # A uniform choice would hardly ever leave a string or the reasoning.
        exits = sorted(token for token in choices if token in EXITS)
        tokens.append(rng.choice(exits if exits and rng.random() < 0.3 else sorted(choices)))
        expected.append(choices)
        plain.advance(tokens[-1:])

    drafting = MATCHERS.start(constraint, [])
    position = 0
    while position < len(tokens):
        right = tokens[position:-1][: rng.randint(0, 3)]
        wrong = []
        if rng.random() < 0.7:
            near_misses = sorted(expected[position + len(right)])
            wrong = rng.choices(rng.choice([near_misses, sorted(EXITS)]), k=2)
        step = slice(position, position + len(right) + 1)
        assert allowed(drafting, right + wrong)[: len(right) + 1] == expected[step]
        drafting.advance(tokens[step])
        position = step.stop
    assert allowed(MATCHERS.start(constraint, tokens[:-1])) == expected[-1:]


@pytest.mark.parametrize("count", [20, pytest.param(1500, marks=pytest.mark.soak)])
def test_neither_drafts_nor_a_restart_change_any_mask(count):
    """So a seed gives the same tokens with any number of drafts, and after a preemption."""
    grammars = GrammarBuilder(Vocabulary(TOKENIZER))
    for seed in range(count):
        rng = random.Random(seed)
        tools = [
            Tool(name, "", random_schema(rng, is_object=True), strict=is_strict)
            for name, is_strict in [("f", True), ("find", False)]
        ]
        rules = ToolRules(tools, is_required=rng.random() < 0.5, is_single=rng.random() < 0.5)
        schema = rng.choice([None, random_schema(rng)])
        grammar = grammars.for_answer(schema, "schema", rng.choice([None, rules, rules]))
        constraint = Constraint(grammar, rng.random() < 0.3, thinking_budget=rng.randint(0, 5))
        print("seed", seed)
        check_drafts_change_no_mask(constraint, rng)
