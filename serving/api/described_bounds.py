"""Reads back the bounds that Anthropic's SDKs move from a schema's keywords into its descriptions.

They do so because Anthropic's server cannot enforce those, and yet check the reply against them.
"""

import json
import re
from typing import Any

_KEYWORDS = "minimum|maximum|exclusiveMinimum|exclusiveMaximum|(?:min|max)(?:Length|Items)"
_NUMBER = r"-?(?:0|[1-9][0-9]{0,18})(?:\.[0-9]{1,20})?"
# One entry of a last paragraph such as `{minimum: 1, maximum: 10}`.
_BOUND = re.compile(rf"(?:\A\{{|, )({_KEYWORDS}): ({_NUMBER})(?=, |\}}\Z)")


def with_described_bounds(schema: Any) -> Any:
    """A copy of the schema. A keyword that it has already keeps its value."""
    if isinstance(schema, list):
        return [with_described_bounds(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    restored = dict(schema)
    for keyword, value in schema.items():
        if keyword in ("items", "anyOf", "allOf"):
            restored[keyword] = with_described_bounds(value)
        elif keyword in ("properties", "$defs") and isinstance(value, dict):
            restored[keyword] = {name: with_described_bounds(item) for name, item in value.items()}
    return _read_bounds(schema.get("description")) | restored


def _read_bounds(description: Any) -> dict[str, float]:
    if not isinstance(description, str):
        return {}
    _, _, paragraph = description.rpartition("\n\n")
    if not (paragraph.startswith("{") and paragraph.endswith("}")):
        return {}
    return {keyword: json.loads(number) for keyword, number in _BOUND.findall(paragraph)}
