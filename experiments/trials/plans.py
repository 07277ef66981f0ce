"""What one trial damages, and when. Its place and its number decide all of it."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from experiments.damage import Kind, RollBack, WrongPages, flip_bit, overwrite
from experiments.page_edits import Edit
from experiments.trials.questions import Ending, Question
from kvstore.layout import PageLayout

type Place = Literal["prefill's pool", "decode's pool", "host tier", "storage", "parcel"]
type Target = Literal[
    "cached prompt",  # A page that an earlier request left.
    "cached reply",  # The same, and decode wrote it.
    "running prompt",  # A full page of the request's own prompt.
    "partial page",  # Its prompt's last page.
    "running reply",  # A page that decode has written for it, or is writing.
]
type Fault = Literal[
    "flipped bit", "foreign rows", "foreign page", "zeroed page", "stale page", "rolled-back page"
]

TARGETS: dict[Place, tuple[Target, ...]] = {
    "prefill's pool": ("cached prompt", "running prompt", "partial page"),
    "decode's pool": get_args(Target.__value__),
    "host tier": ("cached prompt",),
    "storage": ("cached prompt",),
    "parcel": ("running prompt", "partial page"),
}
FAULTS: tuple[Fault, ...] = get_args(Fault.__value__)
# Each of these comes with its own checksums. With "foreign rows" the page keeps those that it had.
WHOLE_PAGES: dict[Fault, Kind] = {
    "foreign page": "foreign",
    "zeroed page": "zeroed",
    "stale page": "stale",
}
# Damage in mid-reply leaves at least this many tokens to come, so later steps read the page.
TOKENS_AFTER_DAMAGE = 9


@dataclass(frozen=True)
class Trial:
    number: int
    place: Place
    target: Target
    fault: Fault
    ending: Ending
    is_streamed: bool
    question: Question
    earlier_question: Question  # It fills the caches, if the target is cached.
    page: int
    edit: Edit
    rows_before_damage: int  # For a running request on decode: how many must be final by then.
    # Whether decode keeps its own copy of a page that is damaged on prefill. It then never sees
    # the damaged one.
    decode_has_copy: bool
    device: int  # Chooses among the devices that have a copy of a slot.

    @property
    def is_cached(self) -> bool:
        return self.target in ("cached prompt", "cached reply")

    @property
    def salt(self) -> str:
        return f"{self.place} {self.number}"


@dataclass(frozen=True)
class Planner:
    layout: PageLayout
    questions: Mapping[Ending, Sequence[Question]]
    wrong_pages: WrongPages

    def plan(
        self,
        place: Place,
        number: int,
        target: Target | None = None,
        ending: Ending | None = None,
    ) -> Trial:
        """Faults and targets take turns. The rest is drawn at random, unless it is given."""
        rng = random.Random(f"{place} {number}")
        fault = FAULTS[number % len(FAULTS)]
        targets = TARGETS[place]
        target = target or targets[number // len(FAULTS) % len(targets)]
        if target == "cached reply":
            ending = "stop token"  # Only a completion's prompt can end in mid-reply.
        if ending is None:
            endings: list[Ending] = list(self.questions)
            ending = endings[rng.randrange(len(endings))]
        earlier_question = rng.choice(self.questions[ending])
        question = earlier_question
        if target == "cached reply":
            question = question.continued(len(question.answer.tokens) - TOKENS_AFTER_DAMAGE)

        num_rows = len(question.prompt)
        if place == "decode's pool" and not target.startswith("cached"):
            num_rows += rng.randint(1, len(question.answer.tokens) - TOKENS_AFTER_DAMAGE)
        page = rng.choice(self._pages(target, len(earlier_question.prompt), num_rows))
        rows_in_page = min(num_rows - page * self.layout.page_size, self.layout.page_size)
        return Trial(
            number=number,
            place=place,
            target=target,
            fault=fault,
            ending=ending,
            is_streamed=rng.random() < 0.5,
            question=question,
            earlier_question=earlier_question,
            page=page,
            edit=self._edit(fault, page, rows_in_page, rng),
            rows_before_damage=num_rows,
            decode_has_copy=rng.random() < 0.5,
            device=rng.randrange(1 << 16),
        )

    def _pages(self, target: Target, prompt_length: int, num_rows: int) -> range:
        """Those that may be the target, if the request has `num_rows` final rows."""
        last_prompt_page = prompt_length // self.layout.page_size
        last_page = (num_rows - 1) // self.layout.page_size
        match target:
            case "cached prompt" | "running prompt":
                return range(last_prompt_page)
            case "partial page":
                return range(last_prompt_page, last_prompt_page + 1)
            case "cached reply":
                return range(last_prompt_page, last_page)
            case "running reply":
                return range(min(last_prompt_page + 1, last_page), last_page + 1)

    def _edit(self, fault: Fault, page: int, num_rows: int, rng: random.Random) -> Edit:
        if fault == "flipped bit":
            return flip_bit(self.layout, num_rows, rng)
        if fault == "rolled-back page":
            return RollBack(self.layout, kept_rows=rng.randrange(num_rows), num_rows=num_rows)
        if fault == "foreign rows":
            rows = [part.name for part in self.layout.parts]
            return overwrite(self.wrong_pages.get("foreign", page), rows)
        wrong_page = self.wrong_pages.get(WHOLE_PAGES[fault], page)
        return overwrite(wrong_page, list(wrong_page))
