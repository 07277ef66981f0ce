"""The rules for a tool's call, in GLM's format: a string is raw, and any other value is JSON.

Only the schema tells the parser whether `5` is a string. So these rules allow a text only where the
parser's reading of it fits.
"""

import functools

from serving.grammar.budget import Budget, Unsupported
from serving.grammar.client_regex import client_terminal
from serving.grammar.json_rules import JsonRules, json_text
from serving.grammar.members import Notation
from serving.grammar.patterns import Spelling
from serving.grammar.rules import Rules, literal, one_of
from serving.grammar.shapes import Array, Constants, Number, Object, Shape, String
from serving.grammar.strings import Strings
from serving.grammar.subschema import Node, Subschema
from serving.grammar.trials import Trials
from serving.text.arguments import ArgumentReader, parameter_names, read_json_value
from serving.text.conversation import Json, Tool
from serving.text.vocabulary import Vocabulary

_KEY = r"/[^\s\x1c-\x1f](?:[^\n]*[^\s\x1c-\x1f])?/"  # The parser strips a key.
_NOTES = {"title", "description", "default", "examples"}
_INTEGER = "-?(?:0|[1-9][0-9]*)"
# The texts that the parser may read as each type. Those of arrays and objects are not regular, so
# their first character stands for them.
_TEXTS_OF_TYPE = {
    "null": "null",
    "boolean": "true|false",
    "integer": _INTEGER,
    "number": rf"{_INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?",
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}


class CallRules:
    def __init__(
        self, vocabulary: Vocabulary, rules: Rules, strings: Strings, trials: Trials, budget: Budget
    ) -> None:
        self._vocabulary = vocabulary
        self._rules = rules
        self._strings = strings
        self._trials = trials
        self._budget = budget
        self._text = rules.terminal(Spelling.RAW.any_text())
        self._opening, self._closing = self._tags("tool_call")
        self._key_tags = self._tags("arg_key")
        self._value_tags = self._tags("arg_value")
        self.free_arguments = rules.repeat(
            (self._argument(rules.terminal(_KEY), self._text),), 0, None
        )

    def call(self, arguments: dict[str, str]) -> str:
        """`arguments` has each tool's symbol for them, by its name."""
        names: dict[str, list[str]] = {}
        for name, symbol in arguments.items():
            names.setdefault(symbol, []).append(name)
        rules = self._rules
        body = rules.choice(
            (rules.terminal(one_of(map(literal, sharing))), symbol)
            for symbol, sharing in names.items()
        )
        return rules.sequence(self._opening, body, self._closing)

    def custom_input(self, regex: str = "") -> str:
        text = self._text
        if regex:
            text = self._rules.terminal(client_terminal(regex, self._trials, self._budget))
        return self._argument(self._rules.terminal(literal("input")), text)

    def arguments(self, tool: Tool) -> str:
        """Those that fit the tool's schema."""
        if tool.name != tool.name.strip():
            raise Unsupported("its name has space around it")  # Which the parser strips.
        parameters = tool.parameters
        if not parameters or parameters.get("properties") == {}:  # It takes no arguments.
            parameters = {"additionalProperties": False} | parameters
        values = JsonRules(self._rules, self._strings, self._trials, self._budget)
        conditions = [_KEY]
        if declared := sorted(parameter_names(parameters)):
            # The parser reads a key by every option that declares it.
            conditions.append(f"~{self._strings.constants(declared, Spelling.RAW)}")
        member = functools.partial(self._member, values, parameters)
        notation = Notation(Spelling.RAW, (), member, conditions)
        shapes = values.shapes((Subschema(parameters),))
        options = [
            values.members.write(each, notation) for each in shapes if isinstance(each, Object)
        ]
        if not options:
            raise Unsupported("its type must be object, with no enum or const")
        values.finish()
        symbol = self._rules.choice((option,) for option in options)
        self._rules.check_productive(symbol)
        return symbol

    def _member(
        self, values: JsonRules, parameters: Json, key_symbol: str, key: str | None, node: Node
    ) -> str:
        if key is not None and (not key or key != key.strip()):
            raise Unsupported(f"properties has {key!r:.64}, which is empty or has space around it")
        if all(_allows_anything(schema) for schema in node):
            return self._argument(key_symbol, self._text)
        reader = ArgumentReader(parameters, key)
        self._budget.spend(10 + len(reader.enum_texts))
        shapes = values.shapes(node)
        _check_enum_texts(values, reader, node, shapes)
        symbols = [symbol for shape in shapes if (symbol := self._value(values, reader, shape))]
        value = self._rules.choice((symbol,) for symbol in symbols or [values.nothing(node)])
        return self._argument(key_symbol, value)

    def _value(self, values: JsonRules, reader: ArgumentReader, shape: Shape) -> str | None:
        """None if the parser would read none of the shape's values as what they are."""
        match shape:
            case Constants():
                texts = [
                    text for value in shape.values if (text := _text(reader, value)) is not None
                ]
                return self._rules.terminal(one_of(map(literal, texts))) if texts else None
            case String():
                return self._strings.symbol(shape, Spelling.RAW, _not_json(reader))
            case Number():
                kind = "integer" if shape.is_integer else "number"
            case Array():
                kind = "array"
            case Object():
                kind = "object"
        return values.symbol(shape) if reader.reads_as_json(kind) else None

    def _argument(self, key: str, value: str) -> str:
        open_key, close_key = self._key_tags
        open_value, close_value = self._value_tags
        return self._rules.sequence(open_key, key, close_key, open_value, value, close_value)

    def _tags(self, name: str) -> tuple[str, str]:
        """By id, because text that spells a tag is not the tag."""
        symbols = []
        for tag in (f"<{name}>", f"</{name}>"):
            if tag not in self._vocabulary.control:
                raise Unsupported(f"this model's tokenizer has no {tag} token")
            symbols.append(self._rules.embedded(f"<[{self._vocabulary.control[tag]}]>"))
        return symbols[0], symbols[1]


def _allows_anything(schema: Subschema) -> bool:
    return schema.value is True or (
        isinstance(schema.value, dict) and schema.value.keys() <= _NOTES
    )


def _text(reader: ArgumentReader, value: object) -> str | None:
    text = value if isinstance(value, str) else json_text(value)
    return text if isinstance(reader.read(text), str) == isinstance(value, str) else None


def _not_json(reader: ArgumentReader) -> list[str]:
    """The condition that keeps a raw string from being read as another type."""
    texts = [regex for kind, regex in _TEXTS_OF_TYPE.items() if reader.reads_as_json(kind)]
    space = "" if reader.expects_string else r"[ \t\n\r]*"
    return [f"~/{space}(?:{'|'.join(texts)}){space}/"] if texts else []


def _check_enum_texts(
    values: JsonRules, reader: ArgumentReader, node: Node, shapes: list[Shape]
) -> None:
    """The parser takes "5" for a string if any option's enum has it, even another option's."""
    if all(isinstance(shape, Constants) for shape in shapes):
        return
    for text in reader.enum_texts:
        try:
            value = read_json_value(text)
        except ValueError:
            continue
        if values.accepts(node, value) and not values.accepts(node, text):
            raise Unsupported(f"enum has {text!r:.64}, which a call cannot tell from another value")
