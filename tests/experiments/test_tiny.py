"""The bundled model, and what makes it."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from experiments import train_tiny
from experiments.tiny.data import Transcripts
from experiments.tiny.exams import Exams
from experiments.tiny.network import EMBEDDING, Network, from_hub
from glm_jax.checkpoint.files import BUNDLED, read_tokenizer
from glm_jax.checkpoint.load import load
from glm_jax.forward import logits
from tests.experiments.commands import run
from tests.glm_jax.checkpoints import tensors_of
from tests.models import REFERENCE, TOLERANCE
from tests.reference.plain import Plain

slow = pytest.mark.slow


def test_the_bundled_model_is_small_and_is_what_the_trainer_describes():
    assert sum(file.stat().st_size for file in Path(BUNDLED).iterdir()) < 10e6
    assert (
        train_tiny.SETTINGS.items() <= json.loads(Path(BUNDLED, "config.json").read_text()).items()
    )


def test_only_what_the_model_writes_is_learned():
    transcripts = Transcripts(read_tokenizer(Path(BUNDLED)))
    for step in range(20):
        example = transcripts.example(step, 320, 4096)
        learned = transcripts.vocabulary.decode(example.tokens[example.spoken == 1])
        assert learned and not any(
            asked in learned for asked in ("What is", "this file", "<think>", "<tool_response>")
        )
        assert (np.diff(example.positions) > 0).all() and example.positions[-1] < 4096


@pytest.mark.slow
def test_transformers_agrees_on_the_bundled_model():
    model = load(BUNDLED, dtype="float32")
    for case in json.loads((REFERENCE / "bundled.json").read_text())["cases"]:
        logprobs = jax.nn.log_softmax(
            logits(model, case["prompt"] + case["tokens"][:-1])[len(case["prompt"]) - 1 :]
        )
        assert logprobs.argmax(1).tolist() == case["tokens"]
        np.testing.assert_allclose(logprobs.max(1), case["logprobs"], rtol=0, atol=TOLERANCE)


@slow
def test_training_computes_what_is_served_drafts_included():
    exam = Exams().make("look up", 0, 400)
    plain = Plain(BUNDLED)
    # In training the head is the scaled embedding. The stored head was rounded separately.
    plain.w["lm_head.weight"] = plain.w[EMBEDDING] * train_tiny.CONFIG.hidden_size**-0.5
    tokens = np.array(exam.prompt + exam.reply)
    position = len(exam.prompt) + 5
    guesses = plain.drafts(tokens[: position + 1], plain.states(tokens)[:position], 3)
    tokens[position + 1 : position + 4] = [token for token, _ in guesses]

    @jax.jit
    def forward(weights):
        network = Network(train_tiny.CONFIG, weights, jax.numpy.arange(len(tokens))[None], "on")
        return [jax.nn.log_softmax(batch[0]) for batch in network.logits(tokens[None], 3)]

    model, *drafts = forward(from_hub(tensors_of(BUNDLED), train_tiny.CONFIG.n_routed_experts))
    expected = plain.logprobs(plain.states(tokens))[position - 5 : position]
    np.testing.assert_allclose(model[position - 5 : position], expected, rtol=0, atol=TOLERANCE)
    np.testing.assert_allclose(
        [draft[position - 1].max() for draft in drafts], [s for _, s in guesses], atol=TOLERANCE
    )


@pytest.mark.soak
def test_a_run_that_is_interrupted_ends_with_the_same_model(tmp_path, monkeypatch):
    monkeypatch.setattr(train_tiny, "SAVE_EVERY", 2)
    history = train_tiny.train(tmp_path / "whole", train_tiny.QUICK_STAGES)
    assert history[-1][1] < history[0][1]

    example = Transcripts.example
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):

        def interrupted(self, step, **sizes):
            if step > 9:
                raise KeyboardInterrupt
            return example(self, step, **sizes)

        patch.setattr(Transcripts, "example", interrupted)
        train_tiny.train(tmp_path / "resumed", train_tiny.QUICK_STAGES)
    assert train_tiny.train(tmp_path / "resumed", train_tiny.QUICK_STAGES) == history
    whole, resumed = (tensors_of(tmp_path / name / "model") for name in ("whole", "resumed"))
    assert all(np.array_equal(whole[name], resumed[name]) for name in tensors_of(BUNDLED))
    assert (tmp_path / "whole/model/tokenizer.json").read_bytes() == Path(
        BUNDLED, "tokenizer.json"
    ).read_bytes()
    assert load(str(tmp_path / "whole" / "model")).mtp


@pytest.mark.soak
def test_a_quick_training_run_leaves_nothing_for_a_real_one_to_resume(tmp_path):
    assert run("train_tiny", tmp_path, "--quick")[-1][0] == train_tiny.QUICK_STAGES[0].steps
    assert (tmp_path / "quick" / "model").exists() and not (tmp_path / "state").exists()


@pytest.mark.soak
def test_the_bundled_model_answers_held_out_questions_and_drafts_well(tmp_path):
    tasks = run("eval_tiny", tmp_path, "--quick")["tasks"]
    assert min(tasks[task]["right"] for task in ("look up", "call a tool")) >= 0.9
    assert min(task["accept_length"] for task in tasks.values()) > 2


@pytest.mark.soak
def test_the_monitor_experiment_finds_no_corruption_in_healthy_runs_and_some_in_damaged_ones(
    tmp_path,
):
    results = run("monitor", tmp_path, "--quick")
    verdicts = results["healthy"]["verdicts_if_every_published_trip_is_audited"]
    assert verdicts["healthy"] == sum(verdicts.values()) > 0 and not results["healthy"]["failed"]
    damaged = [results[kind] for kind in ("foreign", "zeroed", "stale")]
    assert all(counts["corrupted"] and not counts["failed"] for counts in damaged)
    assert all(counts["after_the_computation"]["share_caught"] == 1 for counts in damaged)
    # In bfloat16 a retry in another batch may round a close token the other way. `test_monitor`
    # checks exact retries.
    caught = sum(counts["caught"] for counts in damaged)
    repaired = sum(counts["retried_to_the_clean_answer"] for counts in damaged)
    assert repaired > caught / 2
