"""How each of the four APIs is asked a question, and whether its reply is right.

A reply is a list of events. One that is not streamed has a single event: its body.
"""

import json
import math
from abc import ABC, abstractmethod

from experiments.soak.questions import MAX_TOKENS, Answer, Question
from serving.text.conversation import Json

LOGPROB_TOLERANCE = 2e-3


class Api(ABC):
    path: str

    def body(self, question: Question, stream: bool) -> Json:
        common = {"temperature": 0, "stop": question.stop, "stream": stream}
        return common | self.own_fields(question)

    @abstractmethod
    def own_fields(self, question: Question) -> Json: ...

    @abstractmethod
    def is_right(self, question: Question, events: list[Json]) -> bool: ...


class Completions(Api):
    path = "/v1/completions"

    def own_fields(self, question: Question) -> Json:
        return {
            "prompt": question.prompt_ids,
            "max_tokens": MAX_TOKENS,
            "logprobs": 0,
            "return_token_ids": True,
        }

    def is_right(self, question: Question, events: list[Json]) -> bool:
        token_ids = []
        logprobs = []
        for event in events:
            [choice] = event["choices"]
            token_ids += choice["token_ids"]
            logprobs += choice["logprobs"]["token_logprobs"]
        if token_ids != question.token_ids or not events[-1]["choices"][0]["finish_reason"]:
            return False
        return all(
            math.isclose(found, expected, abs_tol=LOGPROB_TOLERANCE)
            for found, expected in zip(logprobs, question.logprobs, strict=True)
        )


class Conversation(Api):
    @abstractmethod
    def read(self, events: list[Json]) -> Answer: ...

    def body(self, question: Question, stream: bool) -> Json:
        return super().body(question, stream) | {"enable_thinking": question.thinks}

    def is_right(self, question: Question, events: list[Json]) -> bool:
        return self.read(events) == question.answer


class Chat(Conversation):
    path = "/v1/chat/completions"

    def own_fields(self, question: Question) -> Json:
        return {
            "messages": [{"role": "user", "content": question.text}],
            "tools": [{"type": "function", "function": tool} for tool in question.tools],
            "max_tokens": MAX_TOKENS,
            "stream_options": {"include_usage": True},
        }

    def read(self, events: list[Json]) -> Answer:
        choices = [choice for event in events for choice in event["choices"]]
        pieces = [choice.get("message") or choice["delta"] for choice in choices]
        functions = [call["function"] for piece in pieces for call in piece.get("tool_calls", [])]
        usage = events[-1]["usage"]
        return Answer(
            reasoning="".join(piece.get("reasoning_content") or "" for piece in pieces),
            text="".join(piece.get("content") or "" for piece in pieces),
            calls=[(function["name"], json.loads(function["arguments"])) for function in functions],
            num_prompt_tokens=usage["prompt_tokens"],
            num_tokens=usage["completion_tokens"],
        )


class Responses(Conversation):
    path = "/v1/responses"

    def own_fields(self, question: Question) -> Json:
        return {
            "input": question.text,
            "tools": [{"type": "function", **tool} for tool in question.tools],
            "max_output_tokens": MAX_TOKENS,
        }

    def read(self, events: list[Json]) -> Answer:
        reply = events[-1].get("response", events[-1])
        is_streamed = len(events) > 1

        def text_of(item_type: str, delta_type: str) -> str:
            if is_streamed:
                return "".join(event["delta"] for event in events if event["type"] == delta_type)
            items = [item for item in reply["output"] if item["type"] == item_type]
            return "".join(item["content"][0]["text"] for item in items)

        calls = [item for item in reply["output"] if item["type"] == "function_call"]
        return Answer(
            reasoning=text_of("reasoning", "response.reasoning_text.delta"),
            text=text_of("message", "response.output_text.delta"),
            calls=[(call["name"], json.loads(call["arguments"])) for call in calls],
            num_prompt_tokens=reply["usage"]["input_tokens"],
            num_tokens=reply["usage"]["output_tokens"],
        )


class Messages(Conversation):
    path = "/v1/messages"

    def own_fields(self, question: Question) -> Json:
        return {
            "messages": [{"role": "user", "content": question.text}],
            "tools": [
                {"name": tool["name"], "input_schema": tool["parameters"]}
                for tool in question.tools
            ],
            "max_tokens": MAX_TOKENS,
            "stop_sequences": question.stop,
        }

    def read(self, events: list[Json]) -> Answer:
        if len(events) == 1:
            blocks = events[0]["content"]
            usage = events[0]["usage"]
        else:
            blocks = _streamed_blocks(events)
            usage = events[-2]["usage"]
        return Answer(
            reasoning="".join(block.get("thinking", "") for block in blocks),
            text="".join(block.get("text", "") for block in blocks),
            calls=[(block["name"], block["input"]) for block in blocks if "input" in block],
            num_prompt_tokens=usage["input_tokens"] + usage["cache_read_input_tokens"],
            num_tokens=usage["output_tokens"],
        )


def _streamed_blocks(events: list[Json]) -> list[Json]:
    blocks: list[Json] = []
    for event in events:
        match event:
            case {"content_block": block}:
                blocks.append(dict(block))
            case {"delta": {"thinking": piece}}:
                blocks[-1]["thinking"] += piece
            case {"delta": {"text": piece}}:
                blocks[-1]["text"] += piece
            case {"delta": {"partial_json": arguments}}:  # A call comes in one piece.
                blocks[-1]["input"] = json.loads(arguments)
    return blocks


APIS = Completions(), Chat(), Responses(), Messages()
