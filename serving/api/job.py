"""The internal request and its events. Each public API is an adapter over these."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from serving.generate import SamplingParams
from serving.text.conversation import Call, Tool


@dataclass(frozen=True)
class Job:
    id: str  # For the logs of the gateway and the workers.
    key: str  # The caller's API key. Callers share cached pages only under the same one.
    prompt: list[int]
    sampling: SamplingParams  # `max_new_tokens` may exceed the room left in the context.
    session: str = ""  # The name that the caller gives its conversation.
    cache_salt: str = ""  # Parts the cache within the key.
    stops: Sequence[str] = ()
    thinking: bool = False  # The output starts inside reasoning.
    show_reasoning: bool = True  # Else the deltas have none, though it counts in the usage.
    tools: Sequence[Tool] = ()
    parallel_calls: bool = True  # Else only the first call counts.
    skip_special_tokens: bool = True
    top_logprobs: int | None = (
        None  # Alternatives for each token; None for no log-probabilities at all.
    )
    score_prompt: bool = False
    # When the caller gets a delta: at the end, whenever there is new text, or at every token. Until it has had one,
    # the job can be run again unseen.
    delivery: Literal["whole", "text", "tokens"] = "whole"

    @property
    def worker_salt(self) -> str:
        """What the workers get as `cache_salt`. They can flush all the salts of one namespace."""
        return f"{cache_namespace(self.key)}/{_digest(self.cache_salt)}"


def cache_namespace(key: str) -> str:
    return _digest(key)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()
    offset: int = 0  # Characters of output before this token's.


@dataclass(frozen=True)
class Finish:
    reason: Literal["stop", "length"]
    matched: int | str | None = None  # The stop token or the stop string.


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    accepted_drafts: int
    rejected_drafts: int


@dataclass(frozen=True)
class Delta:
    """What is new in a job's output. The text may lag behind the tokens, until the last delta."""

    reasoning: str
    text: str
    tokens: Sequence[Token]
    prompt_scores: Sequence[Token]  # In the first delta, if the job asks for them.
    usage: Usage  # So far.
    finish: Finish | None  # In the last delta.
    calls: Sequence[Call] = ()  # In the last delta.


def join(deltas: Iterable[Delta]) -> Delta:
    """Several deltas as one. A whole reply is its stream in one delta."""
    parts = list(deltas)
    return replace(
        parts[-1],
        reasoning="".join(part.reasoning for part in parts),
        text="".join(part.text for part in parts),
        tokens=[token for part in parts for token in part.tokens],
        prompt_scores=parts[0].prompt_scores,
    )
