"""Checks a regex or a Lark grammar that a client wrote, and embeds it in ours."""

import graphlib
import re

from llguidance import regex_to_lark

from serving.grammar.budget import Budget, Unsupported
from serving.grammar.regex_size import MAX_REGEX_LENGTH, check_regex_size
from serving.grammar.trials import Trials
from serving.text.conversation import InputFormat

MAX_LARK_DEFINITIONS = 200  # llguidance follows a chain of them by recursion.

# Plain Lark. llguidance's extensions could write control tokens, break the rollback that drafts
# need, or bring in a JSON schema that nothing has checked.
_LARK_TOKEN = re.compile(
    r"""
    (?P<ignored>[ \t\r]+ | (?:\#|//).* | \n)
    | (?P<head>[?!]?[\w-]+ (?=[ \t]*:(?!:)))
    | (?P<string>"(?:\\.|[^"\\\n])*"i?)
    | /(?P<regex>(?:\\.|[^/\\])+)/ (?P<flags>[imsux]*)
    | (?P<name>[A-Za-z_][\w-]*)
    | (?P<directive>%import|%ignore)
    | (?P<operator>\{[\d, ]+\} | \d+ | -> | [:|()\[\]?*+~.,])
    | (?P<unknown>.)
    """,
    re.VERBOSE,
)


def client_grammar(source: InputFormat, trials: Trials, budget: Budget) -> str:
    """The body of a rule."""
    definition = source.definition
    if source.syntax == "regex":
        check_regex_size(definition)
        if (len(definition) - len(definition.rstrip("\\"))) % 2:
            raise Unsupported("ends in the middle of an escape")
        body = f"/{regex_to_lark(definition, 'dw')}/" if definition else '""'
    else:
        _check_lark(definition, budget)
        body = f"%lark {{\n{definition}\n}}"
    if not trials.has_texts(body, budget):
        raise Unsupported("matches nothing")
    return body


def _check_lark(grammar: str, budget: Budget) -> None:
    if len(grammar) > MAX_REGEX_LENGTH:
        raise Unsupported(f"is longer than {MAX_REGEX_LENGTH:,} characters")
    definitions: dict[str, list[str]] = {"": []}
    pieces = definitions[""]
    for token in _LARK_TOKEN.finditer(grammar):
        budget.spend()
        if token["unknown"]:
            raise Unsupported(f"has {grammar[token.start() :]!r:.30}, which is not plain Lark")
        if token["head"] or token["directive"]:
            pieces = definitions.setdefault(token[0].lstrip("?!"), [])
        elif not token["ignored"]:
            pieces.append(_as_regex(token))
    if len(definitions) > MAX_LARK_DEFINITIONS:
        raise Unsupported(f"has more than {MAX_LARK_DEFINITIONS} rules and terminals")
    check_regex_size("".join(piece for pieces in definitions.values() for piece in pieces))
    _check_terminals(definitions, budget)


def _as_regex(token: re.Match[str]) -> str:
    """Text that `check_regex_size` weighs as it would the token's regex."""
    if token["regex"]:
        return f"(?{token['flags']}){token['regex']}" if token["flags"] else token["regex"]
    if token["string"]:
        return "s" * len(token[0])
    return "(" if token[0] in "[~" else token[0]


def _check_terminals(definitions: dict[str, list[str]], budget: Budget) -> None:
    """A terminal is one regex, in which the terminals that it names are written out."""
    terminals = {name for name in definitions if not name.islower()}
    uses = {name: terminals.intersection(pieces) for name, pieces in definitions.items()}
    regexes: dict[str, str] = {}
    try:
        order = list(graphlib.TopologicalSorter(uses).static_order())
    except graphlib.CycleError:
        raise Unsupported("has a terminal that names itself") from None
    for name in order:
        if name in terminals or name == "%ignore":
            pieces = [regexes.get(piece, piece) for piece in definitions[name]]
            budget.spend(sum(map(len, pieces)) // 10)
            regexes[name] = f"({''.join(pieces)})"
            check_regex_size(regexes[name])
