"""Generation from Python."""

import contextlib
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

from glm_jax.errors import SetupError
from serving.engine.runner import ModelRunner
from serving.errors import RequestError, WorkerError
from serving.llm import LLM
from serving.scheduler.commands import DecodeStep
from tests.models import GLM5, GLM52, ROOT, TOLERANCE, cases
from tests.ports import free_port
from tests.serving.workers.harness import together

# The sizes of the harness's runners, whose programs are then in the compilation cache.
SIZES = {
    "dtype": "float32",
    "page_size": 16,
    "max_total_tokens": 2048,
    "chunked_prefill_size": 128,
    "max_running_requests": 8,
}
GREEDY = {"max_tokens": 32, "temperature": 0, "ignore_eos": True}
slow = pytest.mark.slow
soak = pytest.mark.soak


def assert_reference(llm, model):
    expected = list(cases(model).values())
    results = llm.generate([case["prompt"] for case in expected], logprobs=0, **GREEDY)
    assert [result.token_ids for result in results] == [case["tokens"] for case in expected]
    for result, case in zip(results, expected, strict=True):
        logprobs = result.logprobs["token_logprobs"]
        np.testing.assert_allclose(logprobs, case["logprobs"], rtol=0, atol=TOLERANCE)
    return [result.usage["prompt_tokens_details"]["cached_tokens"] for result in results]


def refuse_sockets(monkeypatch):
    def refuse(*arguments, **keywords):
        raise AssertionError("it used a socket")

    for method in ("bind", "connect"):
        monkeypatch.setattr(socket.socket, method, refuse)
    monkeypatch.setattr("serving.engine.runner.Transfer", refuse)


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@contextlib.contextmanager
def ctrl_c_enabled():
    """A shell starts a background job with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@slow
def test_one_llm_from_its_start_to_its_failure(monkeypatch, capsys):
    """It is one test because each `LLM` traces all of its programs."""
    refuse_sockets(monkeypatch)
    case = cases(GLM52)[20]
    before_next_step = []
    run = ModelRunner.run

    def run_after_any_action(runner, command):
        if before_next_step and isinstance(command, DecodeStep):
            before_next_step.pop()()
        return run(runner, command)

    monkeypatch.setattr(ModelRunner, "run", run_after_any_action)
    with LLM(GLM52, **SIZES) as llm:
        assert not any(assert_reference(llm, GLM52))
        assert re.search(r"Generating: 100%.* tokens", capsys.readouterr().err)
        assert assert_reference(llm, GLM52) == [(n - 1) // 16 * 16 for n in cases(GLM52)]
        llm.flush_cache()
        assert not any(assert_reference(llm, GLM52))

        # One prompt or several, in any of the forms that callers hold them in.
        prompt = case["prompt"]
        forms = (prompt, tuple(prompt), np.array(prompt), np.array([prompt]), iter([prompt]))
        for prompts in forms:
            [result] = llm.generate(prompts, **GREEDY)
            assert result.token_ids == case["tokens"]
        assert llm.generate([]) == []
        assert llm.generate([range(1, 4)], max_tokens=1)[0].prompt_token_ids == [1, 2, 3]
        [text] = llm.generate("some text", **GREEDY)
        assert llm.generate([text.prompt_token_ids], **GREEDY)[0].text == text.text != ""

        # A prompt's choices come together, and a constraint binds each.
        results = llm.generate([prompt, [1, 2]], n=2, regex="[0-9]{3}")
        assert [result.prompt_token_ids for result in results] == [prompt, prompt, [1, 2], [1, 2]]
        assert all(re.fullmatch("[0-9]{3}", result.text) for result in results)

        # More prompts than may run, and callers on several threads.
        assert len(llm.generate([[1, 2]] * 100, max_tokens=1)) == 100
        for [result] in together(lambda _: llm.generate([prompt], **GREEDY), range(3)):
            assert result.token_ids == case["tokens"]

        for prompts, options, cause in [
            ([prompt, [1] * 3000], {}, r"(?s)prompt is too long: 3000 tokens.*prompts\[1\]"),
            ([prompt, [1, 9999]], {}, r"(?s)9999 is outside the vocabulary.*prompts\[1\]"),
            ([prompt, ""], {}, r"(?s)prompt is empty.*prompts\[1\]"),
            ([prompt], {"temperature": -1}, "temperature must be"),
            ([prompt], {"logit_bias": {9999: 1}}, "9999 is outside the vocabulary"),
        ]:
            with pytest.raises(RequestError, match=cause):
                llm.generate(prompts, **options)
        with pytest.raises(TypeError, match="max_token is not an option"):
            llm.generate([prompt], max_token=3)

        before_next_step.append(press_ctrl_c)
        with ctrl_c_enabled(), pytest.raises(KeyboardInterrupt):
            llm.generate([[1, 2]] * 50, max_tokens=2000, ignore_eos=True)
        assert llm.generate([prompt], **GREEDY)[0].token_ids == case["tokens"]
        assert llm._service.pool.workers[-1].load == 0

        before_next_step.append(lambda: 1 / 0)
        for _ in range(2):
            with pytest.raises(WorkerError, match="the engine has failed: division by zero"):
                llm.generate([prompt], **GREEDY)


@soak
@pytest.mark.parametrize(("model", "mesh"), [(GLM5, {}), (GLM52, {"dp_size": 2, "tp_size": 2})])
def test_the_reference_matches_on_other_models_and_meshes(model, mesh):
    with LLM(model, **SIZES, **mesh) as llm:
        assert_reference(llm, model)


@slow
def test_the_manuals_example_chats_and_calls_a_tool(capsys):
    manual = (ROOT / "docs" / "library.md").read_text()
    pattern = r"(?s)```python\n(.*?)```\s+It prints:\s+```\n(.*?)```"
    example, printed = re.search(pattern, manual).groups()
    few_programs = "LLM(chunked_prefill_size=32, max_running_requests=1, "
    names = {}
    exec(example.replace("LLM(", few_programs), names)
    assert capsys.readouterr().out == printed
    with pytest.raises(WorkerError, match="the engine is closed"):
        names["llm"].generate("Hi")


@soak
@pytest.mark.parametrize("ending", ["llm.close()", ""], ids=["closed", "left open"])
def test_the_same_program_runs_on_two_hosts(ending):
    case = cases(GLM52)[300]
    flags = SIZES | {"dp_size": 2, "nnodes": 2, "dist_init_addr": f"127.0.0.1:{free_port()}"}
    program = f"""
