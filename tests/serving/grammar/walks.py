"""Drives a grammar as a worker does, with random choices in place of a model."""

import functools
import json
from pathlib import Path

import jsonschema
import numpy as np
import pydantic_core
from llguidance import LLMatcher, LLTokenizer

from glm_jax.checkpoint import files
from serving.grammar.build import GrammarBuilder, ToolRules
from serving.grammar.limits import PARSER_LIMITS
from serving.protocol.sampling import Constraint
from serving.text.conversation import Tool
from serving.text.parser import OutputParser
from serving.text.vocabulary import Vocabulary
from tests.models import GLM5

VOCABULARY = Vocabulary(files.read_tokenizer(Path(GLM5)))
EOS = VOCABULARY.control["<|endoftext|>"]
TOKENIZER = LLTokenizer(VOCABULARY.tokenizer_json(), eos_token=EOS)
BUILDER = GrammarBuilder(VOCABULARY)
# Half of the choices are among these, so that strings end and spell other types.
FAVOURITES = [EOS, *VOCABULARY.control.values()]
FAVOURITES += [tokens[0] for tokens in VOCABULARY.encode_plain([*'"]}[\\ 0159.-e'])]


@functools.lru_cache(maxsize=4)
def _compiled(grammar):
    matcher = LLMatcher(TOKENIZER, grammar, log_level=0, limits=PARSER_LIMITS)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def walk(grammar, rng, max_tokens=1000):
    """The tokens before EOS, or None if it has not come in time. No mask may be empty."""
    matcher = _compiled(grammar).deep_copy()
    tokens = []
    for _ in range(max_tokens):
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error(), (matcher.get_error(), VOCABULARY.decode(tokens))
        favourites = [token for token in FAVOURITES if mask[token]]
        choices = favourites if favourites and rng.random() < 0.5 else np.flatnonzero(mask)
        token = int(rng.choice(choices))
        if token == EOS:
            return tokens
        assert matcher.consume_token(token)
        tokens.append(token)
    return None


def allows(grammar, output):
    """`output` is tokens, or text in which a tag's spelling stands for the tag."""
    tokens = VOCABULARY.encode([output])[0] if isinstance(output, str) else output
    matcher = _compiled(grammar).deep_copy()
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def parse(grammar, tokens, tools=()):
    """(text, calls)"""
    parser = OutputParser(VOCABULARY, (), False, tools=tools, constraint=Constraint(grammar))
    for token in tokens:
        parser.push(token)
    parser.finish(cut_off=False, stop_token=EOS)
    assert not parser.malformed_calls
    return parser.take()[1], parser.calls


def answer_grammar(schema):
    return BUILDER.for_answer(schema, "schema")


def call_grammar(schema):
    tool = Tool("f", parameters=schema, strict=True)
    return BUILDER.for_answer(None, "schema", ToolRules([tool], is_required=True, is_single=True))


def random_answers(schema, rng, count):
    """The texts of those walks that end. Each is checked against the schema."""
    grammar = answer_grammar(schema)
    walks = [walk(grammar, rng) for _ in range(count)]
    texts = [parse(grammar, tokens)[0] for tokens in walks if tokens is not None]
    for text in texts:
        value = json.loads(text)
        assert pydantic_core.from_json(text) == value
        _validate(value, schema)
    return texts


def random_arguments(schema, rng, count):
    """The same for a strict tool's calls, as the parser reads them."""
    grammar = call_grammar(schema)
    results = []
    for tokens in filter(None, (walk(grammar, rng) for _ in range(count))):
        text, [call] = parse(grammar, tokens, [Tool("f", parameters=schema)])
        assert (text, call.name) == ("", "f")
        _validate(call.arguments, schema)
        results.append(call.arguments)
    return results


def _validate(value, schema):
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    validator = jsonschema.validators.validator_for(schema)
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(value)
