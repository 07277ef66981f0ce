"""Held-out questions for the bundled model, each with its one correct reply.

Training never sees their seeds.
"""

from pathlib import Path
from typing import NamedTuple

from experiments.random_checkpoint import STOPS
from experiments.tiny.data import Transcripts
from experiments.tiny.transcripts import Dialogue
from glm_jax.checkpoint.files import BUNDLED, read_tokenizer
from sharding.arithmetic import ceil_div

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
        """`size` is the tokens in a file, or in a look-up's notes.

        A look-up asks for a code from the first quarter of its notes.
        """
        dialogue = Dialogue(f"held out {task} {number}")
        match task:
            case "look up":
                lines = dialogue.notes(size, density=0.1)
                names = list(dialogue.codes)
                early_names = names[: ceil_div(len(names), 4)]
                dialogue.ask(dialogue.random.choice(early_names), lines)
            case "call a tool" | "use its result":
                dialogue.declare(*dialogue.random.sample(["get_weather", "read_file"], 2))
                use_tool = dialogue.random.choice([dialogue.weather, dialogue.read])
                use_tool(size)
            case "copy":
                dialogue.copy(size)
            case "edit":
                dialogue.edit(size)
            case "repeat":
                dialogue.repeat(size)
            case "add":
                dialogue.add(size)
            case _:
                dialogue.chat(size)
        # With a tool, the messages are the question, the call, its result and the answer.
        reply_index = 3 if task == "use its result" else 1
        return self._exam(task, dialogue, reply_index)

    def on_one_document(self, number: int, size: int, questions: int) -> list[Exam]:
        """Look-ups on the same notes, whose replies are only the code.

        Each prompt runs up to the code, so it is prefill that finds the first digit.
        """
        dialogue = Dialogue(f"held out document {number}")
        exams = []
        lines = dialogue.notes(size, density=0.3)
        for name in list(dialogue.codes)[:questions]:
            dialogue.messages = []
            dialogue.ask(name, lines)
            task, prompt, reply = self._exam("look up", dialogue, reply_index=1)
            code_end = len(reply) - 2  # A full stop and the stop token follow the code.
            code_start = code_end - len(dialogue.codes[name])
            exams.append(Exam(task, prompt + reply[:code_start], reply[code_start:code_end]))
        return exams

    def _exam(self, task: str, dialogue: Dialogue, reply_index: int) -> Exam:
        """The exam whose correct reply is the dialogue's message at `reply_index`."""
        thinks = bool(dialogue.messages[reply_index]["reasoning_content"])
        marked_prompt = self._transcripts.template.encode(
            dialogue.messages[:reply_index], tools=dialogue.tools, enable_thinking=thinks
        )
        prompt = [token for token in marked_prompt if token != self._transcripts.gap_token]
        stop_tokens = {self.vocabulary.control[stop] for stop in STOPS}
        reply = []
        for token in self._transcripts.encode(dialogue)[len(marked_prompt) :]:
            reply.append(token)
            if token in stop_tokens:
                break
        return Exam(task, prompt, reply)
