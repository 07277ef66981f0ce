import json
import subprocess
import sys

import jax
import pytest

from experiments.soak.apis import APIS
from experiments.soak.questions import Answer, Question
from experiments.soak.traffic import judge
from tests.models import ROOT

COMPLETIONS, CHAT, *_ = APIS
QUESTION = Question("Hi", [], False, [], Answer("", "Hello", [], 1, 2), [1], [2, 3], [-0.5, -0.25])


def completion(token_ids, logprobs, finish_reason="stop"):
    choice = {"token_ids": token_ids, "logprobs": {"token_logprobs": logprobs}}
    return {"choices": [choice | {"finish_reason": finish_reason}]}


def chat(text):
    return {"choices": [{"delta": {"content": text}}]}


USAGE = {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 2}}


@pytest.mark.parametrize(
    ("api", "events", "outcome"),
    [
        (COMPLETIONS, [completion([2], [-0.5], None), completion([3], [-0.25])], "right"),
        (COMPLETIONS, [completion([2, 4], [-0.5, -0.25])], "wrong"),
        (COMPLETIONS, [completion([2, 3], [-0.5, -0.26])], "wrong"),
        (COMPLETIONS, [completion([2, 3], [-0.5, -0.25], None)], "wrong"),
        (COMPLETIONS, [], "wrong"),
        (CHAT, [chat("He"), chat("llo"), USAGE], "right"),
        (CHAT, [chat("He"), chat("He"), chat("llo"), USAGE], "wrong"),
        (CHAT, [chat("Hello")], "wrong"),
        (CHAT, [chat("Hello"), {"error": {"code": None}}], "error"),
    ],
)
def test_only_the_whole_right_answer_passes(api, events, outcome):
    assert judge(api, QUESTION, events) == outcome


@pytest.mark.soak
def test_no_client_notices_a_kill_or_a_freeze_of_either_role(tmp_path):
    flags = [
        "--requests=3000",
        "--fault_interval=5",
        f"--output_dir={tmp_path}",
        f"--compilation_cache_dir={jax.config.jax_compilation_cache_dir}",
    ]
    status = subprocess.run([sys.executable, "-m", "experiments.soak", *flags], cwd=ROOT).returncode
    results = json.loads((tmp_path / "soak.json").read_text())
    assert (status, results["failures"]) == (0, [])
    assert len(results["faults"]) >= 4
    assert len(results["right_by_route"]) == 2 * len(APIS)
