"""Loads to replay: two public trace formats and a synthetic agent load, as token ids that keep their prefix sharing."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import grain
import numpy as np
from pydantic import (
    AliasChoices,
    BaseModel,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)

from glm_jax.errors import SetupError

MOONCAKE_BLOCK = 512


@dataclass(frozen=True)
class Entry:
    arrival: float  # Seconds.
    prompt: int  # Tokens.
    output: int
    blocks: tuple[
        int, ...
    ]  # Equal ids stand for equal text. The prompt may end within the last, or after it.
    block_size: int


@dataclass(frozen=True)
class Call:
    arrival: float
    prompt: list[int]
    max_tokens: int


class _Line(BaseModel, allow_inf_nan=False):
    time: NonNegativeFloat = Field(validation_alias=AliasChoices("timestamp", "t"))
    prompt: PositiveInt = Field(validation_alias=AliasChoices("input_length", "in"))
    output: NonNegativeInt = Field(validation_alias=AliasChoices("output_length", "out"))
    hash_ids: tuple[int, ...]


class _Conversation(BaseModel):
    block_size: PositiveInt = 64
    requests: list[_Line]


def read(path: Path) -> list[Entry]:
    """A Mooncake .jsonl file, or a coding agent's conversations: one .json file, or a folder of them."""
    files = sorted(path.glob("*.json")) if path.is_dir() else [path]
    if not (
        entries := [
            entry for number, file in enumerate(files) for entry in _read_file(file, number)
        ]
    ):
        raise SetupError(f"{path} has no requests")
    return entries


def _read_file(file: Path, number: int) -> Iterator[Entry]:
    where = str(file)
    try:
        if file.suffix.lower() == ".json":
            talk = _Conversation.model_validate(json.loads(file.read_bytes()))
            for line in talk.requests:  # Its ids mean nothing outside their file.
                blocks = tuple(hash((number, block)) for block in line.hash_ids)
                yield Entry(line.time, line.prompt, line.output, blocks, talk.block_size)
            return
        for row, content in enumerate(file.read_text("utf-8-sig").splitlines(), 1):
            if content.strip():
                where = f"{file}, line {row}"
                line = _Line.model_validate_json(content)
                yield Entry(
                    line.time / 1000,
                    line.prompt,
                    line.output,
                    tuple(map(hash, line.hash_ids)),
                    MOONCAKE_BLOCK,
                )
    except ValidationError as error:
        first = error.errors()[0]
        raise SetupError(f"{where}: {'.'.join(map(str, first['loc']))} {first['msg']}") from error
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {where}: {error}") from error


def agents(sessions: int, turns: int = 16, block: int = 64) -> list[Entry]:
    """Sessions that share a 16K system prompt and start near 65K. A turn adds about 1K, 10 s after the last."""
    draw = random.Random(0)
    entries = []
    for session in range(sessions):
        arrival = draw.uniform(0, 10 * sessions)
        length = draw.randint(40_000, 90_000)
        for _ in range(turns):
            blocks = tuple(
                hash((session if i * block >= 16_384 else -3, i)) for i in range(length // block)
            )
            entries.append(
                Entry(arrival, length, output := int(draw.lognormvariate(5.5, 0.9)), blocks, block)
            )
            arrival = arrival + draw.expovariate(0.1)
            length = length + output + int(draw.lognormvariate(6.5, 1.2))
    return entries


def calls(entries: list[Entry], scale: int, vocabulary: int) -> grain.MapDataset[Call]:
    """In order of arrival, from time 0, with every length divided by `scale`."""
    ordered = sorted(entries, key=lambda entry: entry.arrival)

    def call(number: int, entry: Entry) -> Call:
        # A token stands for `scale` of the trace's, and is shared only if the block of their last one is.
        positions = np.arange(-(-entry.prompt // scale))
        blocks = np.array([*entry.blocks, hash((-4, number))], np.int64)
        owners = blocks[
            np.minimum(((positions + 1) * scale - 1) // entry.block_size, len(entry.blocks))
        ]
        mixed = (
            owners.astype(np.uint64) * 1_000_003 + positions.astype(np.uint64)
        ) * 0x9E3779B97F4A7C15
        tokens = ((mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 >> 32) % vocabulary
        return Call(
            entry.arrival - ordered[0].arrival, tokens.tolist(), max(entry.output // scale, 1)
        )

    return grain.MapDataset.source(ordered).map_with_index(call)
