"""The terminals and rules for strings, in JSON or raw."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from llguidance import LLMatcher

from serving.grammar.budget import Budget, Unsupported
from serving.grammar.formats import FORMAT_PATTERNS
from serving.grammar.patterns import Spelling, pattern_terminal
from serving.grammar.regex_size import check_intersection
from serving.grammar.rules import Rules, literal, one_of
from serving.grammar.shapes import Constants, Count, String
from serving.grammar.trials import Trials, matches

# llguidance keeps several lexer states for each count of characters that it has seen, and runs out
# of them after some 40,000. So a longer limit is counted in chunks, which share their states.
CHUNK_LENGTH = 2048

_HEX = "[0-9a-fA-F]"
# Any spelling of a character in JSON. A surrogate comes only as half of a pair.
_JSON_CHARACTER = (
    r'(?:[^"\\\x00-\x1f]|\\["\\\/bfnrt]'
    rf"|\\u(?:[0-9a-cefA-CEF]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}})"
)
_QUOTE = literal('"')


class Strings:
    def __init__(self, rules: Rules, trials: Trials, budget: Budget) -> None:
        self._rules = rules
        self._trials = trials
        self._budget = budget
        self._patterns: dict[tuple[str, Spelling, bool], str] = {}
        self._matchers: dict[str, LLMatcher] = {}
        self._symbols: dict[object, str] = {}

    def search(self, pattern: str, text: str) -> bool:
        if pattern not in self._matchers:
            terminal = self.pattern(pattern, Spelling.RAW)
            self._matchers[pattern] = self._trials.matcher(terminal, self._budget)
        self._budget.spend(10 + len(text))
        return matches(self._matchers[pattern], text)

    def pattern(self, pattern: str, spelling: Spelling, is_wide: bool = False) -> str:
        key = (pattern, spelling, is_wide)
        if key not in self._patterns:
            self._patterns[key] = f"({pattern_terminal(pattern, spelling, is_wide)})"
            self._budget.spend(2 * len(pattern) + len(self._patterns[key]) // 10)
        return self._patterns[key]

    def constants(self, texts: Iterable[str], spelling: Spelling) -> str:
        """An expression for the texts, without quotes."""
        return one_of(literal(spelling.of_text(text)) for text in texts)

    def constant(self, text: str, spelling: Spelling) -> str:
        quote = '"' if spelling is Spelling.JSON else ""
        return self._rules.terminal(literal(quote + spelling.of_text(text) + quote))

    def symbol(self, shape: String, spelling: Spelling, conditions: Sequence[str] = ()) -> str:
        """`conditions` are further expressions that the text between the quotes must match."""
        key = (shape, spelling, *conditions)
        if key not in self._symbols:
            self._symbols[key] = self._write(shape, spelling, conditions)
        return self._symbols[key]

    def key(
        self,
        names: String | Constants,
        patterns: list[str],
        spelling: Spelling,
        conditions: list[str],
    ) -> str:
        """For the keys among `names` that also match the patterns and the conditions."""
        if isinstance(names, String):
            shape = replace(names, patterns=(*names.patterns, *patterns))
            return self.symbol(shape, spelling, conditions)
        texts = [value for value in names.values if isinstance(value, str)]
        if not texts:
            return self._rules.nothing("propertyNames allows no string")
        conditions = [self.constants(texts, spelling), *conditions]
        return self.symbol(String(patterns=tuple(patterns)), spelling, conditions)

    def _write(self, shape: String, spelling: Spelling, conditions: Sequence[str]) -> str:
        if shape.length.is_empty:
            return self._rules.nothing("minLength is above maxLength")
        formats = [name for name in shape.formats if name in FORMAT_PATTERNS]
        patterns = [*shape.patterns, *(FORMAT_PATTERNS[name] for name in formats)]
        required = [self.pattern(pattern, spelling) for pattern in patterns]
        if not required and not conditions:
            return self._free_text(shape.length, spelling)

        if not required or shape.length != Count():
            required.append(spelling.any_text(shape.length.least, shape.length.most))
        terminal = _quoted(f"({' & '.join([*required, *conditions])})", spelling)
        keywords = [f"pattern {pattern!r:.100}" for pattern in shape.patterns[:3]]
        keywords += [f"format {name}" for name in formats[:3]]
        if shape.length != Count():
            keywords.append("minLength or maxLength")
        described = " with ".join(keywords) or "a string"
        self._budget.spend(len(terminal) // 10)
        try:
            check_intersection(patterns)
            has_texts = self._trials.has_texts(f"T\nT: {terminal}", self._budget)
        except Unsupported as error:
            raise Unsupported(f"{described}: {error}") from None
        if not has_texts:
            return self._rules.nothing(f"no string matches {described}")
        return self._rules.terminal(terminal)

    def _free_text(self, length: Count, spelling: Spelling) -> str:
        rules = self._rules
        if max(length.least, length.most or 0) < 2 * CHUNK_LENGTH:
            return rules.terminal(
                _quoted(_characters(length.least, length.most, spelling), spelling)
            )

        quote = _QUOTE if spelling is Spelling.JSON else '""'
        chunk = _characters(CHUNK_LENGTH, CHUNK_LENGTH, spelling)
        first_chunk = rules.terminal(f"{quote} {chunk}")
        alternatives = []
        for chunks, rest in _split_length(length):
            tail = f"{_characters(rest.least, rest.most, spelling)} {quote}"
            if chunks.most == 0:
                alternatives.append(rules.terminal(f"{quote} {tail}"))
            else:
                most = None if chunks.most is None else chunks.most - 1
                others = rules.repeat((rules.terminal(chunk),), chunks.least - 1, most)
                alternatives.append(rules.sequence(first_chunk, others, rules.terminal(tail)))
        return rules.choice((symbol,) for symbol in alternatives)


def _split_length(length: Count) -> list[tuple[Count, Count]]:
    """The lengths as pairs: the number of whole chunks, and of the characters after them."""
    first, first_rest = divmod(length.least, CHUNK_LENGTH)
    if length.most is None:
        return [(Count(first, first), Count(first_rest))]
    last, last_rest = divmod(length.most, CHUNK_LENGTH)
    if first == last:
        return [(Count(first, first), Count(first_rest, last_rest))]
    pairs = [
        (Count(first, first), Count(first_rest, CHUNK_LENGTH - 1)),
        (Count(first + 1, last - 1), Count(0, CHUNK_LENGTH - 1)),
        (Count(last, last), Count(0, last_rest)),
    ]
    return [(chunks, rest) for chunks, rest in pairs if not chunks.is_empty]


def _characters(least: int, most: int | None, spelling: Spelling) -> str:
    if spelling is Spelling.RAW:
        return spelling.any_text(least, most)
    return f"/{_JSON_CHARACTER}{{{least},{'' if most is None else most}}}/"


def _quoted(expression: str, spelling: Spelling) -> str:
    return f"{_QUOTE} {expression} {_QUOTE}" if spelling is Spelling.JSON else expression
