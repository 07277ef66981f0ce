"""Splits a model's output into reasoning and answer, and ends the answer at a stop string."""

from collections.abc import Sequence

from serving.text.detokenizer import Detokenizer
from serving.text.stops import StopStrings
from serving.text.vocabulary import Vocabulary


def opens_reasoning(vocabulary: Vocabulary, prompt: Sequence[int]) -> bool:
    """Only the prompt can tell: some templates ignore the request's wish not to think."""
    last = next((token for token in reversed(prompt) if vocabulary.to_bytes(token).strip()), None)
    return last is not None and last == vocabulary.control.get("<think>")


class OutputParser:
    """Takes one token at a time, so that streamed and whole replies are the same."""

    def __init__(
        self, vocabulary: Vocabulary, stops: Sequence[str], thinking: bool, skip_special_tokens: bool = True
    ) -> None:
        self._detokenizer = Detokenizer(vocabulary, skip_special_tokens)
        self._stops = StopStrings(stops)
        self._thinking, self._end_of_thinking = thinking, vocabulary.control.get("</think>")
        self._reasoning: list[str] = []
        self._reasoning_taken = 0
        self._answer = ""
        self.reasoning_tokens = 0

    @property
    def offset(self) -> int:
        """Where the next token's text starts."""
        return self._detokenizer.length

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched

    def push(self, token: int) -> None:
        self.reasoning_tokens += self._thinking
        if self._thinking and token == self._end_of_thinking:
            self._write(self._detokenizer.flush())
            self._thinking = False
        else:
            self._write(self._detokenizer.push(token))

    def finish(self, cut_off: bool) -> None:
        self._write(self._detokenizer.flush())
        if self._thinking and not cut_off:
            # The model ended its turn with no `</think>`, so that was its answer. It has gone out as reasoning.
            self._thinking = False
            self._write("".join(self._reasoning))
        self._answer += self._stops.flush()

    def take(self) -> tuple[str, str]:
        """The reasoning and the answer that are new since the last call."""
        new = "".join(self._reasoning[self._reasoning_taken :]), self._answer
        self._reasoning_taken, self._answer = len(self._reasoning), ""
        return new

    def _write(self, text: str) -> None:
        if self._thinking:
            self._reasoning.append(text)
        else:
            self._answer += self._stops.push(text)
