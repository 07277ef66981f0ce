"""Every command parses its flags in one place, which refuses a bad value in one line."""

import os
import sys

import pytest
from absl import flags
from absl.testing import flagsaver
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from glm_jax.errors import SetupError
from serving import flags as common
from serving import launch  # noqa: F401 - it defines the engine's flags
from serving.engine import devices
from serving.executor.sizing import SizeOptions

FLOAT_FLAGS = [
    name for name in flags.FLAGS if isinstance(flags.FLAGS[name].parser, flags.FloatParser)
]


@pytest.fixture
def refusal(monkeypatch):
    """What a command with these arguments says as it exits. Only absl's parsing runs."""

    def parse_only(_main, flags_parser):
        flags_parser(sys.argv)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["command", *arguments])
        with flagsaver.flagsaver(), pytest.raises(SystemExit) as caught:
            common.start(pytest.fail)
        assert caught.value.code.startswith("error: ") and "\n" not in caught.value.code
        return caught.value.code

    monkeypatch.setattr(common.app, "run", parse_only)
    return run


@pytest.mark.parametrize("value", ["nan", "inf", "-inf", "1e300"])
def test_every_float_flag_refuses_what_is_no_usable_number(refusal, value):
    assert "prefill_timeout" in FLOAT_FLAGS
    for name in FLOAT_FLAGS:
        assert f"--{name}" in refusal(f"--{name}={value}")


def test_a_commands_own_flag_needs_no_check_of_its_own(refusal):
    flags.DEFINE_multi_float("rates", [1], "As an experiment might define it.")
    try:
        assert (
            refusal("--rates=2", "--rates=nan")
            == "error: --rates is nan; it must be a finite number"
        )
    finally:
        del flags.FLAGS.rates


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--page_size=100000", "[1, 4096]"),
        ("--nnodes=100000", "[1, 1024]"),
        ("--prefill_timeout=1e12", "1000000000"),
        (f"--max_total_tokens={10**400}", "no flag takes a number beyond"),
        ("--no_such_flag=1", "Unknown command line flag"),
        ("extra", "unexpected argument extra"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_argument_is_refused_with_its_limit(refusal, argument, cause):
    assert cause in refusal(argument)


def test_a_page_size_given_from_python_has_the_same_limit():
    with pytest.raises(SetupError, match="--page_size is 100000; it must be from 1 to 4096"):
        SizeOptions(page_size=100000)


def test_an_absurd_mesh_is_refused_before_its_devices_are_made():
    flags.FLAGS.mark_as_parsed()
    with pytest.raises(SetupError, match="ask for 100001 devices; the limit is 1024"):
        devices.start_devices(flags.FLAGS, 100000, None)


@pytest.mark.parametrize(
    ("environment", "fraction"),
    [
        ({}, 0.92),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, 0.5),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, 0.5),
    ],
)
def test_a_server_takes_most_of_a_gpu_unless_told_otherwise(monkeypatch, environment, fraction):
    monkeypatch.setattr(os, "environ", dict(environment))
    flags.FLAGS.mark_as_parsed()
    devices.start_devices(flags.FLAGS, None)
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == fraction
