"""What grammars cost to build and to follow. It needs only a tokenizer.

    python -m experiments.grammar_cost --tokenizer PATH/tokenizer.json

It counts CPU time, so other load on the machine matters little.
"""

import json
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from absl import flags
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from serving import flags as common
from serving.grammar.build import GrammarBuilder, ToolRules
from serving.grammar.limits import PARSER_LIMITS
from serving.text.conversation import Json, Tool
from serving.text.vocabulary import Vocabulary

TOKENIZER = flags.DEFINE_string(
    "tokenizer", None, "A tokenizer.json with GLM's control tokens.", required=True
)

PROSE = "The quick brown fox, it said, jumps over 12 lazy dogs. " * 3
STRING = {"type": "string"}


class Case(NamedTuple):
    schema: Json | None
    tools: Sequence[Tool]
    reply: str


def record(name: str) -> tuple[Json, Json]:
    """A schema of 10 properties, and a value. No two names share a key or a pattern."""
    fields: list[tuple[Json, object]] = [
        (STRING, PROSE),
        (STRING | {"maxLength": 80}, "Ada Lovelace"),
        (STRING | {"format": "email"}, "ada@example.com"),
        (STRING | {"format": "date-time"}, "2024-02-29T10:00:00Z"),
        (STRING | {"pattern": f"^{name}-[a-z0-9]{{1,16}}$"}, f"{name}-abc1"),
        ({"type": "integer", "minimum": 0}, 36),
        ({"type": "number", "minimum": 0, "maximum": 1}, 0.75),
        ({"enum": [f"{name}{index}" for index in range(10)]}, f"{name}3"),
        ({"type": ["string", "null"]}, None),
        ({"type": "array", "items": STRING}, ["mathematics", "poetry"]),
    ]
    properties = {f"{name}_{index}": schema for index, (schema, _) in enumerate(fields)}
    value = {key: example for key, (_, example) in zip(properties, fields, strict=True)}
    return {"type": "object", "properties": properties, "required": list(properties)}, value


def strict_tools(count: int) -> Case:
    """Each tool takes three records. The reply calls the first."""
    tools = []
    for number in range(count):
        properties = {key: record(f"{key}{number}")[0] for key in "abc"}
        tools.append(Tool(f"tool{number}", parameters={"properties": properties}, strict=True))
    arguments = "".join(
        f"<arg_key>{key}</arg_key><arg_value>{json.dumps(record(f'{key}0')[1])}</arg_value>"
        for key in "abc"
    )
    return Case(None, tools, f"{PROSE}<tool_call>tool0{arguments}</tool_call>")


def cases() -> dict[str, Case]:
    schema, value = record("a")
    bounded_pattern = STRING | {"pattern": "^[^<]*$", "maxLength": 5000}
    return {
        "any object": Case({"type": "object"}, (), json.dumps(value, indent=2)),
        "10 properties": Case(schema, (), json.dumps(value, indent=2)),
        "a wide pattern": Case(bounded_pattern, (), json.dumps(PROSE)),
        "10 strict tools": strict_tools(10),
        "100 strict tools": strict_tools(100),
    }


def timed[T](action: Callable[[], T]) -> tuple[T, float]:
    """The result, and the milliseconds that it took."""
    start = time.process_time()
    return action(), 1000 * (time.process_time() - start)


def measure(case: Case, vocabulary: Vocabulary, tokenizer: LLTokenizer) -> str:
    builder = GrammarBuilder(vocabulary)
    rules = ToolRules(case.tools)
    grammar, build_ms = timed(lambda: builder.for_answer(case.schema, "schema", rules))
    _, cached_ms = timed(lambda: builder.for_answer(case.schema, "schema", rules))
    matcher, compile_ms = timed(lambda: LLMatcher(tokenizer, grammar, limits=PARSER_LIMITS))
    mask_ms = []
    for token in vocabulary.encode([case.reply])[0]:
        mask_ms.append(timed(matcher.compute_bitmask)[1])
        if not matcher.consume_token(token):
            raise RuntimeError(matcher.get_error())
    return (
        f"build {build_ms:.0f} ms ({cached_ms:.2f} if cached), compile {compile_ms:.0f} ms, "
        f"mask {statistics.mean(mask_ms):.2f} ms (at most {max(mask_ms):.1f})"
    )


def main() -> None:
    vocabulary = Vocabulary(Tokenizer.from_file(TOKENIZER.value))
    eos = vocabulary.control["<|endoftext|>"]
    tokenizer = LLTokenizer(vocabulary.tokenizer_json(), eos_token=eos)
    for name, case in cases().items():
        print(f"{name}: {measure(case, vocabulary, tokenizer)}")


if __name__ == "__main__":
    common.start(main)
