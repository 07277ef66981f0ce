"""The bundled model's tokenizer, and its transcripts as batches."""

import functools
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import grain
import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from experiments.random_checkpoint import BOTH_ROLES, TAGS
from experiments.tiny.transcripts import GAP, Dialogue, random_dialogue
from glm_jax.checkpoint.files import BUNDLED
from serving.text.template import ChatTemplate
from serving.text.vocabulary import Vocabulary

TEMPLATE = Path(BUNDLED, "chat_template.jinja")


class Examples(NamedTuple):
    """Each is [transcripts, length]."""

    tokens: np.ndarray
    positions: np.ndarray
    spoken: np.ndarray  # 1 where the model writes the token. Only those tokens are learned.


def make_tokenizer(size: int) -> Tokenizer:
    """Bytes, the transcripts' commonest words, and GLM's control tokens.

    Any other word is spelled in bytes.
    """
    bytes_only = _tokenizer_with([])
    transcripts = Transcripts(bytes_only)
    vocabulary = transcripts.vocabulary
    counts = Counter[str]()
    for seed in range(1000):
        tokens = transcripts.encode(random_dialogue(f"vocabulary {seed}", 384))
        text = vocabulary.decode(tokens).replace(GAP, "")
        between_control_tokens = vocabulary.control_pattern.split(text)[::2]
        for piece in between_control_tokens:
            counts.update(word for word, _ in bytes_only.pre_tokenizer.pre_tokenize_str(piece))
    words = [word for word, _ in counts.most_common() if len(word) > 1 and not word[-1].isdigit()]
    return _tokenizer_with(words[: size - bytes_only.get_vocab_size()])


def _tokenizer_with(words: list[str]) -> Tokenizer:
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    ids = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(ids, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(BOTH_ROLES)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    return tokenizer


class Transcripts:
    """Random dialogues, as the tokens that the chat template makes of them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.vocabulary = Vocabulary(tokenizer)
        self.template = ChatTemplate(TEMPLATE.read_text(), self.vocabulary)
        (gap_tokens,) = self.vocabulary.encode_plain([GAP])
        (self.gap_token,) = gap_tokens

    def encode(self, dialogue: Dialogue) -> list[int]:
        # The next role's token is what ends a turn, so an empty message follows the last one.
        messages = [*dialogue.messages, {"role": "user", "content": ""}]
        return self.template.encode(
            messages, tools=dialogue.tools, clear_thinking=False, add_generation_prompt=False
        )

    def example(self, step: int, length: int, context: int, add_weight: float = 1) -> Examples:
        """One transcript, cut or padded to `length`, at positions below `context`."""
        seed = f"training {length} {step}"
        tokens, gaps = self._remove_gaps(self.encode(random_dialogue(seed, length, add_weight)))
        return Examples(
            tokens=_fit(tokens, length),
            positions=_spread_positions(gaps, length, context, random.Random(seed)),
            spoken=_fit(self._spoken(tokens), length),
        )

    def batches(
        self, steps: int, size: int, length: int, context: int, add_weight: float
    ) -> grain.MapDataset[Examples]:
        """A batch depends only on its number, so a resumed run gets the same batches."""
        example = functools.partial(
            self.example, length=length, context=context, add_weight=add_weight
        )
        return grain.MapDataset.range(steps * size).map(example).batch(size)

    def _remove_gaps(self, marked_tokens: list[int]) -> tuple[list[int], list[int]]:
        """The tokens without gap marks, and the indices of those whose position may jump.

        A position may jump after a gap mark, and at the start of a user's message.
        """
        tokens: list[int] = []
        gaps = []
        for token in marked_tokens:
            if token != self.gap_token:
                tokens.append(token)
            if token in (self.gap_token, self.vocabulary.control["<|user|>"]):
                gaps.append(len(tokens))
        return tokens, gaps

    def _spoken(self, tokens: list[int]) -> list[bool]:
        """For each token, whether the model would write it, as opposed to reading it."""
        control = self.vocabulary.control
        roles = {control[role] for role in BOTH_ROLES}
        spoken = []
        in_assistant_turn = False
        previous = None
        for token in tokens:
            # The prompt has the opening <think>, and with thinking off the closing one too.
            closes_empty_thought = token == control["</think>"] and previous == control["<think>"]
            is_in_prompt = token == control["<think>"] or closes_empty_thought
            spoken.append(in_assistant_turn and not is_in_prompt)
            if token in roles:
                in_assistant_turn = token == control["<|assistant|>"]
            previous = token
        return spoken


def _spread_positions(gaps: list[int], length: int, context: int, rng: random.Random) -> np.ndarray:
    """Consecutive positions, which in most transcripts jump ahead at three of the `gaps`."""
    increments = np.ones(length, np.int32)
    usable_gaps = [gap for gap in gaps[1:] if gap < length]
    if usable_gaps and rng.random() < 0.6:
        longest_jump = (context - length) / 3
        for gap in rng.choices(usable_gaps, k=3):
            increments[gap] += int(longest_jump * rng.random() ** 1.5)
    return np.cumsum(increments, dtype=np.int32) - 1


def _fit(row: Sequence[int], length: int) -> np.ndarray:
    """Cut to `length`, or padded with zeros."""
    padded = [*row, *[0] * length]
    return np.array(padded[:length], np.int32)