import sys
import tempfile
folder = tempfile.TemporaryDirectory()  # Python's finalizers now run after JAX's exit handlers.
from serving.llm import LLM
llm = LLM({GLM52!r}, node_rank=sys.argv[1], **{flags})
print("tokens", llm.generate([{case["prompt"]}], **{GREEDY})[0].token_ids)
{ending}
"""

    def host(rank):
        return subprocess.check_output([sys.executable, "-c", program, rank], cwd=ROOT, text=True)

    leader, follower = together(host, "01")
    assert f"tokens {json.dumps(case['tokens'])}" in leader
    assert "tokens" not in follower


@pytest.mark.parametrize(
    ("flags", "error", "cause"),
    [
        ({"page_size": 0}, SetupError, r"--page_size=0.*\[1, 4096\]"),
        ({"dtype": "int8"}, SetupError, "--dtype=int8"),
        ({"hicache_ratio": float("nan")}, SetupError, "must be a finite number"),
        ({"cp_size": 2, "dp_size": 4}, SetupError, "colocated roles share one mesh"),
        ({"dp_size": 32}, SetupError, "needs 32 devices, and there are 16"),
        ({"colocate": False}, SetupError, "always share one mesh"),
        ({"context_lenght": 5}, TypeError, "context_lenght is not a flag"),
    ],
)
def test_a_bad_setting_names_its_cause(flags, error, cause):
    with pytest.raises(error, match=cause):
        LLM(GLM52, **flags)


class ReachedRunner(Exception):
    """It carries the config of the engine that would have been made."""


@pytest.fixture
def config_of(monkeypatch):
    def stop(config, mesh, roles):
        raise ReachedRunner(config)

    def config_of(**flags):
        with pytest.raises(ReachedRunner) as reached:
            LLM(GLM52, **flags)
        return reached.value.args[0]

    monkeypatch.setattr("serving.llm.ModelRunner", stop)
    return config_of


def test_by_default_no_number_of_waiting_prompts_is_an_overload(config_of):
    config = config_of(prefill_timeout=None)
    assert config.prefill_timeout >= 1e9 and config.max_queued_requests >= 1e9
    assert config_of(prefill_timeout=5).prefill_timeout == 5


def test_a_bad_template_is_found_before_the_weights_are_loaded(config_of, tmp_path):
    folder = shutil.copytree(GLM52, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% if")
    with pytest.raises(SetupError, match="template"):
        LLM(folder)


def test_a_program_that_has_used_jax_can_start_it_on_one_host_only(config_of, monkeypatch):
    jax.devices()  # From here on `jax.distributed` refuses to start, before it looks for hosts.
    monkeypatch.setattr("serving.engine.devices._may_be_on_a_tpu", lambda: True)
    assert config_of().node_rank == 0
    with pytest.raises(SetupError, match=r"cannot join the other hosts: .* before any JAX calls"):
        LLM(GLM52, nnodes=2, node_rank=0, dist_init_addr=f"127.0.0.1:{free_port()}")


@pytest.mark.slow
def test_importing_it_defines_no_flag_that_the_callers_program_might_have():
    program = (
        "import serving.llm; from absl import flags; "
        "assert not {'model_path', 'port', 'dtype'} & set(flags.FLAGS)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
