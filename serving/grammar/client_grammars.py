"""Checks a regex or a Lark grammar that a client wrote, and embeds it in ours."""

import re

from llguidance import regex_to_lark

from serving.grammar.budget import Budget, Unsupported
from serving.grammar.rules import HEADER
from serving.grammar.trials import Trials
from serving.text.conversation import InputFormat

MAX_DEFINITION_LENGTH = 100_000
MAX_LARK_LINES = 500  # llguidance follows a chain of rules by recursion.

# llguidance's extensions. They could write control tokens, break the rollback that drafts need, or
# bring in a JSON schema that nothing has checked.
_EXTENSION = re.compile(
    r"%\s*(?:json|lark|regex|llguidance)|<\[[\s\d,^*+-]*\]>|(?:stop|suffix|max_tokens|temperature)\s*="
)
_NAMED_TOKEN = re.compile(r'"(?:\\.|[^"\\\n])*"|//.*|#.*|/(?:\\.|[^/\\])+/|(<)')


def client_grammar(source: InputFormat, trials: Trials, budget: Budget) -> str:
    """The body of a rule."""
    definition = source.definition
    if len(definition) > MAX_DEFINITION_LENGTH:
        raise Unsupported(f"is longer than {MAX_DEFINITION_LENGTH:,} characters")
    if source.syntax == "regex":
        if (len(definition) - len(definition.rstrip("\\"))) % 2:
            raise Unsupported("ends in the middle of an escape")
        body = f"/{regex_to_lark(definition, 'dw')}/" if definition else '""'
    else:
        _check_lark(definition)
        body = f"%lark {{\n{HEADER}\n{definition}\n}}"
    if not trials.has_texts(body, budget):
        raise Unsupported("matches nothing")
    return body


def _check_lark(definition: str) -> None:
    if definition.count("\n") > MAX_LARK_LINES:
        raise Unsupported(f"has more than {MAX_LARK_LINES} lines")
    if extension := _EXTENSION.search(definition):
        raise Unsupported(f"has {extension[0]:.64}, which is not supported")
    if any(match[1] for match in _NAMED_TOKEN.finditer(definition)):
        raise Unsupported("names a control token")
