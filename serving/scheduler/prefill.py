"""Prefill's scheduler: matches both cache tiers, and packs chunks of several requests into a step."""

import bisect
import functools
import math
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvstore.host_tier import HostTier, PageCopy
from kvstore.lineage import Invalidation, Lineage
from kvstore.prefix_tree import PageTable
from serving.errors import RequestError, invalid, not_finite, too_long, unavailable
from serving.protocol.messages import PrefillResult
from serving.protocol.sampling import Token
from serving.protocol.scores import ScoreBlock, pack_scores
from serving.scheduler.base import Commands, Limits
from serving.scheduler.blame import bars_on_everything
from serving.scheduler.commands import Chunk, PrefillStep, Source, WriteBack
from serving.scheduler.handoff import FirstToken, Open, Purge, Purged, State, ToDecode, ToPrefill
from serving.scheduler.interfaces import Clock, Executor, Link
from serving.scheduler.keys import Keys
from serving.scheduler.pace import Pace
from serving.scheduler.rooms import Rooms
from serving.scheduler.sender import DECODE_ABORTED, OutgoingAttempt, Sender

COUNTED = (
    "num_requests", "num_aborted_requests", "prefill_steps",
    "prompt_tokens", "cached_tokens", "load_back_tokens", "monitor_audit_tokens",
)  # fmt: skip
ANNOUNCED_BARS = (
    16  # With every first token, so that they reach the decode workers that have copies.
)
HUNG_UP = unavailable("the request was aborted on the prefill worker")
TOO_SLOW = unavailable("overloaded: the prompt cannot be prefilled within the prefill timeout")


@dataclass(frozen=True)
class PrefillLimits:
    step_tokens: int
    step_tiles: int  # A chunk takes whole tiles.
    step_requests: int
    step_pages: int  # The most that a step's requests may have between them.
    tile: int
    room_timeout: float


@dataclass(eq=False)
class Task:
    """An attempt's work. It holds pages from its admission until it has offered the last."""

    attempt: OutgoingAttempt
    keys: list[bytes]
    deadline: float
    page_table: PageTable
    load: PageCopy = field(default_factory=PageCopy)
    owed: int = (
        0  # Tokens that, when it arrived, were neither cached nor another task's to compute.
    )
    cached: int = 0
    computed: int = 0  # Tokens whose rows are on the device, or will be once `load` is done.
    scores: list[ScoreBlock] = field(default_factory=list)

    @property
    def remaining(self) -> int:
        return len(self.attempt.opening.tokens) - self.computed


