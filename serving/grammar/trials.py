"""Asks llguidance itself about a grammar, before a worker gets it."""

import functools
import random
import re

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from serving.grammar.budget import Budget, Unsupported
from serving.grammar.limits import PARSER_LIMITS, TRIAL_LIMITS
from serving.grammar.rules import HEADER
from serving.text.vocabulary import Vocabulary

TRIAL_TOKENS = 12
_STEPS_PER_TRIAL = 300
_NO_TEXT_MATCHES = "NoExtensionBias"
_PLACE = re.compile(r"^at \d+\(\d+\): ")  # In a text that the client has not seen.


class Trials:
    """llguidance lets go of the GIL while it compiles and while it computes a mask."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._bytes = LLTokenizer("byte")
        # No text is a control token, so any of them can stand for EOS.
        eos = min(vocabulary.control.values(), default=0)
        try:
            self._tokenizer = LLTokenizer(vocabulary.tokenizer_json(), eos_token=eos)
        except ValueError:
            # The model still serves. Its workers refuse every grammar, and say why.
            self._tokenizer = self._bytes
        # Formats and common patterns come again and again. The cache holds at most 32 MB or so.
        self._walk_short = functools.lru_cache(maxsize=2048)(self._walk)

    def check_compiles(self, grammar: str) -> None:
        try:
            _compile(self._tokenizer, grammar, PARSER_LIMITS)
        except (
            Unsupported
        ) as error:  # Its parts have been checked, so only its size can be at fault.
            raise Unsupported(f"it is too large to enforce, and {error}") from None

    def has_texts(self, body: str, budget: Budget) -> bool:
        """Whether any text matches the body of a rule. Refuses one whose masks cost too much.

        A regex like `.*[a-m].{20}` is short and compiles at once, but has millions of states. That
        shows only against the whole vocabulary.
        """
        budget.spend(_STEPS_PER_TRIAL)
        walk = self._walk_short if len(body) <= 16_000 else self._walk
        return walk(body)

    def matcher(self, terminal: str, budget: Budget) -> LLMatcher:
        """For `matches`."""
        budget.spend(_STEPS_PER_TRIAL)
        return _compile(self._bytes, f"{HEADER}\nstart: T\nT: {terminal}", TRIAL_LIMITS)

    def _walk(self, body: str) -> bool:
        matcher = _compile(self._tokenizer, f"{HEADER}\nstart: {body}", TRIAL_LIMITS)
        rng = random.Random(0)
        for position in range(TRIAL_TOKENS):
            mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            if position == 0 and matcher.get_error().startswith(_NO_TEXT_MATCHES):
                return False
            if matcher.is_error():
                raise Unsupported(f"is too complex to enforce ({_cause(matcher)})")
            is_allowed = np.unpackbits(mask, bitorder="little")
            is_allowed[self._tokenizer.eos_token] = False
            allowed = np.flatnonzero(is_allowed)
            if not len(allowed):
                break
            matcher.consume_token(int(rng.choice(allowed)))
        return True


def matches(matcher: LLMatcher, text: str) -> bool:
    reader = matcher.deep_copy()
    tokens = list(text.encode())
    is_match = reader.try_consume_tokens(tokens) == len(tokens) and reader.is_accepting()
    if reader.is_error() and not reader.get_error().startswith(_NO_TEXT_MATCHES):
        raise Unsupported(f"a pattern is too complex to enforce ({_cause(reader)})")
    return is_match


def _compile(tokenizer: LLTokenizer, grammar: str, limits: LLParserLimits) -> LLMatcher:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    if matcher.is_error():
        raise Unsupported(f"does not compile ({_cause(matcher)})")
    return matcher


def _cause(matcher: LLMatcher) -> str:
    lines = matcher.get_error().splitlines()
    regex_errors = [line for line in lines if line.startswith("error: ")]
    return _PLACE.sub("", (regex_errors or lines)[0]).removeprefix("error: ")[:200]
