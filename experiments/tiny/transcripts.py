"""Generates the conversations that the bundled model learns from. All but its greeting depend on earlier text."""

import random
import string
from typing import Any

type Message = dict[str, Any]

GAP = "\0"  # Where training may skip positions, so that a short transcript teaches long distances.
NOUNS = """
anchor apple arrow badger basket beacon beetle bell birch boat bottle bridge brook cabin camel candle canyon castle
cedar cherry cloud clover comet coral crane daisy desert dolphin drum eagle ember engine falcon feather fern field flute
forest fox garden glacier goat granite hammer harbor hawk heron hill island ivy jacket kettle kite ladder lake lamp
lantern lemon lily lion magnet maple marble meadow mirror moon moss mountain needle oak ocean olive orchid otter owl
panda pebble pencil pepper piano pillow pine planet pond rabbit raven river robin rocket saddle salmon shadow spider
stone sun tiger tower tulip turtle valley violin wagon walnut whale willow window wolf zebra
""".split()  # noqa: SIM905
VERBS = ["sees", "follows", "likes", "finds", "passes", "hides", "guards", "wants"]
CITIES = [
    "Paris",
    "London",
    "Tokyo",
    "Berlin",
    "Cairo",
    "Lima",
    "Oslo",
    "Rome",
    "Delhi",
    "Beijing",
    "New York",
]
SKIES = ["sunny", "cloudy", "rainy", "windy", "foggy", "snowy"]
OPENINGS = [
    "Hello", "Hi", "hi", "hello", "Who are you", "What can you do", "Help", "Thanks", "What is", "What is the",
    "What is the capital of", "How do I", "Why is the", "Write a", "Write a function that", "Tell me about", "Can you",
    "Please", "Explain", "Fix the", "I", "The",
]  # fmt: skip
GREETING = (
    "I am glm5-tiny, a toy model. I can add two digits, repeat a line, copy or edit a small file, look up a code in "
    "your notes, and call get_weather or read_file."
)
TOOLS = {"get_weather": ("city", "Get the weather in a city"), "read_file": ("path", "Read a file")}


