"""A prompt's log-probabilities on their way from prefill to the caller.

They can be a million numbers. As Python objects or as one JSON text, they would stall every stream
on both workers for seconds. So they travel packed, in blocks that are each quick to unpack.
"""

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from serving.protocol.sampling import Token

BLOCK_TOKENS = 512
# A token's id and its log-probability, which the device computed in float32.
PAIR = struct.Struct("<if")


@dataclass(frozen=True)
class ScoreBlock:
    alternatives: int  # How many each token has.
    pairs: bytes  # For each token its own pair, and then those of its alternatives.

    def unpack(self) -> list[Token]:
        tokens = []
        for pairs in itertools.batched(PAIR.iter_unpack(self.pairs), 1 + self.alternatives):
            token_id, logprob = pairs[0]
            tokens.append(Token(token_id, logprob, top=pairs[1:]))
        return tokens


def pack_scores(tokens: Sequence[Token]) -> list[ScoreBlock]:
    """All the tokens must have the same number of alternatives."""
    return [_pack_block(block) for block in itertools.batched(tokens, BLOCK_TOKENS)]


def _pack_block(tokens: Sequence[Token]) -> ScoreBlock:
    pairs = []
    for token in tokens:
        pairs.append((token.id, token.logprob))
        pairs += token.top
    packed = b"".join(itertools.starmap(PAIR.pack, pairs))
    return ScoreBlock(alternatives=len(tokens[0].top), pairs=packed)
