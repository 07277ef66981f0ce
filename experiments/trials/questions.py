"""Short requests to the bundled model, each with the reply that a healthy server gives."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from experiments.client import Client
from experiments.tiny.exams import Exams
from experiments.tiny.transcripts import Dialogue

type Json = dict[str, Any]
type Ending = Literal["stop token", "stop string", "tool call"]

FILE_TOKENS = 32
EXTRA_TOKENS = 24  # How far a reply may go past the right one's end.
# Only a reply whose every token has at least this log-probability is used. Rounding depends on the
# batch, and could otherwise change a token.
SURE_LOGPROB = -0.3
SHORTEST_REPLY = {"stop token": 30, "stop string": 20, "tool call": 12}


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    finish_reason: str | None = None
    error: Json | None = None


@dataclass(frozen=True)
class Question:
    path: str
    body: Json
    prompt: list[int]
    answer: Reply
    extra_tokens: int = EXTRA_TOKENS

    def ask(self, server: Client, **options: Any) -> Reply:
        limit = {"max_tokens": len(self.answer.tokens) + self.extra_tokens}
        return _reply_of(_post(server, self.path, self.body | limit | options))

    def continued(self, num_tokens: int) -> "Question":
        """For a completion: the same, with the answer's first tokens as part of the prompt."""
        prompt = self.prompt + self.answer.tokens[:num_tokens]
        answer = replace(self.answer, tokens=self.answer.tokens[num_tokens:])
        return replace(self, body=self.body | {"prompt": prompt}, prompt=prompt, answer=answer)


def make_questions(server: Client, count: int, page_size: int) -> dict[Ending, list[Question]]:
    """`count` for each ending. Every prompt ends with a partial page."""
    exams = Exams()
    return {
        ending: list(itertools.islice(_questions(server, exams, ending, page_size), count))
        for ending in get_args(Ending.__value__)
    }


def _questions(server: Client, exams: Exams, ending: Ending, page_size: int) -> Iterator[Question]:
    for number in range(1000):
        is_chat = ending == "tool call"
        path = "/v1/chat/completions" if is_chat else "/v1/completions"
        body = _call_a_tool(number) if is_chat else _copy_a_file(exams, number, ending)
        body |= {"temperature": 0, "return_token_ids": True}
        scored = body | {"max_tokens": 4 * FILE_TOKENS, "logprobs": True if is_chat else 0}
        (event,) = _post(server, path, scored)
        (choice,) = event["choices"]
        answer = _reply_of([event])
        prompt = choice["prompt_token_ids"]
        is_usable = (
            _ending_of(choice) == ending
            and _least_logprob(choice) >= SURE_LOGPROB
            and len(answer.tokens) >= SHORTEST_REPLY[ending]
            and len(prompt) % page_size > 0
        )
        if is_usable:
            yield Question(path, body, prompt, answer)
    raise RuntimeError(f"the model is sure of too few replies that end with a {ending}")


def _copy_a_file(exams: Exams, number: int, ending: Ending) -> Json:
    exam = exams.make("copy", number, FILE_TOKENS)
    if ending == "stop token":
        return {"prompt": exam.prompt}
    last_line = exams.vocabulary.decode(exam.reply).splitlines()[-1]
    declaration, _, _ = last_line.partition("=")
    # The worker would go on, so it is the gateway that ends the reply.
    return {"prompt": exam.prompt, "stop": [declaration], "ignore_eos": True}


def _call_a_tool(number: int) -> Json:
    dialogue = Dialogue(f"held out call {number}")
    dialogue.declare("read_file")
    dialogue.read(size=3)
    tools = [{"type": "function", "function": tool} for tool in dialogue.tools]
    return {"messages": dialogue.messages[:1], "tools": tools}


def _ending_of(choice: Json) -> Ending | None:
    if choice["finish_reason"] == "tool_calls":
        return "tool call"
    if choice["finish_reason"] == "stop":
        return "stop string" if isinstance(choice["matched_stop"], str) else "stop token"
    return None


def _least_logprob(choice: Json) -> float:
    scores = choice["logprobs"]
    if "content" in scores:
        return min(token["logprob"] for token in scores["content"])
    return min(scores["token_logprobs"])


def _post(server: Client, path: str, body: Json) -> list[Json]:
    """The reply's events. One that is not streamed is a single event."""
    lines = server.http.post(path, json=body).text.split("\n")
    payloads = [line.removeprefix("data: ") for line in lines]
    return [json.loads(payload) for payload in payloads if payload.startswith("{")]


def _reply_of(events: list[Json]) -> Reply:
    reply = Reply()
    for event in events:
        reply.error = event.get("error")
        for choice in event.get("choices", ()):
            message = choice.get("message") or choice.get("delta") or {}
            reply.tokens += choice.get("token_ids", ())
            reply.calls += [call["function"] for call in message.get("tool_calls", ())]
            reply.finish_reason = choice["finish_reason"]
    return reply