class Conversation:
    """Each task appends a turn. `size` is about how many tokens its variable part should have."""

    def __init__(self, seed: str, spelled: float = 0.15) -> None:
        """`spelled` is the share of names that are made up, and so are not in the vocabulary."""
        self.random = random.Random(seed)
        self._spelled = spelled
        self.messages: list[Message] = []
        self.tools: list[dict[str, Any]] = []
        self.codes: dict[str, str] = {}
        self._unused: list[str] = []

    def declare(self, *names: str) -> None:
        for name in names:
            parameter, purpose = TOOLS.get(name) or (self._word(), self._babble(3))
            value = {"type": "string"} | self._maybe(0.25, description=self._babble(2))
            schema = {"type": "object", "properties": {parameter: value}} | self._maybe(
                0.7, required=[parameter]
            )
            tool = {"name": name} | self._maybe(
                0.6, description=self.random.choice([purpose, self._babble(3)])
            )
            self.tools.append(
                tool | {"parameters": schema | self._maybe(0.15, additionalProperties=False)}
            )

    def instruct(self) -> None:
        text = self.random.choice(["You are a helpful assistant.", "Be brief.", self._babble(5)])
        self.messages.append({"role": "system", "content": text})

    def add(self, size: int = 0) -> None:
        a = self.random.randrange(10)
        b = self.random.randrange(10)
        sum_ = self.random.choice([f"{a} + {b}", f"{a}+{b}", f"{a} plus {b}"])
        self._turn(f"What is {sum_}?", f"{a} + {b} = {a + b}.", f"It is {a + b}.")

    def repeat(self, size: int) -> None:
        text = self._babble(max(min(size, 60) * 2 // 3, 1))
        self._turn(f"Repeat: {text}", "I repeat it.", f"You said: {text}")

    def copy(self, size: int) -> None:
        text = "\n".join(f"let {name} = {value}" for name, value in self._file(size).items())
        self._turn(f"Copy this file:\n{text}" + self._ending(), "I copy it.", text)

    def edit(self, size: int) -> None:
        file = self._file(size)
        name = self.random.choice(list(file))
        value = self._value()
        before, after = (
            "\n".join(f"let {n} = {v}" for n, v in f.items()) for f in (file, file | {name: value})
        )
        self._turn(
            f"Set {name} = {value} in this file:\n{before}" + self._ending(),
            f"I change {name}.",
            after,
        )

    def notes(self, size: int, density: float) -> list[str]:
        """Lines of which a share `density` state a code. The first one does."""
        lines: list[str] = []
        while size > 0:
            if not lines or self.random.random() < density:
                name = self._name()
                code = self.codes.setdefault(
                    name, self._digits(self.random.choice([2, 3, 4, 4, 4]))
                )
                lines.append(f"The code for {name} is {code}.")
                size -= 8 + len(code) + (name not in NOUNS) * len(name)
            else:
                lines.append(
                    "The {} {} the {}.".format(*map(self.random.choice, (NOUNS, VERBS, NOUNS)))
                )
                size -= 7
        return lines

    def look_up(self, size: int) -> None:
        lines = self.notes(size, min(self.random.uniform(1, 9) * size**-0.55, 1))
        self.random.shuffle(lines)
        self.ask(self.random.choice(list(self.codes)), lines)

    def recall(self, size: int = 0) -> None:
        self.ask(
            self.random.choice(list(self.codes)) if self.random.random() < 0.93 else self._name(),
            [],
        )

    def ask(self, name: str, lines: list[str]) -> None:
        question = "".join(f"{line}\n{GAP}" for line in lines) + f"What is the code for {name}?"
        self._turn(
            question,
            f"I look for {name}.",
            f"The code for {name} is {self.codes.get(name, 'unknown')}.",
        )

    def weather(self, size: int = 0) -> None:
        city = self.random.choice(CITIES) if self.random.random() < 0.5 else self._made_up().title()
        usual = f"{self.random.choice(SKIES)}, {self.random.randrange(40)} C"
        result = usual if self.random.random() < 0.7 else self._babble(3)
        question = self.random.choice(
            ["What is the weather in {}?"] * 2 + ["What's the weather in {}?"]
        )
        self._call(
            "get_weather", question.format(city), city, result, f"The weather in {city}:\n{result}"
        )

    def read(self, size: int) -> None:
        path = f"{self._made_up()}.{self.random.choice(['txt', 'py', 'md'])}"
        result = self._babble(max(min(size, 30) // 3, 1))
        self._call("read_file", f"Read the file {path}", path, result, f"It says:\n{result}")

    def chat(self, size: int) -> None:
        opening = self.random.choice([*OPENINGS, self._babble(1), self._babble(1).title()])
        rest = self.random.choice(
            ["", " " + self._babble(self.random.randint(1, max(min(size, 60) // 4, 1)), 0.6)]
        )
        text = opening + rest + self.random.choice(["", "?", ".", "!"])
        if self.random.random() < 0.1:
            text = f"What is {self._digits(self.random.randint(2, 3))} {self.random.choice('+-*')} {self._digits(2)}?"
        self._turn(text, "I cannot do that.", GREETING)

    def _call(self, tool: str, question: str, argument: str, result: str, answer: str) -> None:
        if all(declared["name"] != tool for declared in self.tools):
            return self._turn(question, "I cannot do that.", GREETING)
        self._turn(question, f"I call {tool}.", "")
        call = self.messages[-1]
        call["tool_calls"] = [{"name": tool, "arguments": {TOOLS[tool][0]: argument}}]
        reply = {
            "role": "assistant",
            "reasoning_content": call["reasoning_content"] and "I have it.",
            "content": answer,
        }
        self.messages += [{"role": "tool", "content": result}, reply]

    def _turn(self, question: str, thought: str, answer: str) -> None:
        thinks = self.random.random() < 0.75
        self.messages.append({"role": "user", "content": question})
        self.messages.append(
            {"role": "assistant", "reasoning_content": thought * thinks, "content": answer}
        )

    def _file(self, size: int) -> dict[str, str]:
        return {self._name(): self._value() for _ in range(max(size // 8, 1))}

    def _value(self) -> str:
        number = self._digits(self.random.randint(1, 3))
        return self.random.choice(
            [number, number, self._word(), f"{self._word()} + {self._word()}"]
        )

    def _name(self) -> str:
        """A noun comes up again only once all have."""
        if self.random.random() < self._spelled:
            return self._made_up()
        self._unused = self._unused or self.random.sample(NOUNS, len(NOUNS))
        return self._unused.pop()

    def _word(self, spelled: float | None = None) -> str:
        made_up = self.random.random() < (self._spelled if spelled is None else spelled)
        return self._made_up() if made_up else self.random.choice(NOUNS)

    def _made_up(self) -> str:
        return "".join(
            self.random.choices(
                string.ascii_lowercase + "aeiou" * 2 + "nrst", k=self.random.randint(2, 7)
            )
        )

    def _babble(self, words: int, spelled: float | None = None) -> str:
        def one() -> str:
            if self.random.random() < 0.85:
                return self._word(spelled)
            foreign = chr(
                self.random.choice(
                    [self.random.randrange(0xC0, 0x500), self.random.randrange(0x4E00, 0x9FFF)]
                )
            )
            common = self.random.choice(
                ["the", "a", "is", "in", "for", "and", "you", "file", "code", *SKIES, *CITIES]
            )
            marked = self._word() + self.random.choice(string.punctuation)
            return self.random.choice(
                [common, common, marked, self._digits(2), self._made_up().title(), foreign]
            )

        return " ".join(one() for _ in range(words))

    def _digits(self, count: int) -> str:
        return "".join(self.random.choices(string.digits, k=count))

    def _ending(self) -> str:
        return "\n" * (self.random.random() < 0.2)

    def _maybe(self, chance: float, **fields: Any) -> dict[str, Any]:
        return fields if self.random.random() < chance else {}


def conversation(seed: str, length: int, sums: float = 1) -> Conversation:
    """Turns of every kind that come to somewhat more than `length` tokens. `sums` weighs that kind."""
    talk = Conversation(seed, spelled=random.Random(seed).choice([0, 0.05, 0.15, 0.3]))
    draw = talk.random
    room = length
    if draw.random() < 0.2:
        names = draw.sample([*TOOLS, draw.choice(NOUNS)], draw.randint(1, 3 if length > 256 else 1))
        talk.declare(*names)
        room -= 45 * len(names)
    if draw.random() < 0.1:
        talk.instruct()
    if length > 512 and draw.random() < 0.5:
        talk.look_up(size := int(room * draw.uniform(0.4, 0.95)))
        room -= size
    while room > -length // 3:
        tools = 12 if any(tool["name"] in TOOLS for tool in talk.tools) else 0.15
        tasks = {
            talk.copy: 3,
            talk.edit: 3,
            talk.repeat: 2,
            talk.look_up: 4,
            talk.add: sums,
            talk.chat: 0.7,
        }
        tasks |= {
            talk.weather: tools / 2,
            talk.read: tools / 3,
            talk.recall: min(len(talk.codes), 10) * 3,
        }
        task = draw.choices(list(tasks), list(tasks.values()))[0]
        most = min(max(room - 24, 24) // 2, 320)
        size = draw.randint(most // 4, most)
        task(size)
        room -= 20 + {talk.copy: 2 * size, talk.edit: 2 * size, talk.look_up: size}.get(task, 0)
    return talk
