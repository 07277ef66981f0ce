"""Splits a model's output into reasoning, answer and tool calls, and applies stop strings."""

import itertools
from collections.abc import Sequence

from serving.protocol.sampling import Constraint
from serving.text.calls import (
    CLOSE,
    END_KEY,
    END_THINKING,
    END_VALUE,
    KEY,
    MARKS,
    OPEN,
    VALUE,
    CallSpan,
    ends_turn,
    find_calls,
    restore_tags,
)
from serving.text.conversation import Call, Tool
from serving.text.detokenizer import Detokenizer
from serving.text.stops import StopStrings
from serving.text.vocabulary import Vocabulary

_ARGUMENT_MARKS = (KEY, END_KEY, VALUE, END_VALUE)


def opens_reasoning(vocabulary: Vocabulary, prompt: Sequence[int]) -> bool:
    """Whether the prompt ends with `<think>`, apart from whitespace.

    The request cannot tell, because some templates ignore its wish not to think.
    """
    for token in reversed(prompt):
        if vocabulary.to_bytes(token).strip():
            return token == vocabulary.control.get("<think>")
    return False


class OutputParser:
    """Takes one token at a time, so that streamed and whole replies are the same.

    Reasoning and the answer come out as they arrive. If there are tools, everything from the first
    <tool_call> on is held until `finish`, because a client runs a call as soon as it has it,
    whatever happens to the generation afterwards.

    With a `constraint`, the reasoning ends where the worker takes it to end: at the first
    `</think>` if there is a grammar, or if the budget forced it.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str],
        thinking: bool,
        skip_special_tokens: bool = True,
        tools: Sequence[Tool] = (),
        constraint: Constraint | None = None,
        min_tokens: int = 0,
    ) -> None:
        self._has_grammar = bool(constraint and constraint.grammar)
        # It becomes None at the first `</think>`, after which the worker forces none.
        self._thinking_budget = constraint.thinking_budget if constraint else None
        self._min_tokens = min_tokens  # No stop string ends within this many tokens.
        self._num_tokens = 0
        self._detokenizer = Detokenizer(vocabulary, skip_special_tokens)
        self._stops = StopStrings(stops)
        self._thinking = thinking
        self._end_of_thinking = vocabulary.control.get("</think>")
        self._tools = {tool.name: tool for tool in tools}
        # By token. Without tools, the tags are ordinary text.
        self._marks: dict[int | None, str] = {}
        if tools:
            self._marks = {vocabulary.control.get(tag): mark for tag, mark in MARKS.items()}
        self._control_tokens = set(vocabulary.control.values())
        self._held: list[str] = []  # The text of each held token, with marks in place of tags.
        self._may_hold_a_call = False
        self._reasoning: list[str] = []
        self._reasoning_taken = 0  # How many of those pieces `take` has returned.
        self._answer = ""
        self.calls: list[Call] = []
        self.reasoning_tokens = 0
        self.malformed_calls = 0

    @property
    def offset(self) -> int:
        """Where the next token's text starts."""
        return self._detokenizer.length

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched

    @property
    def is_holding(self) -> bool:
        """Whether the latest token may belong to a tool call."""
        return bool(self._held)

    def push(self, token: int) -> None:
        self._num_tokens += 1
        mark = self._marks.get(token)
        if token == self._end_of_thinking:
            if self._thinking and self._ends_held_reasoning():
                self.reasoning_tokens += len(self._held)
                self._write(restore_tags("".join(self._held)))
                self._held.clear()
            self._thinking_budget = None

        may_call = not (self._thinking and self._has_grammar)
        if self._held:
            self._push_while_holding(token, mark)
        elif mark == OPEN and may_call:
            self._write(self._detokenizer.flush())
            self._held.append(OPEN)
        else:
            self._push_text(token, mark)

    def finish(self, cut_off: bool, stop_token: int | None = None) -> None:
        """Reads the calls in the held text, and writes out everything else."""
        turn_ended = not cut_off and (stop_token is None or self._ends_turn(stop_token))
        held = "".join(self._held) + self._detokenizer.flush()
        if self._thinking:
            held = self._release_reasoning(held, turn_ended)
        self._release_answer(held, cut_off, turn_ended)
        if self._thinking and not cut_off and not self._has_grammar:
            # The model ended its turn with no `</think>`, so what went out as reasoning was really
            # its answer. It goes out again as that.
            self._thinking = False
            self._write("".join(self._reasoning))
        self._answer += self._stops.flush()

    def take(self) -> tuple[str, str]:
        """The reasoning and the answer that are new since the last call."""
        reasoning = "".join(self._reasoning[self._reasoning_taken :])
        answer = self._answer
        self._reasoning_taken = len(self._reasoning)
        self._answer = ""
        return reasoning, answer

    def _push_text(self, token: int, mark: str | None) -> None:
        if self._thinking:
            self.reasoning_tokens += 1
            if token == self._end_of_thinking:
                self._write(self._detokenizer.flush())
                self._thinking = False
                return
        self._write(self._detokenizer.push(token, keep_special=mark is not None))

    def _push_while_holding(self, token: int, mark: str | None) -> None:
        if mark is None:
            self._held.append(self._detokenizer.push(token, keep_special=True))
            return
        if mark in (END_KEY, VALUE, CLOSE):
            self._may_hold_a_call = True
        self._held.append(self._detokenizer.flush() + mark)

    def _ends_held_reasoning(self) -> bool:
        """Whether all that is held before this `</think>` is certain to be reasoning.

        It is if it only mentioned <tool_call>, or if the budget cut it short.
        """
        budget = self._thinking_budget
        is_forced = budget is not None and self._num_tokens > budget
        return is_forced or not self._may_hold_a_call

    def _ends_turn(self, stop_token: int) -> bool:
        """A request may name any stop token, even one that comes in the middle of a call."""
        is_inside_a_call = self._marks.get(stop_token) in _ARGUMENT_MARKS
        return stop_token in self._control_tokens and not is_inside_a_call

    def _release_reasoning(self, held: str, turn_ended: bool) -> str:
        """Writes the part of `held` that is reasoning, and returns the rest.

        A call normally ends the reasoning. But if a `</think>` comes later, outside every call,
        the model was only thinking about the call, and it must not run. The exception is calls
        that are followed by nothing but `</think>` and the end of the turn: those are meant.
        """
        spans = list(find_calls(held, self._tools, turn_ended))
        think_end = _find_end_of_thinking(held, spans)
        if think_end is not None and turn_ended and ends_turn(held[think_end:]):
            calls_start = _start_of_last_calls(held, spans, think_end)
            reasoning = held[:calls_start]
            rest = held[calls_start:think_end]
        elif think_end is not None:
            reasoning = held[:think_end]
            rest = held[think_end + 1 :]
        elif spans:
            reasoning = held[: spans[0].start]
            rest = held[spans[0].start :]
        else:
            reasoning = held
            rest = ""
        self._write(restore_tags(reasoning))
        self._thinking = think_end is None and not spans

        reasoning_length = len(held) - len(rest)
        token_ends = itertools.accumulate(len(piece) for piece in self._held)
        self.reasoning_tokens += sum(1 for end in token_ends if end <= reasoning_length)
        return rest

    def _release_answer(self, held: str, cut_off: bool, turn_ended: bool) -> None:
        """Collects the calls in `held`, and writes the text around them.

        A malformed call is written as text. A generation that was cut off has no calls, and its
        text ends where the first would have begun.
        """
        position = 0
        for span in find_calls(held, self._tools, turn_ended, self._has_grammar):
            if span.call or cut_off:
                text_before = held[position : span.start]
                if text_before.strip():
                    self._write(restore_tags(text_before))
                if cut_off or self.stop_string:
                    return
                position = span.end
            if span.call:
                self.calls.append(span.call)
            else:
                self.malformed_calls += 1
        text_after = held[position:]
        if not self.calls or not ends_turn(text_after):
            self._write(restore_tags(text_after))

    def _write(self, text: str) -> None:
        if self._thinking:
            self._reasoning.append(text)
        else:
            self._answer += self._stops.push(text, may_match=self._num_tokens > self._min_tokens)


def _find_end_of_thinking(text: str, spans: Sequence[CallSpan]) -> int | None:
    """The position of the first `</think>` that is not inside a well-formed call."""
    search_start = 0
    for span in spans:
        if span.call:
            position = text.find(END_THINKING, search_start, span.start)
            if position >= 0:
                return position
            search_start = span.end
    position = text.find(END_THINKING, search_start)
    return position if position >= 0 else None


def _start_of_last_calls(text: str, spans: Sequence[CallSpan], end: int) -> int:
    """The start of the unbroken run of calls that ends at `end`. Only whitespace may part them."""
    start = end
    for span in reversed(spans):
        if not span.call or text[span.end : start].strip():
            break
        start = span.start
    return start
