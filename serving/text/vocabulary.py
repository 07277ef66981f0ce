"""A byte-level tokenizer: text to ids, and each id to its bytes."""

import functools
import re
from collections.abc import Iterable

from tokenizers import Tokenizer, decoders

from glm_jax.errors import SetupError

# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on, in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {
    0x100 + rank: byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}

MOST_TOKENS = 1_500_000
SLICE = 100_000  # Beyond every GLM's context; characters.


class Overlong(Exception):
    """A text that no context holds, with an estimate of its tokens."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens


class Vocabulary:
    """Control tokens are all of the tokenizer's added tokens: `<think>` is one, though it is not special."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not isinstance(tokenizer.decoder, decoders.ByteLevel):
            raise SetupError("tokenizer.json is not a byte-level tokenizer, as GLM-5's is")
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._plain = Tokenizer(tokenizer.model)
        self._plain.normalizer = tokenizer.normalizer
        self._plain.pre_tokenizer = tokenizer.pre_tokenizer

        self._added = tokenizer.get_added_tokens_decoder()
        self.special = frozenset(token for token, added in self._added.items() if added.special)
        self.control: dict[str, int] = {
            added.content: token for token, added in self._added.items()
        }
        longest_first = sorted(self.control, key=len, reverse=True)
        self.name = functools.lru_cache(tokenizer.get_vocab_size())(self._name)
        self.control_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def __contains__(self, token: int) -> bool:
        return self._tokenizer.id_to_token(token) is not None

    def encode(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        """A control token's spelling becomes the token."""
        return [_encode(self._tokenizer, [text], add_special_tokens)[0] for text in texts]

    def encode_plain(self, texts: list[str]) -> list[list[int]]:
        """A control token's spelling stays text. The texts are the parts of one prompt."""
        return _encode(self._plain, texts, False)

    def to_bytes(self, token: int) -> bytes:
        """Empty for the rows that pad a model's embedding beyond its tokenizer."""
        if token in self._added:
            return self._added[token].content.encode()
        return (self._tokenizer.id_to_token(token) or "").translate(_BYTE_OF).encode("latin-1")

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.to_bytes, tokens)).decode(errors="replace")

    def _name(self, token: int) -> str:
        """A token's text. Parts of a character get OpenAI's `bytes:` form, so that they stay distinct as keys."""
        raw = self.to_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _encode(tokenizer: Tokenizer, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
    """Unlike `encode`, the batch call releases the GIL, so other streams go on."""
    # Tokenizing takes some 200 bytes a token, so a huge text is first counted in slices.
    if sum(len(text.encode()) for text in texts) > MOST_TOKENS:
        whole = "".join(texts)
        count = 0
        for end in range(SLICE, len(whole) + SLICE, SLICE):
            if (
                count := count + len(tokenizer.encode_batch_fast([whole[end - SLICE : end]])[0])
            ) > MOST_TOKENS:
                raise Overlong(count * len(whole) // min(end, len(whole)))
    return [
        each.ids
        for each in tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
    ]
