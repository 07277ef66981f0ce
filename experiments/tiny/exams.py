"""Held-out questions for the bundled model, each with the one right reply. Training never sees their seeds."""

import itertools
from pathlib import Path
from typing import NamedTuple

from experiments.random_checkpoint import STOPS
from experiments.tiny.data import Transcripts
from experiments.tiny.transcripts import Conversation
from glm_jax.checkpoint.files import BUNDLED, read_tokenizer

TASKS = (
    "look up",
    "copy",
    "edit",
    "repeat",
    "add",
    "call a tool",
    "use its result",
    "anything else",
)


class Exam(NamedTuple):
    task: str
    prompt: list[int]
    reply: list[int]  # With its stop token.


class Exams:
    def __init__(self, model: str = BUNDLED) -> None:
        self._transcripts = Transcripts(read_tokenizer(Path(model)))
        self.vocabulary = self._transcripts.vocabulary

    def make(self, task: str, number: int, size: int) -> Exam:
        """`size` is the tokens in a look-up's notes or in a file. A look-up asks about the first quarter of them."""
        talk = Conversation(f"held out {task} {number}")
        if task == "look up":
            lines = talk.notes(size, density=0.1)
            talk.ask(talk.random.choice(list(talk.codes)[: -(-len(talk.codes) // 4)]), lines)
        elif task in ("call a tool", "use its result"):
            talk.declare(*talk.random.sample(["get_weather", "read_file"], 2))
            talk.random.choice([talk.weather, talk.read])(size)
        else:
            simple = {"copy": talk.copy, "edit": talk.edit, "repeat": talk.repeat, "add": talk.add}
            simple.get(task, talk.chat)(size)
        return self._exam(task, talk, 3 if task == "use its result" else 1)

    def on_one_document(self, number: int, size: int, questions: int) -> list[Exam]:
        """Look-ups on the same notes. Each prompt ends just before the code, so prefill finds its first digit."""
        talk = Conversation(f"held out document {number}")
        exams = []
        lines = talk.notes(size, density=0.3)
        for name in list(talk.codes)[:questions]:
            talk.messages = []
            talk.ask(name, lines)
            task, prompt, reply = self._exam("look up", talk, 1)
            lead = (
                len(reply) - len(talk.codes[name]) - 2
            )  # After the code come a full stop and the stop token.
            exams.append(Exam(task, prompt + reply[:lead], reply[lead:-2]))
        return exams

    def _exam(self, task: str, talk: Conversation, turn: int) -> Exam:
        thinks = bool(talk.messages[turn]["reasoning_content"])
        gap = self._transcripts.gap
        asked = self._transcripts.template.encode(
            talk.messages[:turn], tools=talk.tools, enable_thinking=thinks
        )
        rest = self._transcripts.encode(talk)[len(asked) :]
        stops = {self.vocabulary.control[stop] for stop in STOPS}
        length = len(list(itertools.takewhile(lambda token: token not in stops, rest))) + 1
        return Exam(task, [token for token in asked if token != gap], rest[:length])
