"""Splits a model's output into reasoning, answer and tool calls, and ends the answer at a stop string."""

import itertools
from collections.abc import Sequence

from serving.text.calls import (
    CLOSE,
    END_KEY,
    END_THINKING,
    END_VALUE,
    KEY,
    MARKS,
    OPEN,
    VALUE,
    Span,
    ends_turn,
    find_calls,
    spell,
)
from serving.text.conversation import Call, Tool
from serving.text.detokenizer import Detokenizer
from serving.text.stops import StopStrings
from serving.text.vocabulary import Vocabulary


def opens_reasoning(vocabulary: Vocabulary, prompt: Sequence[int]) -> bool:
    """Only the prompt can tell: some templates ignore the request's wish not to think."""
    last = next((token for token in reversed(prompt) if vocabulary.to_bytes(token).strip()), None)
    return last is not None and last == vocabulary.control.get("<think>")


class OutputParser:
    """Takes one token at a time, so that streamed and whole replies are the same.

    Reasoning and the answer come out as they arrive. If there are tools, everything from the first <tool_call> on is
    held until `finish`: a client runs a call as soon as it has it, whatever happens to the generation afterwards.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str],
        thinking: bool,
        skip_special_tokens: bool = True,
        tools: Sequence[Tool] = (),
    ) -> None:
        self._detokenizer = Detokenizer(vocabulary, skip_special_tokens)
        self._stops = StopStrings(stops)
        self._thinking = thinking
        self._end_of_thinking = vocabulary.control.get("</think>")
        self._tools = {tool.name: tool for tool in tools}
        self._marks = {vocabulary.control.get(tag): mark for tag, mark in MARKS.items() if tools}
        self._control_tokens = set(vocabulary.control.values())
        self._held: list[str] = []  # A piece for each token.
        self._may_hold_a_call = False
        self._reasoning: list[str] = []
        self._reasoning_taken = 0
        self._answer = ""
        self.calls: list[Call] = []
        self.reasoning_tokens = self.malformed_calls = 0

    @property
    def offset(self) -> int:
        """Where the next token's text starts."""
        return self._detokenizer.length

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched

    def push(self, token: int) -> None:
        mark = self._marks.get(token)
        if mark == OPEN and not self._held:
            self._write(self._detokenizer.flush())
        if self._held and mark in (END_KEY, VALUE, CLOSE):
            self._may_hold_a_call = True
        if self._thinking and mark == END_THINKING and self._held and not self._may_hold_a_call:
            # The reasoning only spoke of the tag, so the answer need not wait.
            self.reasoning_tokens += len(self._held)
            self._write(spell("".join(self._held)))
            self._held.clear()
        if self._held or mark == OPEN:
            piece = (
                self._detokenizer.flush() + mark
                if mark
                else self._detokenizer.push(token, keep_special=True)
            )
            self._held.append(piece)
            return
        self.reasoning_tokens += self._thinking
        if self._thinking and token == self._end_of_thinking:
            self._write(self._detokenizer.flush())
            self._thinking = False
        else:
            self._write(self._detokenizer.push(token, keep_special=bool(mark)))

    def finish(self, cut_off: bool, stop_token: int | None = None) -> None:
        turn_ended = not cut_off and (stop_token is None or self._ends_turn(stop_token))
        rest = "".join(self._held) + self._detokenizer.flush()
        if self._thinking:
            rest = self._after_reasoning(rest, turn_ended)
        self._release(rest, cut_off, turn_ended)
        if self._thinking and not cut_off:
            # The model ended its turn with no `</think>`, so that was its answer. It has gone out as reasoning.
            self._thinking = False
            self._write("".join(self._reasoning))
        self._answer += self._stops.flush()

    def take(self) -> tuple[str, str]:
        """The reasoning and the answer that are new since the last call."""
        new = "".join(self._reasoning[self._reasoning_taken :]), self._answer
        self._reasoning_taken = len(self._reasoning)
        self._answer = ""
        return new

    def _ends_turn(self, stop_token: int) -> bool:
        """A request may name any stop token, even one that comes in the middle of a call."""
        return stop_token in self._control_tokens and self._marks.get(stop_token) not in (
            KEY,
            END_KEY,
            VALUE,
            END_VALUE,
        )

    def _after_reasoning(self, held: str, turn_ended: bool) -> str:
        """A call ends the reasoning, unless a `</think>` that is in no call's value shows that it was only a draft.

        Calls that only `</think>` and the end of the turn follow were no drafts.
        """
        spans = list(find_calls(held, self._tools, turn_ended))
        edges = [
            0,
            *(edge for span in spans if span.call for edge in (span.start, span.end)),
            len(held),
        ]
        ends = (held.find(END_THINKING, start, stop) for start, stop in itertools.batched(edges, 2))
        end = next((end for end in ends if end >= 0), None)
        if end is not None and turn_ended and ends_turn(held[end:]):
            start = _start_of_last_calls(held, spans, end)
            reasoning = held[:start]
            rest = held[start:end]
        elif end is not None:
            reasoning = held[:end]
            rest = held[end + 1 :]
        elif spans:
            reasoning = held[: spans[0].start]
            rest = held[spans[0].start :]
        else:
            reasoning = held
            rest = ""
        self._write(spell(reasoning))
        self._thinking = end is None and not spans
        self.reasoning_tokens += sum(
            at <= len(held) - len(rest) for at in itertools.accumulate(map(len, self._held))
        )
        return rest

    def _release(self, held: str, cut_off: bool, turn_ended: bool) -> None:
        """A malformed call is text. A generation that was cut off has no calls, and its text ends before the first."""
        position = 0
        for span in find_calls(held, self._tools, turn_ended):
            if span.call or cut_off:
                between = held[position : span.start]
                self._write(spell(between) if between.strip() else "")
                if cut_off or self.stop_string:
                    return
                position = span.end
            if span.call:
                self.calls.append(span.call)
            else:
                self.malformed_calls += 1
        if not self.calls or not ends_turn(held[position:]):
            self._write(spell(held[position:]))

    def _write(self, text: str) -> None:
        if self._thinking:
            self._reasoning.append(text)
        else:
            self._answer += self._stops.push(text)


def _start_of_last_calls(text: str, spans: Sequence[Span], end: int) -> int:
    """Where the calls start that run up to `end` with no text between them."""
    for span in reversed(spans):
        if not span.call or text[span.end : end].strip():
            break
        end = span.start
    return end
