"""Trains the bundled model on transcripts that it generates. That takes about an hour on 2 cores.

    python -m experiments.train_tiny --output_dir DIR

DIR/model is the result, in the Hub's layout. After an interruption, the same command resumes from
DIR/state.
"""

import ctypes
import functools
import json
import platform
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import Mesh
from tqdm import tqdm

from experiments import random_checkpoint, report
from experiments.tiny.data import TEMPLATE, Examples, Transcripts, make_tokenizer
from experiments.tiny.network import EMBEDDING, Indexing, Network, Weights, from_hub, to_hub
from glm_jax.config import Config
from sharding.mesh import BY_RANK, DATA, EVERYWHERE, make_mesh, program

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type TrainState = tuple[Weights, optax.OptState]
# A row for each save: the step, and then the mean losses since the previous save.
type History = list[list[float]]

SPEC = random_checkpoint.spec_of("tiny")
SETTINGS = random_checkpoint.BASE | SPEC["config"]
CONFIG = Config.model_validate(SETTINGS)
# These matrices are too small for a CPU's threads to share, so each core takes half of a batch.
DEVICES = 2
SAVE_EVERY = 250
WARMUP_STEPS = 50
DRAFT_LOSS_WEIGHT = 0.2
# The numbers of glibc's mallopt options.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
M_ARENA_MAX = -8


class Stage(NamedTuple):
    steps: int
    batch: int
    length: int
    indexing: Indexing
    drafts: int
    rates: tuple[float, float]  # The share of the full learning rate at its first and last step.
    # How often a turn is an addition. An addition teaches one token where a copy teaches hundreds,
    # so additions get a stage of their own.
    add_weight: float = 1


# As GLM-5 was trained: dense attention first, then an indexer that imitates it, and then both
# together on longer text.
STAGES = (
    Stage(3000, 16, 128, "off", 0, (1, 1)),
    Stage(1000, 8, 320, "learning", 1, (1, 0.7)),
    Stage(500, 4, 768, "on", 3, (0.6, 0.25)),
    Stage(200, 2, 2304, "on", 2, (0.25, 0.01)),
    Stage(400, 12, 128, "on", 2, (0.2, 0.05), add_weight=20),
    Stage(30, 2, 2304, "on", 2, (0.05, 0), add_weight=4),
    Stage(360, 4, 512, "on", 2, (0.12, 0), add_weight=3),
)
QUICK_STAGES = (Stage(8, 2, 128, "on", 1, (1, 1)),)


def initial_weights() -> Weights:
    tensors = dict(random_checkpoint.weights(SETTINGS, np.random.default_rng(SPEC["seed"])))
    for name in tensors:
        if name.endswith("bias"):
            tensors[name] *= 0
        elif "q_b_proj" in name:
            tensors[name] /= 4
    return from_hub(tensors, CONFIG.n_routed_experts)


def make_optimizer() -> optax.GradientTransformation:
    def group_of(name: str, weight: jax.Array) -> str:
        if name == EMBEDDING:
            return "embedding"
        if weight.ndim == 2 and not name.endswith(("gate.weight", "weights_proj.weight")):
            return "matrix"
        return "rest"

    def groups(weights: Weights) -> dict[str, str]:
        return {name: group_of(name, weight) for name, weight in weights.items()}

    optimizers = {
        "matrix": optax.contrib.muon(0.012, beta=0.9, weight_decay=0.03),
        "embedding": optax.adam(0.02, b2=0.98),
        "rest": optax.adam(0.003, b2=0.98),
    }
    return optax.partition(optimizers, groups)


def losses(weights: Weights, batch: Examples, stage: Stage) -> tuple[jax.Array, jax.Array]:
    """The loss to minimise, and the cross-entropy of the model and of each draft step."""
    network = Network(CONFIG, weights, jnp.asarray(batch.positions), stage.indexing)
    entropies = []
    for ahead, logits in enumerate(network.logits(jnp.asarray(batch.tokens), stage.drafts), 1):
        labels = batch.tokens[:, ahead:]
        by_token = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-ahead], labels)
        loss_mask = batch.spoken[:, ahead:]
        total = jnp.sum(by_token * loss_mask)
        tokens_per_device = jax.lax.pmean(loss_mask.sum(), DATA)
        entropies.append(total / jnp.maximum(tokens_per_device, 1))
    model_entropy, *draft_entropies = entropies
    loss = model_entropy + DRAFT_LOSS_WEIGHT * sum(draft_entropies) + network.side_loss()
    return loss, jnp.stack(entropies)


def train_step(
    stage: Stage, state: TrainState, batch: Examples, rate: jax.Array
) -> tuple[TrainState, jax.Array]:
    weights, moments = state
    gradients, entropies = jax.grad(losses, has_aux=True)(weights, batch, stage)
    gradients, entropies = jax.lax.pmean((gradients, entropies), DATA)
    updates, moments = make_optimizer().update(gradients, moments, weights)
    weights = jax.tree.map(lambda weight, update: weight + rate * update, weights, updates)
    return (weights, moments), entropies


