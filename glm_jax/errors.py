"""The error that a user can act on."""

import re
from collections.abc import Collection

MOST_NAMES = 10
LONGEST_NAME = 160


class SetupError(ValueError):
    """A checkpoint or a setting that cannot be served. Its one-line message names the cause."""


def one_line(error: BaseException) -> str:
    """A library's message, without the specs and source locations that TensorStore appends."""
    message = re.split(r" \[(?:source locations|\w+)=", str(error))[0]
    return " ".join(message.split())


def list_briefly(names: Collection[str]) -> str:
    """The first few of any number of names, on one line."""
    shown = ", ".join(repr(name[:LONGEST_NAME]) for name in sorted(names)[:MOST_NAMES])
    if len(names) > MOST_NAMES:
        return f"{shown} and {len(names) - MOST_NAMES} more"
    return shown
