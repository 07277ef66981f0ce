"""Does each trial's damage, in its place and at its moment."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

from experiments.damage import RollBack
from experiments.deployment import Deployment, after_each_chunk
from experiments.page_edits import Page, PoolEditor, edit_file, edit_host_page, edited_parcel
from experiments.trials.plans import Trial
from kvstore.prefix_tree import PrefixTree
from kvstore.storage.objects import ROOT
from serving.engine.runner import ModelRunner
from serving.protocol.messages import EngineRequest, Role
from serving.scheduler.commands import AnyCommand, Chunk, Commit, DecodeRow, DecodeStep, StepResult
from serving.scheduler.request import Emit, Request
from serving.scheduler.storage.base import Prompt
from sharding.layer_split import LayerSplit


@dataclass
class Victim:
    """A request whose damage is still to come, as decode's steps have described it."""

    trial: Trial
    slots: list[int] = field(default_factory=list)
    num_rows: int = 0


class Injector:
    """It knows a request by its seed. Sampling is greedy, so the seed is only a label."""

    def __init__(self, prefill: ModelRunner, decode: ModelRunner, store: Path | None) -> None:
        """`store` is the folder of prefill's storage tier."""
        self._prefill = prefill
        self._decode = decode
        self._store = store
        self._runners: dict[Role, ModelRunner] = {"prefill": prefill, "decode": decode}
        self._editors = {
            role: PoolEditor(runner.pools[role]) for role, runner in self._runners.items()
        }
        self._victims: dict[int, Victim] = {}  # By seed.
        self.tries = defaultdict[int, list[Request]](list)  # Decode's requests, by seed.
        # By the salt of each trial that has had its damage: whether any but the MTP layer changed.
        self.changed_model: dict[str, bool] = {}

    @contextlib.contextmanager
    def watching_runners(self) -> Iterator[None]:
        """Enter it before the runners are deployed."""
        with after_each_chunk(self._prefill, self._after_chunk):
            run = self._decode.run

            def run_and_damage(command: AnyCommand) -> object:
                if isinstance(command, Commit):
                    self._before_commit(command)
                result = run(command)
                if isinstance(command, DecodeStep):
                    assert isinstance(result, Future)
                    self._after_step(command, result)
                return result

            with mock.patch.object(self._decode, "run", run_and_damage):
                yield

    @contextlib.contextmanager
    def watching_requests(self, server: Deployment) -> Iterator[None]:
        submit = server.decode.scheduler.submit

        def submit_and_record(engine_request: EngineRequest, emit: Emit) -> Request:
            request = submit(engine_request, emit)
            self.tries[engine_request.sampling.seed].append(request)
            return request

        with mock.patch.object(server.decode.scheduler, "submit", submit_and_record):
            yield

    def damage_when_running(self, trial: Trial, seed: int) -> None:
        self._victims[seed] = Victim(trial)

    def damage_cached(self, trial: Trial, server: Deployment, earlier_seed: int) -> None:
        """It also evicts the copies that would be read first. The server must be idle."""
        request = self.tries[earlier_seed][-1]
        keys = request.keys
        prefill = server.prefill.scheduler
        decode_trees = server.decode.scheduler.trees
        nearer_tiers = [] if trial.decode_has_copy else list(decode_trees)
        match trial.place:
            case "decode's pool":
                (rank,) = [rank for rank, tree in enumerate(decode_trees) if tree.has(keys[0])]
                self._edit_pool("decode", trial, decode_trees[rank].match(keys)[trial.page], rank)
                return
            case "prefill's pool":
                self._edit_pool("prefill", trial, prefill.tree.match(keys)[trial.page])
            case "host tier":
                nearer_tiers.append(prefill.tree)
                slot = prefill.host.tree.match(keys)[trial.page]
                host_pool = server.prefill_executor.host_pool
                edit_host_page(host_pool, slot, lambda page: self._edit(trial, page))
            case "storage":
                nearer_tiers += [prefill.tree, prefill.host.tree]
                self._edit_file(trial, request)
        server.on_loop(lambda: _evict(nearer_tiers, keys[0]))

    def _edit_file(self, trial: Trial, request: Request) -> None:
        storage = self._prefill.storage
        assert self._store and storage and storage.store
        prompt = Prompt(request.engine_request.salt, request.salt, request.keys)
        names = storage.store.names(prompt.run(range(trial.page, trial.page + 1)))
        assert names
        file = self._store / ROOT / "pages" / str(names[0])
        edit_file(file, storage, lambda page: self._edit(trial, page))

    def _after_chunk(self, chunk: Chunk) -> None:
        victim = self._victims.get(chunk.sampling.seed)
        if victim is None or victim.trial.place != "prefill's pool":
            return
        page = victim.trial.page
        page_end = (page + 1) * self._prefill.limits["prefill"].page_size
        if chunk.next_token is None or chunk.start + len(chunk.tokens) >= page_end:
            del self._victims[chunk.sampling.seed]
            self._edit_pool("prefill", victim.trial, chunk.slots[page])

    def _before_commit(self, commit: Commit) -> None:
        for seed, victim in list(self._victims.items()):
            tries = self.tries.get(seed)
            cache = tries[-1].cache if tries and victim.trial.place == "parcel" else None
            if cache is None or cache.rank != commit.rank:
                continue
            slot = cache.page_table.slots[victim.trial.page]
            if slot in commit.slots:
                del self._victims[seed]
                self._edit_parcel(victim.trial, commit, commit.slots.index(slot))

    def _after_step(self, step: DecodeStep, ended: Future[list[list[StepResult]]]) -> None:
        for rank, rows in enumerate(step.ranks):
            for index, row in enumerate(rows):
                victim = self._victims.get(row.sampling.seed)
                if victim and victim.trial.place == "decode's pool":
                    self._after_row(victim, rank, row, ended.result()[rank][index])

    def _after_row(self, victim: Victim, rank: int, row: DecodeRow, result: StepResult) -> None:
        if row.start:
            victim.num_rows = row.start.position
        victim.num_rows += len(result.tokens)
        victim.slots[row.first_page :] = row.slots
        trial = victim.trial
        if victim.num_rows < trial.rows_before_damage:
            return
        del self._victims[row.sampling.seed]
        if isinstance(
            trial.edit, RollBack
        ):  # A step may finish more rows than the plan waited for.
            page_size = trial.edit.layout.page_size
            rows_in_page = min(victim.num_rows - trial.page * page_size, page_size)
            trial = replace(trial, edit=replace(trial.edit, num_rows=rows_in_page))
        self._edit_pool("decode", trial, victim.slots[trial.page], rank)

    def _edit_pool(self, role: Role, trial: Trial, slot: int, rank: int | None = None) -> None:
        """Only one of the devices that have a copy of each layer gets the damage."""
        num_ranks, tp_size = self._runners[role].mesh.devices.shape
        any_rank, replica = divmod(trial.device % (num_ranks * tp_size), tp_size)
        rank = any_rank if rank is None else rank
        self._editors[role].edit(slot, lambda page: self._edit(trial, page), rank, replica)

    def _edit_parcel(self, trial: Trial, commit: Commit, index: int) -> None:
        assert self._decode.decode_executor
        staged = self._decode.decode_executor._parcels._importer._staged  # type: ignore[attr-defined]
        pool = self._prefill.pools["prefill"]
        if self._prefill is self._decode:
            split = pool.split  # The parcel is still as prefill's pool has it.
            copy = commit.rank
        else:
            split = LayerSplit()
            copy = commit.rank * self._decode.mesh.devices.shape[1]  # The rank's first device.
        staged[commit.parcel] = edited_parcel(
            staged[commit.parcel],
            pool.layout,
            split,
            copy,
            index,
            lambda page: self._edit(trial, page),
        )

    def _edit(self, trial: Trial, page: Page) -> None:
        num_draft_layers = len(self._decode.model.config.mtp_layers)

        def model_layers() -> list[bytes]:
            return [array[: len(array) - num_draft_layers].tobytes() for array in page.values()]

        before = model_layers()
        trial.edit(page)
        self.changed_model[trial.salt] = model_layers() != before


def _evict(trees: list[PrefixTree], first_key: bytes) -> None:
    for tree in trees:
        for slot in tree.match([first_key]):
            tree.drop_branch(slot)
