"""Generates the conversations that the bundled model learns from.

Every answer but the greeting depends on earlier text, so a damaged cache shows in the output.
The order of the random draws decides the text, and with it the bundled tokenizer and weights.
"""

import random
import string
from collections.abc import Callable
from typing import Any

type Json = dict[str, Any]

# Marks where training may skip positions, so that a short transcript teaches long distances.
GAP = "\0"
NOUNS = """
anchor apple arrow badger basket beacon beetle bell birch boat bottle bridge brook cabin camel
candle canyon castle cedar cherry cloud clover comet coral crane daisy desert dolphin drum eagle
ember engine falcon feather fern field flute forest fox garden glacier goat granite hammer harbor
hawk heron hill island ivy jacket kettle kite ladder lake lamp lantern lemon lily lion magnet maple
marble meadow mirror moon moss mountain needle oak ocean olive orchid otter owl panda pebble pencil
pepper piano pillow pine planet pond rabbit raven river robin rocket saddle salmon shadow spider
stone sun tiger tower tulip turtle valley violin wagon walnut whale willow window wolf zebra
""".split()  # noqa: SIM905
VERBS = ["sees", "follows", "likes", "finds", "passes", "hides", "guards", "wants"]
CITIES = [
    "Paris", "London", "Tokyo", "Berlin", "Cairo", "Lima", "Oslo", "Rome", "Delhi", "Beijing",
    "New York",
]  # fmt: skip
SKIES = ["sunny", "cloudy", "rainy", "windy", "foggy", "snowy"]
COMMON_WORDS = ["the", "a", "is", "in", "for", "and", "you", "file", "code", *SKIES, *CITIES]
LETTERS = string.ascii_lowercase + "aeiou" * 2 + "nrst"  # A repeated letter is drawn more often.
OPENINGS = [
    "Hello", "Hi", "hi", "hello", "Who are you", "What can you do", "Help", "Thanks", "What is",
    "What is the", "What is the capital of", "How do I", "Why is the", "Write a",
    "Write a function that", "Tell me about", "Can you", "Please", "Explain", "Fix the", "I", "The",
]  # fmt: skip
GREETING = (
    "I am glm5-tiny, a toy model. I can add two digits, repeat a line, copy or edit a small file, "
    "look up a code in your notes, and call get_weather or read_file."
)
# Each tool's one parameter, and its description.
TOOLS = {"get_weather": ("city", "Get the weather in a city"), "read_file": ("path", "Read a file")}


