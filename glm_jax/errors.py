"""The error that a user can act on."""

import re


class SetupError(ValueError):
    """A checkpoint or a setting that cannot be served. The message is one line and names the cause."""


def one_line(error: BaseException) -> str:
    """A library's message, without the specs and source locations that TensorStore appends in brackets."""
    return " ".join(re.split(r" \[(?:source locations|\w+)=", str(error))[0].split())
