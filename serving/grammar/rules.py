"""A context-free grammar under construction, and its text in llguidance's Lark syntax."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from serving.grammar.budget import Budget, Unsupported

# llguidance compiles a rule by recursion, so a longer chain of rules could overflow its stack.
MAX_RULE_DEPTH = 600
# With `ignore_once`, an embedded `%json` shares our lexer, and so may begin where our terminals do.
# Without `no_forcing`, one mask of `a{1000000}` would first spell out all that must follow.
HEADER = '%llguidance {"ignore_once": true, "no_forcing": true}'

type Symbols = tuple[str, ...]  # One alternative of a rule. A symbol may end in a count: `r1{2,5}`.


@dataclass
class _Alternative:
    rule: str
    symbols: Symbols
    num_unproductive: int = 0  # Of its symbols.


def literal(text: str) -> str:
    return json.dumps(text)


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


class Rules:
    """A symbol is productive if some text matches it.

    llguidance would let a reply enter a rule that is not, and never leave. So the grammar's text
    has only productive alternatives.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._leaves: dict[str, str] = {}  # By name, the definitions that use no other symbol.
        self._alternatives: dict[str, list[_Alternative]] = {}
        self._names: dict[object, str] = {}  # By content, so that equal symbols are one.
        self._productive: set[str] = set()
        self._waiting = defaultdict[str, list[_Alternative]](list)
        self._faults: dict[str, str] = {}

    def terminal(self, expression: str) -> str:
        """A regular expression in Lark's syntax, which some text matches."""
        return self._leaf("T", expression)

    def embedded(self, definition: str) -> str:
        """A control token, or a whole `%json` or `%lark` grammar."""
        return self._leaf("e", definition)

    def reserve(self) -> str:
        """Names a rule before `define`, so that rules can refer to each other."""
        name = f"r{len(self._alternatives)}"
        self._alternatives[name] = []
        return name

    def define(self, name: str, alternatives: Iterable[Symbols]) -> None:
        for symbols in alternatives:
            self._budget.spend(1 + len(symbols))
            alternative = _Alternative(name, symbols)
            self._alternatives[name].append(alternative)
            for symbol in set(map(_uncounted, symbols)) - self._productive:
                alternative.num_unproductive += 1
                self._waiting[symbol].append(alternative)
            if not alternative.num_unproductive:
                self._mark_productive(name)

    def choice(self, alternatives: Iterable[Symbols]) -> str:
        content = tuple(dict.fromkeys(alternatives))
        if len(content) == 1 and len(content[0]) == 1 and "{" not in content[0][0]:
            return content[0][0]
        if content not in self._names:
            self._names[content] = self.reserve()
            self.define(self._names[content], content)
        return self._names[content]

    def sequence(self, *symbols: str) -> str:
        return self.choice([symbols])

    def optional(self, *symbols: str) -> str:
        return self.choice([symbols, ()])

    def repeat(self, symbols: Symbols, least: int, most: int | None) -> str:
        if most == 0:
            return self.sequence()
        counted = f"{self.sequence(*symbols)}{{{max(least, 1)},{most or ''}}}"
        return self.sequence(counted) if least else self.optional(counted)

    def separated(self, item: str, separator: Symbols, least: int, most: int | None) -> str:
        """At least one item, whatever `least` is."""
        most_others = None if most is None else most - 1
        return self.sequence(item, self.repeat((*separator, item), max(least - 1, 0), most_others))

    def some_of(self, items: Sequence[str], separator: Symbols) -> str:
        """One or more of the items, in order. Halving keeps the rules few and their chain short."""
        if len(items) <= 1:
            return self.choice((item,) for item in items)
        middle = len(items) // 2
        left = self.some_of(items[:middle], separator)
        right = self.some_of(items[middle:], separator)
        return self.choice([(left, self.optional(*separator, right)), (right,)])

    def nothing(self, fault: str) -> str:
        """A symbol that no text matches. `fault` says why."""
        name = self.reserve()
        self._faults[name] = fault
        return name

    def check_productive(self, name: str) -> None:
        if name in self._productive:
            return
        unproductive = [name]
        seen = {name}
        for rule in unproductive:
            if rule in self._faults:
                raise Unsupported(f"no value can fit it: {self._faults[rule]}")
            for alternative in self._alternatives[rule]:
                symbols = dict.fromkeys(map(_uncounted, alternative.symbols))
                unproductive += [s for s in symbols if s not in self._productive and s not in seen]
                seen.update(symbols)
        raise Unsupported("no value can fit it: every value needs another through $ref")

    def render(self, start: str) -> str:
        self.check_productive(start)
        lines = [HEADER, f"start: {start}"]
        seen = set()
        path: list[Iterator[str]] = [iter([start])]  # Depth first, as llguidance goes.
        while path:
            name = next(path[-1], None)
            if name is None:
                path.pop()
            elif name not in seen:
                seen.add(name)
                definition, used = self._definition(name)
                lines.append(f"{name}: {definition}")
                path.append(iter(used))
                if len(path) > MAX_RULE_DEPTH:
                    raise Unsupported("its properties, items and $ref nest too deeply")
        return "\n".join(lines)

    def _definition(self, name: str) -> tuple[str, list[str]]:
        """The right side of the symbol's line, and the symbols in it."""
        if name in self._leaves:
            return self._leaves[name], []
        kept = [each.symbols for each in self._alternatives[name] if not each.num_unproductive]
        used = [_uncounted(symbol) for symbols in kept for symbol in symbols]
        return " | ".join(" ".join(symbols) or '""' for symbols in kept), used

    def _leaf(self, prefix: str, definition: str) -> str:
        if definition not in self._names:
            self._budget.spend(10 + len(definition) // 10)
            name = f"{prefix}{len(self._leaves)}"
            self._names[definition] = name
            self._leaves[name] = definition
            self._productive.add(name)
        return self._names[definition]

    def _mark_productive(self, name: str) -> None:
        pending = [name]
        while pending:
            rule = pending.pop()
            self._productive.add(rule)
            for alternative in self._waiting.pop(rule, ()):
                alternative.num_unproductive -= 1
                if not alternative.num_unproductive:
                    pending.append(alternative.rule)


def _uncounted(symbol: str) -> str:
    return symbol.partition("{")[0]
