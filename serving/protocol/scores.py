"""A prompt's log-probabilities on their way from prefill to the caller.

They can be a million numbers. As Python objects or as one JSON text they would hold up every stream on both workers
for seconds, so they travel packed, in blocks that are each quick to unpack.
"""

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from serving.protocol.sampling import Token

BLOCK_TOKENS = 512
PAIR = struct.Struct(
    "<if"
)  # A token's id and its log-probability, which the device computed in float32.


@dataclass(frozen=True)
class ScoreBlock:
    alternatives: int
    pairs: bytes  # For each token its own pair, and then those of its alternatives.

    def unpack(self) -> list[Token]:
        tokens = itertools.batched(PAIR.iter_unpack(self.pairs), 1 + self.alternatives)
        return [Token(id, logprob, top=tuple(top)) for (id, logprob), *top in tokens]


def pack_scores(tokens: Sequence[Token]) -> list[ScoreBlock]:
    blocks = []
    for block in itertools.batched(tokens, BLOCK_TOKENS):
        pairs = (pair for token in block for pair in ((token.id, token.logprob), *token.top))
        blocks.append(ScoreBlock(len(block[0].top), b"".join(itertools.starmap(PAIR.pack, pairs))))
    return blocks
