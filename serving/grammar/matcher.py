"""Follows one request's output through its constraint, and says which tokens may come next.

    reasoning ── </think> ──▶ the answer, by the grammar ── EOS ──▶ free

A mask has a bit for each token, the lowest first. A mask with no bit set says that llguidance has
given up on the grammar.
"""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import llguidance.numpy
import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from serving.grammar.limits import PARSER_LIMITS
from serving.protocol.sampling import Constraint

CACHED_GRAMMARS = 32

type Mask = np.ndarray  # [tokens / 8] uint8


class ConstraintError(Exception):
    """A constraint that cannot be followed. The message names the cause."""


class Boundaries(NamedTuple):
    """The tokens that end the reasoning and the answer."""

    end_of_thinking: int | None
    eos: frozenset[int]
    only_end_of_thinking: Mask
    all_but_eos: Mask


class Lookahead(NamedTuple):
    """The masks for the next token and for the token after each draft, as far as they matter."""

    reasoning: list[Mask | None]  # These come first. None allows any token.
    # The drafts that belong to the answer, or None if the grammar has no say in this step.
    answer_drafts: list[int] | None


class _Answer(NamedTuple):
    """A grammar's part in one step."""

    masks: list[Mask | None]  # Of its request, which its own are added to.
    grammar: LLMatcher
    first_row: int  # Among all grammars' masks.
    drafts: list[int]


class Matcher:
    def __init__(
        self, constraint: Constraint, grammar: LLMatcher | None, boundaries: Boundaries
    ) -> None:
        self.grammar = grammar  # None if the answer is free, or has ended.
        self._boundaries = boundaries
        self._budget = constraint.thinking_budget
        self._is_reasoning = constraint.starts_in_reasoning
        self._num_reasoning_tokens = 0

    @property
    def is_free(self) -> bool:
        """Whether any token may follow, from here on."""
        has_budget = self._is_reasoning and self._budget is not None
        return self.grammar is None and not has_budget

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self._is_reasoning:
                self._num_reasoning_tokens += 1
                self._is_reasoning = token != self._boundaries.end_of_thinking
            elif token in self._boundaries.eos:
                self.grammar = None
            elif self.grammar:
                self.grammar.consume_token(token)

    def look_ahead(self, drafts: Sequence[int]) -> Lookahead:
        reasoning: list[Mask | None] = []
        is_reasoning = self._is_reasoning
        while is_reasoning:
            offset = len(reasoning)
            reasoning.append(self._reasoning_mask(self._num_reasoning_tokens + offset))
            if offset == len(drafts):
                return Lookahead(reasoning, answer_drafts=None)
            is_reasoning = drafts[offset] != self._boundaries.end_of_thinking
        if self.grammar is None:
            return Lookahead(reasoning, answer_drafts=None)
        answer_drafts = []
        for draft in drafts[len(reasoning) :]:
            if draft in self._boundaries.eos:
                break
            answer_drafts.append(draft)
        return Lookahead(reasoning, answer_drafts)

    def _reasoning_mask(self, num_tokens: int) -> Mask | None:
        if self._budget is not None and num_tokens >= self._budget:
            return self._boundaries.only_end_of_thinking
        if self.grammar:
            return self._boundaries.all_but_eos  # A reply that ended here would have no answer.
        return None


class Matchers:
    """Makes the matchers for one tokenizer, and computes their masks. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, eos_tokens: Collection[int]) -> None:
        vocab_size = max(tokenizer.get_vocab().values()) + 1
        eos = sorted(token for token in eos_tokens if token < vocab_size)
        end_of_thinking = tokenizer.token_to_id("</think>")
        self._num_words = llguidance.numpy.get_bitmask_shape(1, vocab_size)[1]
        self._boundaries = Boundaries(
            end_of_thinking,
            frozenset(eos),
            only_end_of_thinking=self._mask([] if end_of_thinking is None else [end_of_thinking]),
            all_but_eos=~self._mask(eos),
        )
        self._threads = LLExecutor()
        self._compiled = functools.lru_cache(CACHED_GRAMMARS)(self._compile)

        # A checkpoint that can take no grammar still serves every other request.
        self._tokenizer: LLTokenizer | None = None
        self._obstacle = "it has no EOS token"
        if eos:
            try:
                self._tokenizer = LLTokenizer(tokenizer.to_str(), vocab_size, eos)
            except ValueError as error:
                self._obstacle = f"llguidance cannot read its tokenizer ({error})"

    def start(self, constraint: Constraint, output: Sequence[int]) -> Matcher:
        """A matcher that has read `output`. It may compile, so call it where that stalls nobody."""
        if constraint.starts_in_reasoning and self._boundaries.end_of_thinking is None:
            raise ConstraintError("this model has no </think> token to end its reasoning with")
        grammar = self._compiled(constraint.grammar).deep_copy() if constraint.grammar else None
        matcher = Matcher(constraint, grammar, self._boundaries)
        matcher.advance(output)
        if grammar and grammar.is_error():
            raise ConstraintError("the output so far does not follow the grammar")
        return matcher

    def masks(
        self, matchers: Sequence[Matcher], drafts: Sequence[Sequence[int]]
    ) -> list[list[Mask | None]]:
        """For each matcher, the masks of its next token and of the token after each of its drafts.

        A list ends early where the rest is free. After a draft that its mask refuses, the masks
        mean nothing, because no sample can equal that draft.
        """
        lookaheads = list(map(Matcher.look_ahead, matchers, drafts))
        masks = [lookahead.reasoning for lookahead in lookaheads]
        answers = []
        num_rows = 0
        for matcher, (own_masks, answer_drafts) in zip(matchers, lookaheads, strict=True):
            if matcher.grammar and answer_drafts is not None:
                answers.append(_Answer(own_masks, matcher.grammar, num_rows, answer_drafts))
                num_rows += 1 + len(answer_drafts)

        rows = self._fill(answers, num_rows)
        for answer in answers:
            own_rows = rows[answer.first_row :][: 1 + len(answer.drafts)]
            if answer.grammar.is_error():
                own_rows[:] = 0  # llguidance would allow EOS, as if the answer were complete.
            answer.masks.extend(own_rows)
        return masks

    def _fill(self, answers: Sequence[_Answer], num_rows: int) -> np.ndarray:
        """These calls use several cores, and let go of the GIL."""
        words = np.zeros((num_rows, self._num_words), np.int32)
        single = [(each.grammar, each.first_row) for each in answers if not each.drafts]
        drafted = [(each.grammar, each.first_row, each.drafts) for each in answers if each.drafts]
        if single:
            llguidance.numpy.fill_next_token_bitmask_par(self._threads, single, words)
        if drafted:
            llguidance.numpy.fill_next_token_bitmask_par_with_draft_tokens(
                self._threads, drafted, words
            )
        return words.view(np.uint8)

    def _compile(self, grammar: str) -> LLMatcher:
        if self._tokenizer is None:
            raise ConstraintError(f"this model's output cannot be constrained: {self._obstacle}")
        try:
            compiled = LLMatcher(self._tokenizer, grammar, log_level=0, limits=PARSER_LIMITS)
        except ValueError as error:
            raise ConstraintError(f"the grammar is not valid: {error}") from error
        if compiled.is_error():
            raise ConstraintError(f"the grammar is not valid: {compiled.get_error():.500}")
        return compiled

    def _mask(self, tokens: list[int]) -> Mask:
        is_allowed = np.zeros(32 * self._num_words, bool)
        is_allowed[tokens] = True
        return np.packbits(is_allowed, bitorder="little")
