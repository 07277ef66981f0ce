"""A pool of prompts for the bundled model, each with its right answer."""

import json
import random
from dataclasses import dataclass

from experiments.client import Client, concurrently
from experiments.tiny.transcripts import Dialogue
from serving.text.conversation import Json

MAX_TOKENS = 96
# A question is kept only if each token of its answer leads the next best by this much, in nats.
# That is far beyond float32's rounding, so batches, drafts and pauses cannot change the answer.
MIN_MARGIN = 0.05
WEATHER = {"name": "get_weather", "parameters": {"properties": {"city": {"type": "string"}}}}
# Each task of `Dialogue`, with its size and how often it is drawn. Every answer depends on the
# prompt.
TASKS = {("repeat", 4): 45, ("look_up", 12): 25, ("copy", 8): 25, ("weather", 0): 5}
LONG_TASK = ("copy", 64)  # It outgrows its pages, which leads to preemptions.
LONG_EVERY = 25


@dataclass(frozen=True)
class Answer:
    """What a conversation API says."""

    reasoning: str
    text: str
    calls: list[tuple[str, Json]]
    num_prompt_tokens: int
    num_tokens: int


@dataclass(frozen=True)
class Question:
    text: str
    tools: list[Json]
    thinks: bool
    stop: list[str]
    answer: Answer
    # For /v1/completions.
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]

    @property
    def is_long(self) -> bool:
        return len(self.token_ids) > MAX_TOKENS // 3


def make_questions(client: Client, count: int) -> list[Question]:
    """Asks each under a salt of its own, so that its answer owes nothing to any cache."""
    questions = concurrently(lambda number: _make_question(client, number), range(count), 4)
    return [question for question in questions if question]


def _make_question(client: Client, number: int) -> Question | None:
    draws = random.Random(number)
    [(task, size)] = draws.choices(list(TASKS), list(TASKS.values()))
    if (number + 1) % LONG_EVERY == 0:
        task, size = LONG_TASK
    dialogue = Dialogue(f"soak {number}", made_up_share=0.05)
    getattr(dialogue, task)(size)
    text = dialogue.messages[0]["content"].replace("\0", "")
    tools = [WEATHER] if task == "weather" else []
    thinks = draws.random() < 0.15
    # The stop string ends a file after its first line's name.
    stop = [" = "] if (task, size) == ("copy", 8) and draws.random() < 0.5 else []

    body = {
        "messages": [{"role": "user", "content": text}],
        "tools": [{"type": "function", "function": tool} for tool in tools],
        "enable_thinking": thinks,
        "stop": stop,
        "max_tokens": MAX_TOKENS,
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": 2,
        "return_token_ids": True,
        "cache_salt": f"answer {number}",
    }
    [choice] = (
        client.http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]
    )
    scores = choice["logprobs"]["content"]
    for score in scores:
        best, runner_up = score["top_logprobs"]
        if best["logprob"] - runner_up["logprob"] < MIN_MARGIN:
            return None
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls", [])]
    answer = Answer(
        reasoning=message["reasoning_content"] or "",
        text=message["content"] or "",
        calls=[(function["name"], json.loads(function["arguments"])) for function in functions],
        num_prompt_tokens=len(choice["prompt_token_ids"]),
        num_tokens=len(scores),
    )
    return Question(
        text=text,
        tools=tools,
        thinks=thinks,
        stop=stop,
        answer=answer,
        prompt_ids=choice["prompt_token_ids"],
        token_ids=choice["token_ids"],
        logprobs=[score["logprob"] for score in scores],
    )
