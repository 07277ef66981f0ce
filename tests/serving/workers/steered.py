"""Requests with every constraint and penalty, for tests that must get the same tokens each time."""

from tests.models import random_prompt
from tests.serving.workers.harness import together

SCHEMA = {
    "type": "object",
    "properties": {"é": {"type": "string", "maxLength": 30}, "n": {"enum": [1, None, "two"]}},
    "required": ["é", "n"],
    "additionalProperties": False,
}
PENALTIES = {"presence_penalty": 0.4, "frequency_penalty": 0.7, "repetition_penalty": 1.3}
SAMPLED = {"temperature": 1, "top_p": 0.9, "top_k": 50, "ignore_eos": False}
OPTIONS = [
    PENALTIES,
    # It repeats itself, so that a step often has one token several times.
    SAMPLED | {"frequency_penalty": 0.2, "logit_bias": {"7": 14, "8": 13}, "min_p": 0.05},
    SAMPLED | {"logit_bias": {"367": 100}, "min_tokens": 21},  # That is an EOS token.
    SAMPLED | {"regex": r"[^\n]{60,90}\n"},
    SAMPLED | {"json_schema": SCHEMA},
    SAMPLED | PENALTIES | {"regex": r"(.{5}, )+", "ignore_eos": True},
    SAMPLED,
]
MAX_TOKENS = 40


def ask(client, index):
    response = client.complete(random_prompt(index, 20), MAX_TOKENS, seed=index, **OPTIONS[index])
    assert response.status_code == 200, response.text
    return response.json()


def tokens_of(reply):
    return reply["choices"][0]["token_ids"]


def all_tokens(client):
    replies = together(lambda index: ask(client, index), range(len(OPTIONS)))
    return [tokens_of(reply) for reply in replies]