class PrefillScheduler:
    """Call `plan` after any other method."""

    def __init__(
        self,
        limits: Limits,
        prefill_limits: PrefillLimits,
        host_tier: HostTier,
        clock: Clock,
        executor: Executor,
        link: Link[ToDecode],
        sources: tuple[Source, ...],
    ) -> None:
        self.limits = limits
        self.prefill_limits = prefill_limits
        self.clock = clock
        self.link = link
        self.commands = Commands(limits, clock, executor)
        self.invalidations = host_tier.device.invalidations
        self._announced = deque[Invalidation](maxlen=ANNOUNCED_BARS)
        self.tree = host_tier.device
        self.host = host_tier
        self.sender = Sender(limits, clock, self.commands, link, sources)
        self.rooms = Rooms(clock, 8 * limits.queue, prefill_limits.room_timeout)
        self.queue: list[Task] = []
        self.running: list[Task] = []
        self._stepping: list[Task] = []
        self.keys = Keys(limits.page_size, (self.tree, self.host.tree))
        self._pace = Pace(clock)
        self._counts = Counter[str]()

    def receive(self, peer: str, message: ToPrefill) -> None:
        if isinstance(message, Purge):
            self._bar(message.invalidations)
            self.link.send(peer, Purged(message.ticket))
        elif not isinstance(message, Open):
            self.sender.receive(peer, message)
        elif attempt := self.sender.open(peer, message, lambda error: self._end(task, error)):
            self._counts["num_requests_total"] += 1
            self._bar(message.invalidations)
            keys = [] if message.audit else self._keys(message.salt, message.tokens)
            task = Task(
                attempt, keys, self.clock.now() + message.seconds, PageTable(self.tree, [], 0)
            )
            task.owed = self._owed(task)
            refusal = self._refusal(task)
            # A request that was preempted or is audited has no room, and goes before new work.
            bisect.insort(self.queue, task, key=lambda t: t.attempt.opening.room is not None)
            if refusal:
                self.sender.abort(attempt, refusal)

    def hang_up(self, room: int) -> None:
        if self.rooms.abandon(room):
            for task in [t for t in (*self.queue, *self.running) if t.attempt.opening.room == room]:
                self.sender.abort(task.attempt, HUNG_UP)

    def tick(self) -> None:
        self.commands.check_progress()
        self.sender.tick()
        now = self.clock.now()
        tasks = [*self.queue, *self.running]
        self.rooms.expire({task.attempt.opening.room for task in tasks})
        for task in tasks:
            if now >= task.deadline:
                self.sender.abort(task.attempt, unavailable("timed out on the prefill worker"))

    def plan(self) -> None:
        for task in list(self.running):
            finished = (
                task.computed // self.limits.page_size
                if task.attempt.opening.audit
                else task.page_table.shared
            )
            self.sender.offer(
                task.attempt,
                task.page_table,
                finished if task.remaining else len(task.page_table.pages),
            )
            first = task.attempt.first
            if first and self.sender.offered_all(task.attempt):
                self._end(task, PrefillResult(first.token, first.cached_tokens))
        for copy in self.host.begin_saves():
            self.commands.issue(WriteBack(copy), lambda _, copy=copy: self.host.end_save(copy))  # type: ignore[misc]
        if not self._stepping:
            self._step()
        if not (self.running or self.commands):
            self.tree.check_idle()
            self.host.tree.check_idle()

    def flush(self, namespace: str | None = None) -> None:
        self.keys.flush(namespace)

    def stats(self) -> dict[str, float]:
        return {f"{name}_total": self._counts[f"{name}_total"] for name in COUNTED} | {
            "num_running_reqs": len(self.running),
            "num_queue_reqs": len(self.queue),
            "kv_pages_in_use": self.tree.in_use,
            "kv_host_pages_in_use": self.host.tree.in_use,
            "token_usage": self.tree.in_use / self.limits.pages,
            "cache_hit_rate": self._counts["cached_tokens_total"]
            / max(self._counts["prompt_tokens_total"], 1),
        }

    def _keys(self, salt: str, tokens: tuple[int, ...]) -> list[bytes]:
        return self.keys.extend([], self.keys.salt(salt), tokens)

    def _bar(self, invalidations: Iterable[Invalidation]) -> None:
        """A task that has read a barred page goes on. Its first token names the bar, and decode then asks again."""
        news = [
            invalidation for invalidation in invalidations if self.invalidations.add(invalidation)
        ]
        if news:
            self._announced.extend(invalidation for invalidation in news if invalidation.corrupt)
            self.tree.drop_invalidated()
            self.host.tree.drop_invalidated()

    def _refusal(self, task: Task) -> RequestError | None:
        limits = self.limits
        opening = task.attempt.opening
        tokens = task.attempt.opening.tokens
        if opening.fingerprint != limits.fingerprint:
            return unavailable(
                "the prefill and decode workers differ in weights, dtype, page size, drafts or version"
            )
        if len(tokens) > limits.context_length:
            return too_long(len(tokens), limits.context_length)
        in_vocabulary = tokens and min(tokens) >= 0 and max(tokens) < limits.vocab_size
        if not in_vocabulary or not 0 <= opening.first_page < limits.pages_for(len(tokens)):
            return invalid("the attempt's tokens or pages are out of range")
        if self.rooms.is_abandoned(opening.room):
            return HUNG_UP
        if opening.room is None:
            return None  # It resumes, ahead of the queue.
        if len(self.queue) >= limits.queue:
            return unavailable(f"overloaded: {len(self.queue)} requests are waiting")
        ahead = sum(min(other.owed, other.remaining) for other in (*self.running, *self.queue))
        return (
            TOO_SLOW
            if self._pace.is_too_slow(ahead + task.owed, task.deadline, contended=ahead > 0)
            else None
        )

    def _owed(self, task: Task) -> int:
        keys = self._usable_keys(task)
        known = max(len(self.tree.match(keys)), len(self.host.tree.match(keys)))
        for other in (*self.running, *self.queue):
            while known < min(len(keys), len(other.keys)) and keys[known] == other.keys[known]:
                known += 1
        return len(task.attempt.opening.tokens) - known * self.limits.page_size

    def _step(self) -> None:
        tokens = self.prefill_limits.step_tokens
        tiles = self.prefill_limits.step_tiles
        pages = set[int]()
        chunks: dict[Task, Chunk] = {}
        for task in [*(t for t in self.running if t.remaining), *self.queue]:
            opening = task.attempt.opening
            full = not tokens or not tiles or len(chunks) == self.prefill_limits.step_requests
            if full or (
                chunks
                and len(pages) + self.limits.pages_for(len(opening.tokens))
                > self.prefill_limits.step_pages
            ):
                break
            if not task.page_table.pages and not self._admit(task):
                if task.attempt.state is State.OPEN and not self._awaits_another(task):
                    break  # It waits for pages, and nothing may overtake it.
                continue
            start = task.computed
            end = task.computed + min(task.remaining, tokens, tiles * self.prefill_limits.tile)
            reach = tuple(task.page_table.pages[: self.limits.pages_for(end)])
            next_token = opening.tokens[end] if end < len(opening.tokens) else None
            chunks[task] = Chunk(
                opening.tokens[start:end],
                start,
                reach,
                opening.sampling,
                next_token,
                opening.scores_prompt,
            )
            tokens = tokens - (end - start)
            tiles = tiles - -(-(end - start) // self.prefill_limits.tile)
            pages.update(reach)
        if chunks:
            self._stepping = list(chunks)
            self._counts["prefill_steps_total"] += 1
            load = PageCopy(
                *(sum((getattr(t.load, side) for t in chunks), ()) for side in ("device", "host"))
            )
            then = functools.partial(self._stepped, chunks, self.clock.now())
            self.commands.issue(PrefillStep(tuple(chunks.values()), load), then)

    def _usable_keys(self, task: Task) -> list[bytes]:
        """Scores need every position's logits, which no cache holds."""
        return [] if task.attempt.opening.scores_prompt else task.keys

    def _awaits_another(self, task: Task) -> bool:
        """Whether a running task is about to share this one's next missing page."""
        keys = self._usable_keys(task)
        i = len(self.tree.match(keys))
        return i < len(keys) and any(other.keys[i : i + 1] == [keys[i]] for other in self.running)

    def _admit(self, task: Task) -> bool:
        keys = self._usable_keys(task)
        size = self.limits.page_size
        length = len(task.attempt.opening.tokens)
        cached = self.tree.match(keys)
        total = self.limits.pages_for(length)
        if self._awaits_another(task) or not self.tree.fits(cached, total - len(cached)):
            return False
        task.cached = size * max(len(cached), len(self.host.tree.match(keys)))
        if self._pace.is_too_slow(
            length - task.cached, task.deadline, contended=len(self.queue) > 1
        ):
            self.sender.abort(task.attempt, TOO_SLOW)
            return False
        task.page_table = PageTable.reserve(self.tree, cached, total)
        task.computed = task.cached
        task.load = self.host.begin_load(task.page_table, keys)
        task.page_table.add_lineage(Lineage.of(self.clock.random_id(), task.cached // size, total))
        self.queue.remove(task)
        self.running.append(task)
        self._counts.update(
            {
                "monitor_audit_tokens_total"
                if task.attempt.opening.audit
                else "prompt_tokens_total": length
            },
            cached_tokens_total=task.cached,
            load_back_tokens_total=size * len(task.load.host),
        )
        return True

    def _stepped(self, chunks: dict[Task, Chunk], began: float, results: list[list[Token]]) -> None:
        self._stepping = []
        if sum(len(chunk.tokens) for chunk in chunks.values()) == self.prefill_limits.step_tokens:
            self._pace.observe(self.prefill_limits.step_tokens, began)
        for (task, chunk), tokens in zip(chunks.items(), results, strict=True):
            self.host.end_load(task.load)
            task.load = PageCopy()
            task.computed = task.computed + len(chunk.tokens)
            task.scores += pack_scores(tokens if task.remaining else tokens[:-1])
            task.page_table.publish(task.keys, task.computed // self.limits.page_size)
            self.host.save(task.page_table, task.keys)
            if (
                task not in self.running
            ):  # Aborted during the step. What it finished stays in the cache.
                task.page_table.release()
            elif not all(math.isfinite(token.logprob) for token in tokens):
                self._bar(bars_on_everything(task.page_table.lineage))
                self.sender.abort(task.attempt, not_finite())
            elif not task.remaining:
                self._hand_over(task, tokens[-1])

    def _hand_over(self, task: Task, token: Token) -> None:
        opening = task.attempt.opening
        invalidations = (
            *self.invalidations.on(task.page_table.lineage),
            *self.invalidations.on(opening.cached),
            *self._announced,
        )
        self.sender.hand_over(
            task.attempt,
            FirstToken(opening.ticket, token, tuple(task.scores), task.cached, invalidations),
        )

    def _end(self, task: Task, outcome: PrefillResult | RequestError) -> None:
        if task not in (held := self.running if task in self.running else self.queue):
            return  # Its attempt was aborted after the last offer.
        held.remove(task)
        self._counts["num_aborted_requests_total"] += isinstance(outcome, RequestError)
        if task not in self._stepping:
            task.page_table.release()
        if outcome is DECODE_ABORTED:
            outcome = PrefillResult(token=None)
        self.rooms.settle(task.attempt.opening.room, outcome)
