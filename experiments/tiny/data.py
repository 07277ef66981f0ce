"""The bundled model's tokenizer, and its transcripts as batches."""

import functools
import random
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import grain
import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from experiments.random_checkpoint import ROLES, TAGS
from experiments.tiny.transcripts import GAP, Conversation, conversation
from glm_jax.checkpoint.files import BUNDLED
from serving.text.template import ChatTemplate
from serving.text.vocabulary import Vocabulary

TEMPLATE = Path(BUNDLED, "chat_template.jinja")


class Examples(NamedTuple):
    """Each is [transcripts, length]."""

    tokens: np.ndarray
    positions: np.ndarray
    spoken: np.ndarray  # Whether the model writes this token. Only those are learned.


def make_tokenizer(size: int) -> Tokenizer:
    """Bytes, the transcripts' commonest words, and GLM's control tokens. Any other word is spelled in bytes."""

    def with_words(words: list[str]) -> Tokenizer:
        pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
        tokenizer = Tokenizer(
            models.BPE({piece: i for i, piece in enumerate(pieces)}, [], ignore_merges=True)
        )
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(ROLES)
        tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
        return tokenizer

    bytes_only = with_words([])
    counts = Counter[str]()
    transcripts = Transcripts(bytes_only)
    for seed in range(1000):
        text = transcripts.vocabulary.decode(
            transcripts.encode(conversation(f"vocabulary {seed}", 384))
        ).replace(GAP, "")
        for part in transcripts.vocabulary.control_pattern.split(text)[::2]:
            counts.update(word for word, _ in bytes_only.pre_tokenizer.pre_tokenize_str(part))
    words = [word for word, _ in counts.most_common() if len(word) > 1 and not word[-1].isdigit()]
    return with_words(words[: size - bytes_only.get_vocab_size()])


class Transcripts:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.vocabulary = Vocabulary(tokenizer)
        self.template = ChatTemplate(TEMPLATE.read_text(), self.vocabulary)
        ((self.gap,),) = self.vocabulary.encode_plain([GAP])

    def encode(self, talk: Conversation) -> list[int]:
        messages = [
            *talk.messages,
            {"role": "user", "content": ""},
        ]  # The next role is what ends a turn.
        return self.template.encode(
            messages, tools=talk.tools, clear_thinking=False, add_generation_prompt=False
        )

    def example(self, step: int, length: int, context: int, sums: float = 1) -> Examples:
        """One transcript, cut or padded to `length`, and often spread over up to `context` positions."""
        seed = f"training {length} {step}"
        control = self.vocabulary.control
        roles = {control[role] for role in ROLES}
        draw = random.Random(seed)
        tokens = list[int]()
        spoken = []
        gaps = []
        speaking = False
        for token in self.encode(conversation(seed, length, sums)):
            if token in (self.gap, control["<|user|>"]):
                gaps.append(len(tokens) + (token != self.gap))
            if token != self.gap:
                # The prompt has the opening <think>, and with thinking off the closing one too.
                opens = token == control["<think>"] or (
                    token == control["</think>"] and tokens[-1] == token - 1
                )
                spoken.append(speaking and not opens)
                tokens.append(token)
            speaking = token == control["<|assistant|>"] or (speaking and token not in roles)
        steps = np.ones(length, np.int32)
        if (gaps := [gap for gap in gaps[1:] if gap < length]) and draw.random() < 0.6:
            for gap in draw.choices(gaps, k=3):
                steps[gap] += int((context - length) / 3 * draw.random() ** 1.5)
        padded = (np.array((row + [0] * length)[:length], np.int32) for row in (tokens, spoken))
        return Examples(next(padded), np.cumsum(steps, dtype=np.int32) - 1, next(padded))

    def batches(
        self, steps: int, size: int, length: int, context: int, sums: float
    ) -> grain.MapDataset[Examples]:
        """A batch depends only on its number, so a resumed run sees what an unbroken one would have."""
        example = functools.partial(self.example, length=length, context=context, sums=sums)
        return grain.MapDataset.range(steps * size).map(example).batch(size)