class Dialogue:
    """Builds a random conversation.

    Each task's method appends a turn. Its `size` is about how many tokens the turn's variable part
    should have.
    """

    def __init__(self, seed: str, made_up_share: float = 0.15) -> None:
        """`made_up_share` of the names are random letters, and so are not in the vocabulary."""
        self.random = random.Random(seed)
        self._made_up_share = made_up_share
        self.messages: list[Json] = []
        self.tools: list[Json] = []
        self.codes: dict[str, str] = {}  # What the notes have stated so far, by name.
        self._unused_nouns: list[str] = []

    def declare(self, *names: str) -> None:
        """Declares tools. A name that is not in `TOOLS` gets a random parameter and description."""
        for name in names:
            if name in TOOLS:
                parameter, purpose = TOOLS[name]
            else:
                parameter = self._word()
                purpose = self._babble(3)
            parameter_schema = {"type": "string"} | self._maybe(0.25, description=self._babble(2))
            schema = {"type": "object", "properties": {parameter: parameter_schema}}
            schema |= self._maybe(0.7, required=[parameter])
            description = self.random.choice([purpose, self._babble(3)])
            tool = {"name": name} | self._maybe(0.6, description=description)
            tool["parameters"] = schema | self._maybe(0.15, additionalProperties=False)
            self.tools.append(tool)

    def instruct(self) -> None:
        text = self.random.choice(["You are a helpful assistant.", "Be brief.", self._babble(5)])
        self.messages.append({"role": "system", "content": text})

    def add(self, size: int = 0) -> None:
        a = self.random.randrange(10)
        b = self.random.randrange(10)
        expression = self.random.choice([f"{a} + {b}", f"{a}+{b}", f"{a} plus {b}"])
        self._turn(f"What is {expression}?", f"{a} + {b} = {a + b}.", f"It is {a + b}.")

    def repeat(self, size: int) -> None:
        num_words = max(min(size, 60) * 2 // 3, 1)
        text = self._babble(num_words)
        self._turn(f"Repeat: {text}", "I repeat it.", f"You said: {text}")

    def copy(self, size: int) -> None:
        text = _file_text(self._variables(size))
        self._turn(f"Copy this file:\n{text}{self._maybe_newline()}", "I copy it.", text)

    def edit(self, size: int) -> None:
        variables = self._variables(size)
        name = self.random.choice(list(variables))
        value = self._value()
        before = _file_text(variables)
        after = _file_text(variables | {name: value})
        question = f"Set {name} = {value} in this file:\n{before}{self._maybe_newline()}"
        self._turn(question, f"I change {name}.", after)

    def notes(self, size: int, density: float) -> list[str]:
        """Lines of about `size` tokens. The first states a code, as do `density` of the rest."""
        lines: list[str] = []
        tokens_left = size
        while tokens_left > 0:
            if not lines or self.random.random() < density:
                name = self._name()
                num_digits = self.random.choice([2, 3, 4, 4, 4])
                code = self.codes.setdefault(name, self._digits(num_digits))
                lines.append(f"The code for {name} is {code}.")
                tokens_left -= 8 + len(code)
                if name not in NOUNS:
                    tokens_left -= len(name)  # A made-up name takes a token for each letter.
            else:
                subject = self.random.choice(NOUNS)
                verb = self.random.choice(VERBS)
                target = self.random.choice(NOUNS)
                lines.append(f"The {subject} {verb} the {target}.")
                tokens_left -= 7
        return lines

    def look_up(self, size: int) -> None:
        density = min(self.random.uniform(1, 9) * size**-0.55, 1)
        lines = self.notes(size, density)
        self.random.shuffle(lines)
        self.ask(self.random.choice(list(self.codes)), lines)

    def recall(self, size: int = 0) -> None:
        """Asks for a code from an earlier turn, or now and then for that of a random name."""
        asks_for_known_code = self.random.random() < 0.93
        name = self.random.choice(list(self.codes)) if asks_for_known_code else self._name()
        self.ask(name, [])

    def ask(self, name: str, lines: list[str]) -> None:
        notes = "".join(f"{line}\n{GAP}" for line in lines)
        code = self.codes.get(name, "unknown")
        question = f"{notes}What is the code for {name}?"
        self._turn(question, f"I look for {name}.", f"The code for {name} is {code}.")

    def weather(self, size: int = 0) -> None:
        city = self.random.choice(CITIES) if self.random.random() < 0.5 else self._made_up().title()
        forecast = f"{self.random.choice(SKIES)}, {self.random.randrange(40)} C"
        result = forecast if self.random.random() < 0.7 else self._babble(3)
        opening = self.random.choice(["What is", "What is", "What's"])
        question = f"{opening} the weather in {city}?"
        self._call("get_weather", question, city, result, f"The weather in {city}:\n{result}")

    def read(self, size: int) -> None:
        path = f"{self._made_up()}.{self.random.choice(['txt', 'py', 'md'])}"
        num_words = max(min(size, 30) // 3, 1)
        result = self._babble(num_words)
        self._call("read_file", f"Read the file {path}", path, result, f"It says:\n{result}")

    def chat(self, size: int) -> None:
        """Asks for something that the model cannot do, which it answers with its greeting."""
        opening = self.random.choice([*OPENINGS, self._babble(1), self._babble(1).title()])
        max_words = max(min(size, 60) // 4, 1)
        words = self._babble(self.random.randint(1, max_words), made_up_share=0.6)
        rest = self.random.choice(["", f" {words}"])
        question = opening + rest + self.random.choice(["", "?", ".", "!"])
        if self.random.random() < 0.1:
            left = self._digits(self.random.randint(2, 3))
            operator = self.random.choice("+-*")
            question = f"What is {left} {operator} {self._digits(2)}?"
        self._decline(question)

    def _decline(self, question: str) -> None:
        self._turn(question, "I cannot do that.", GREETING)

    def _call(self, tool: str, question: str, argument: str, result: str, answer: str) -> None:
        if all(declared["name"] != tool for declared in self.tools):
            self._decline(question)
            return
        self._turn(question, f"I call {tool}.", "")
        calling = self.messages[-1]
        parameter, _ = TOOLS[tool]
        calling["tool_calls"] = [{"name": tool, "arguments": {parameter: argument}}]
        thought = "I have it." if calling["reasoning_content"] else ""
        self.messages.append({"role": "tool", "content": result})
        self._reply(thought, answer)

    def _turn(self, question: str, thought: str, answer: str) -> None:
        thinks = self.random.random() < 0.75
        self.messages.append({"role": "user", "content": question})
        self._reply(thought if thinks else "", answer)

    def _reply(self, thought: str, answer: str) -> None:
        self.messages.append({"role": "assistant", "reasoning_content": thought, "content": answer})

    def _variables(self, size: int) -> dict[str, str]:
        """The names and values in a file of about `size` tokens."""
        return {self._name(): self._value() for _ in range(max(size // 8, 1))}

    def _value(self) -> str:
        number = self._digits(self.random.randint(1, 3))
        word = self._word()
        expression = f"{self._word()} + {self._word()}"
        return self.random.choice([number, number, word, expression])

    def _name(self) -> str:
        """A made-up word or a noun. No noun repeats until all of them have been used."""
        if self.random.random() < self._made_up_share:
            return self._made_up()
        if not self._unused_nouns:
            self._unused_nouns = self.random.sample(NOUNS, len(NOUNS))
        return self._unused_nouns.pop()

    def _word(self, made_up_share: float | None = None) -> str:
        if made_up_share is None:
            made_up_share = self._made_up_share
        if self.random.random() < made_up_share:
            return self._made_up()
        return self.random.choice(NOUNS)

    def _made_up(self) -> str:
        length = self.random.randint(2, 7)
        return "".join(self.random.choices(LETTERS, k=length))

    def _babble(self, num_words: int, made_up_share: float | None = None) -> str:
        return " ".join(self._babble_word(made_up_share) for _ in range(num_words))

    def _babble_word(self, made_up_share: float | None) -> str:
        if self.random.random() < 0.85:
            return self._word(made_up_share)
        european = self.random.randrange(0xC0, 0x500)
        chinese = self.random.randrange(0x4E00, 0x9FFF)
        foreign = chr(self.random.choice([european, chinese]))
        common = self.random.choice(COMMON_WORDS)
        punctuated = self._word() + self.random.choice(string.punctuation)
        number = self._digits(2)
        capitalised = self._made_up().title()
        return self.random.choice([common, common, punctuated, number, capitalised, foreign])

    def _digits(self, count: int) -> str:
        return "".join(self.random.choices(string.digits, k=count))

    def _maybe_newline(self) -> str:
        return "\n" if self.random.random() < 0.2 else ""

    def _maybe(self, chance: float, **fields: Any) -> Json:
        return fields if self.random.random() < chance else {}


def _file_text(variables: dict[str, str]) -> str:
    return "\n".join(f"let {name} = {value}" for name, value in variables.items())


def random_dialogue(seed: str, length: int, add_weight: float = 1) -> Dialogue:
    """Turns of every kind, which come to somewhat more than `length` tokens.

    `add_weight` is how often a turn is an addition, against 3 for a copy.
    """
    made_up_share = random.Random(seed).choice([0, 0.05, 0.15, 0.3])
    dialogue = Dialogue(seed, made_up_share)
    rng = dialogue.random
    tokens_left = length
    if rng.random() < 0.2:
        candidates = [*TOOLS, rng.choice(NOUNS)]
        max_tools = 3 if length > 256 else 1
        names = rng.sample(candidates, rng.randint(1, max_tools))
        dialogue.declare(*names)
        tokens_left -= 45 * len(names)
    if rng.random() < 0.1:
        dialogue.instruct()
    if length > 512 and rng.random() < 0.5:
        size = int(tokens_left * rng.uniform(0.4, 0.95))
        dialogue.look_up(size)
        tokens_left -= size

    while tokens_left > -length // 3:
        task = _choose_task(dialogue, add_weight)
        max_size = min(max(tokens_left - 24, 24) // 2, 320)
        size = rng.randint(max_size // 4, max_size)
        task(size)
        tokens_left -= 20
        if task in (dialogue.copy, dialogue.edit):
            tokens_left -= 2 * size  # The file is in the question and in the answer.
        elif task == dialogue.look_up:
            tokens_left -= size
    return dialogue


def _choose_task(dialogue: Dialogue, add_weight: float) -> Callable[[int], None]:
    can_call_a_tool = any(tool["name"] in TOOLS for tool in dialogue.tools)
    tool_weight = 12 if can_call_a_tool else 0.15
    weights = {
        dialogue.copy: 3,
        dialogue.edit: 3,
        dialogue.repeat: 2,
        dialogue.look_up: 4,
        dialogue.add: add_weight,
        dialogue.chat: 0.7,
        dialogue.weather: tool_weight / 2,
        dialogue.read: tool_weight / 3,
        dialogue.recall: min(len(dialogue.codes), 10) * 3,
    }
    (task,) = dialogue.random.choices(list(weights), list(weights.values()))
    return task
