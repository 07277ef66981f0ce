"""Train the bundled model from transcripts that are generated as it goes. About an hour on 2 cores.

    python -m experiments.train_tiny --output_dir DIR

DIR/model is the result, in the Hub's layout. Run it again after an interruption, and it goes on from DIR/state.
"""

import ctypes
import functools
import json
import platform
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from tqdm import tqdm

from experiments import random_checkpoint, report
from experiments.tiny.data import TEMPLATE, Examples, Transcripts, make_tokenizer
from experiments.tiny.network import EMBEDDING, Indexing, Network, Weights, from_hub, to_hub
from glm_jax.config import Config
from sharding.mesh import BY_RANK, DATA, EVERYWHERE, make_mesh, program

SPEC = random_checkpoint.spec_of("tiny")
SETTINGS = random_checkpoint.BASE | SPEC["config"]
CONFIG = Config.model_validate(SETTINGS)
DEVICES = 2  # These matrices are too small for a CPU's threads to share, so each core takes half of a batch.
SAVE_EVERY = 250
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
M_ARENA_MAX = -8


class Stage(NamedTuple):
    steps: int
    batch: int
    length: int
    indexing: Indexing
    drafts: int
    rates: tuple[float, float]  # The learning rate's share at its first and last step.
    sums: float = 1  # A sum teaches one token, where a copy teaches hundreds, so sums get a stage of their own.


# As GLM-5 was trained: dense attention first, then an indexer that imitates it, then both together on longer text.
STAGES = (
    Stage(3000, 16, 128, "off", 0, (1, 1)),
    Stage(1000, 8, 320, "learning", 1, (1, 0.7)),
    Stage(500, 4, 768, "on", 3, (0.6, 0.25)),
    Stage(200, 2, 2304, "on", 2, (0.25, 0.01)),
    Stage(400, 12, 128, "on", 2, (0.2, 0.05), sums=20),
    Stage(30, 2, 2304, "on", 2, (0.05, 0), sums=4),
    Stage(360, 4, 512, "on", 2, (0.12, 0), sums=3),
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
    def kind(name: str, weight: jax.Array) -> str:
        if name == EMBEDDING:
            return "embedding"
        return (
            "matrix"
            if weight.ndim == 2 and not name.endswith(("gate.weight", "weights_proj.weight"))
            else "rest"
        )

    optimizers = {
        "matrix": optax.contrib.muon(0.012, beta=0.9, weight_decay=0.03),
        "embedding": optax.adam(0.02, b2=0.98),
        "rest": optax.adam(0.003, b2=0.98),
    }
    return optax.partition(
        optimizers, lambda weights: {name: kind(name, w) for name, w in weights.items()}
    )


def losses(weights: Weights, batch: Examples, stage: Stage) -> tuple[jax.Array, jax.Array]:
    """What is minimised, and the cross-entropy of the model and of each draft step."""
    network = Network(CONFIG, weights, jnp.asarray(batch.positions), stage.indexing)
    each = []
    for ahead, logits in enumerate(network.logits(jnp.asarray(batch.tokens), stage.drafts), 1):
        entropy = optax.softmax_cross_entropy_with_integer_labels(
            logits[:, :-ahead], batch.tokens[:, ahead:]
        )
        counted = batch.spoken[:, ahead:]
        each.append(jnp.sum(entropy * counted) / jnp.maximum(jax.lax.pmean(counted.sum(), DATA), 1))
    return each[0] + 0.2 * sum(each[1:]) + network.side_loss(), jnp.stack(each)


def train_step(stage: Stage, state: Any, batch: Examples, rate: jax.Array) -> tuple[Any, jax.Array]:
    weights, moments = state
    gradients, each = jax.lax.pmean(jax.grad(losses, has_aux=True)(weights, batch, stage), DATA)
    updates, moments = make_optimizer().update(gradients, moments, weights)
    return (
        jax.tree.map(lambda weight, update: weight + rate * update, weights, updates),
        moments,
    ), each


def train(folder: Path, stages: Sequence[Stage]) -> list[list[float]]:
    """Writes folder/model. Gives a row for each save: the step, and the mean losses since the one before."""
    tokenizer = make_tokenizer(CONFIG.vocab_size)
    weights = initial_weights()
    transcripts = Transcripts(tokenizer)
    mesh = make_mesh(min(DEVICES, jax.device_count()))
    state = jax.device_put(
        (weights, make_optimizer().init(weights)), jax.NamedSharding(mesh, EVERYWHERE)
    )
    history: list[list[float]] = []
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with ocp.CheckpointManager(folder.resolve() / "state", options=options) as saves:
        if done := saves.latest_step() or 0:
            wanted = ocp.args.Composite(
                state=ocp.args.StandardRestore(state), history=ocp.args.JsonRestore()
            )
            saved = saves.restore(done, args=wanted)
            state = saved["state"]
            history = saved["history"]["rows"]
        progress = tqdm(total=sum(stage.steps for stage in stages), initial=done, mininterval=5)
        first = 0
        recent = []
        for stage in stages:
            inputs = (EVERYWHERE, BY_RANK, EVERYWHERE)
            run = program(
                functools.partial(train_step, stage), mesh, inputs, EVERYWHERE, donate=[0]
            )
            batches = transcripts.batches(
                stage.steps,
                stage.batch,
                stage.length,
                SETTINGS["max_position_embeddings"],
                stage.sums,
            )
            for i in range(max(done - first, 0), stage.steps):
                step = first + i + 1
                rate = np.interp(i, (0, stage.steps), stage.rates) * min(step / 50, 1)
                state, each = run(state, batches[i], np.float32(rate))
                recent.append(each)
                jax.block_until_ready(recent[-2:-1])  # The next batch is made while this step runs.
                progress.update()
                if step % SAVE_EVERY == 0 or i + 1 == stage.steps:
                    history.append([step, *np.mean(recent, 0).tolist()])
                    progress.set_postfix(loss=np.round(history[-1][1:], 4))
                    parts = {
                        "state": ocp.args.StandardSave(state),
                        "history": ocp.args.JsonSave({"rows": history}),
                    }
                    saves.save(step, args=ocp.args.Composite(**parts))
                    recent.clear()
            first += stage.steps
        progress.close()
    tensors = to_hub(state[0], CONFIG.n_routed_experts)
    random_checkpoint.save(SPEC, tensors, json.loads(tokenizer.to_str()), folder / "model")
    shutil.copy(TEMPLATE, folder / "model")
    return history


def keep_freed_memory() -> None:
    """XLA allocates a step's scratch on every run. glibc would map it afresh each time, and fault in every page."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1, M_ARENA_MAX: 1}.items():
            ctypes.CDLL(None).mallopt(option, value)


def run(folder: Path, quick: bool) -> None:
    work = (
        folder / "quick" if quick else folder
    )  # So that neither kind of run resumes from the other.
    history = train(work, QUICK_STAGES if quick else STAGES)
    figure = report.figure(1)
    (axes,) = figure.axes
    for i in range(1, max(map(len, history))):
        steps, values = zip(*((row[0], row[i]) for row in history if len(row) > i), strict=True)
        axes.semilogy(steps, values, label=f"draft {i - 1}" if i > 1 else "model")
    axes.set(xlabel="step", ylabel="cross-entropy")
    axes.legend()
    report.save(folder, "train_tiny", history, figure)
    print(f"The model is in {work / 'model'}")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", DEVICES)
    keep_freed_memory()
    report.start(lambda output: run(output, report.QUICK.value))
