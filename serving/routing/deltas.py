"""Turns a decode worker's tokens into deltas: text, reasoning, tool calls and usage."""

import asyncio
from collections.abc import Sequence

from serving.protocol.messages import EngineOutput
from serving.protocol.sampling import Token
from serving.protocol.scores import ScoreBlock
from serving.routing.job import Delta, Finish, Job, ScoredToken, Usage
from serving.text.conversation import Call
from serving.text.parser import OutputParser
from serving.text.vocabulary import Vocabulary

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class DeltaBuilder:
    """Reads the outputs of one try of a job."""

    def __init__(self, job: Job, vocabulary: Vocabulary) -> None:
        self._job = job
        self._parser = OutputParser(
            vocabulary,
            job.stop_strings,
            job.starts_in_reasoning,
            job.skip_special_tokens,
            job.tools,
        )
        self._num_tokens = 0
        self._num_accepted = 0
        self._num_rejected = 0
        self._owes_prompt_scores = job.scores_prompt

    @property
    def num_malformed_calls(self) -> int:
        return self._parser.malformed_calls

    async def build(self, outputs: Sequence[EngineOutput]) -> Delta:
        """Makes one delta of a batch of outputs. Tokens after a stop string are dropped."""
        prompt_scores: list[ScoredToken] = []
        if self._owes_prompt_scores:
            self._owes_prompt_scores = False
            prompt_scores = await _unpack_prompt_scores(self._job.prompt[0], outputs[0].prompt)

        tokens: list[ScoredToken] = []
        finish = None
        for output in outputs:
            tokens += self._parse(output)
            finish = self._finish(output)
            if finish:
                break

        reasoning, text = self._parser.take()
        return Delta(
            reasoning=reasoning if self._job.show_reasoning else "",
            text=text,
            tokens=tokens,
            prompt_scores=prompt_scores,
            usage=self._usage(outputs[-1].cached_tokens),
            finish=finish,
            calls=self._calls() if finish else (),
        )

    def _parse(self, output: EngineOutput) -> list[ScoredToken]:
        """Returns the output's tokens, up to the one that completes a stop string."""
        parser = self._parser
        tokens = []
        for number, token in enumerate(output.tokens, 1):
            tokens.append(_scored(token, parser.offset))
            is_stop_token = output.finish == "stop" and number == len(output.tokens)
            if not is_stop_token:  # A stop token counts, but it has no text.
                parser.push(token.id)
            if parser.stop_string:
                break
        self._num_tokens += len(tokens)
        self._num_accepted += min(output.accepted, len(tokens))
        self._num_rejected += output.rejected
        return tokens

    def _finish(self, output: EngineOutput) -> Finish | None:
        stop_token = output.tokens[-1].id if output.finish == "stop" else None
        if output.finish:
            self._parser.finish(cut_off=output.finish == "length", stop_token=stop_token)
        if self._parser.stop_string:
            return Finish("stop", self._parser.stop_string)
        if output.finish:
            return Finish(output.finish, stop_token)
        return None

    def _calls(self) -> Sequence[Call]:
        calls = self._parser.calls
        return calls if self._job.parallel_calls else calls[:1]

    def _usage(self, cached_tokens: int) -> Usage:
        return Usage(
            prompt_tokens=len(self._job.prompt),
            cached_tokens=cached_tokens,
            completion_tokens=self._num_tokens,
            reasoning_tokens=self._parser.reasoning_tokens,
            accepted_drafts=self._num_accepted,
            rejected_drafts=self._num_rejected,
        )


async def _unpack_prompt_scores(first_id: int, blocks: Sequence[ScoreBlock]) -> list[ScoredToken]:
    scores = [ScoredToken(first_id)]  # The first token follows nothing, so it has no score.
    for block in blocks:
        scores += [_scored(token) for token in block.unpack()]
        await asyncio.sleep(0)  # Lets other streams run between two blocks.
    return scores


def _scored(token: Token, offset: int = 0) -> ScoredToken:
    top = [(token_id, max(LOWEST_LOGPROB, logprob)) for token_id, logprob in token.top]
    return ScoredToken(token.id, max(LOWEST_LOGPROB, token.logprob), top, offset)