def run_stage(
    stage: Stage,
    steps_before: int,
    steps_done: int,
    state: TrainState,
    transcripts: Transcripts,
    mesh: Mesh,
) -> Iterator[tuple[int, TrainState, jax.Array]]:
    """Runs the stage's steps that come after `steps_done`. Earlier stages have `steps_before`.

    It yields each step's number, state and losses. The next step donates that state.
    """
    inputs = (EVERYWHERE, BY_RANK, EVERYWHERE)
    run_step = program(functools.partial(train_step, stage), mesh, inputs, EVERYWHERE, donate=[0])
    context = SETTINGS["max_position_embeddings"]
    batches = transcripts.batches(stage.steps, stage.batch, stage.length, context, stage.add_weight)
    for index in range(max(steps_done - steps_before, 0), stage.steps):
        step = steps_before + index + 1
        warmup = min(step / WARMUP_STEPS, 1)
        rate = np.interp(index, (0, stage.steps), stage.rates) * warmup
        state, entropies = run_step(state, batches[index], np.float32(rate))
        yield step, state, entropies


def save_progress(
    checkpoints: ocp.CheckpointManager, step: int, state: TrainState, history: History
) -> None:
    items = ocp.args.Composite(
        state=ocp.args.StandardSave(state), history=ocp.args.JsonSave({"rows": history})
    )
    checkpoints.save(step, args=items)


def restore_progress(
    checkpoints: ocp.CheckpointManager, step: int, like: TrainState
) -> tuple[TrainState, History]:
    items = ocp.args.Composite(state=ocp.args.StandardRestore(like), history=ocp.args.JsonRestore())
    restored = checkpoints.restore(step, args=items)
    return restored["state"], restored["history"]["rows"]


def train(folder: Path, stages: Sequence[Stage]) -> History:
    """Writes folder/model. It resumes from folder/state, if that has a checkpoint."""
    tokenizer = make_tokenizer(CONFIG.vocab_size)
    weights = initial_weights()
    transcripts = Transcripts(tokenizer)
    mesh = make_mesh(min(DEVICES, jax.device_count()))
    state = (weights, make_optimizer().init(weights))
    state = jax.device_put(state, jax.NamedSharding(mesh, EVERYWHERE))
    history: History = []
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with ocp.CheckpointManager(folder.resolve() / "state", options=options) as checkpoints:
        steps_done = checkpoints.latest_step() or 0
        if steps_done > 0:
            state, history = restore_progress(checkpoints, steps_done, like=state)
        total_steps = sum(stage.steps for stage in stages)
        progress = tqdm(total=total_steps, initial=steps_done, mininterval=5)
        steps_before = 0
        recent_losses = []
        for stage in stages:
            last_step = steps_before + stage.steps
            steps = run_stage(stage, steps_before, steps_done, state, transcripts, mesh)
            for step, state, entropies in steps:
                recent_losses.append(entropies)
                # Waiting only for the previous step lets the next batch be made during this one.
                jax.block_until_ready(recent_losses[-2:-1])
                progress.update()
                if step % SAVE_EVERY == 0 or step == last_step:
                    mean_losses = np.mean(recent_losses, 0).tolist()
                    recent_losses.clear()
                    history.append([step, *mean_losses])
                    progress.set_postfix(loss=np.round(mean_losses, 4))
                    save_progress(checkpoints, step, state, history)
            steps_before = last_step
        progress.close()
    weights, _ = state
    tensors = to_hub(weights, CONFIG.n_routed_experts)
    random_checkpoint.save(SPEC, tensors, json.loads(tokenizer.to_str()), folder / "model")
    shutil.copy(TEMPLATE, folder / "model")
    return history


def keep_freed_memory() -> None:
    """XLA allocates a step's scratch memory on every run.

    By default glibc would map it afresh each time, and every page of it would fault.
    """
    libc_name, _ = platform.libc_ver()
    if libc_name == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_ARENA_MAX, 1)


def plot(history: History) -> "Figure":
    figure = report.figure(1)
    (axes,) = figure.axes
    # A row has a column for each draft step that its stage trains.
    for column in range(1, max(map(len, history))):
        rows = [row for row in history if len(row) > column]
        label = "model" if column == 1 else f"draft {column - 1}"
        axes.semilogy([row[0] for row in rows], [row[column] for row in rows], label=label)
    axes.set(xlabel="step", ylabel="cross-entropy")
    axes.legend()
    return figure


def main(output: Path) -> None:
    quick = report.QUICK.value
    # A quick run has its own folder, so that neither kind of run resumes from the other.
    folder = output / "quick" if quick else output
    history = train(folder, QUICK_STAGES if quick else STAGES)
    report.save(output, "train_tiny", history, plot(history))
    print(f"The model is in {folder / 'model'}")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", DEVICES)
    keep_freed_memory()
    report.start(main)
