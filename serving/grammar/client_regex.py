"""Checks a regex that a client wrote in llguidance's own dialect."""

from llguidance import regex_to_lark

from serving.grammar.budget import Budget, Unsupported
from serving.grammar.regex_size import check_regex_size
from serving.grammar.trials import Trials


def client_terminal(regex: str, trials: Trials, budget: Budget) -> str:
    check_regex_size(regex)
    if (len(regex) - len(regex.rstrip("\\"))) % 2:
        raise Unsupported("ends in the middle of an escape")
    terminal = f"/{regex_to_lark(regex, 'dw')}/" if regex else '""'
    if not trials.has_texts(terminal, budget):
        raise Unsupported("matches nothing")
    return terminal
