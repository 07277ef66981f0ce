import json
import math
import random
import re
from dataclasses import fields, replace
from unittest import mock

import httpx
import pytest

from experiments.checks import deployment, device, pool_copies, rates
from experiments.client import Client
from experiments.cost.rates import V7X
from experiments.unsafe import without_checksums
from glm_jax.errors import SetupError
from glm_jax.kernels.xla import XLA
from tests.experiments.commands import run
from tests.glm_jax.kernels.test_choice import MINI, Faulty
from tests.glm_jax.kernels.versions import PALLAS, slow
from tests.models import FLASH, GLM5, GLM52
from tests.serving.workers.harness import deploy, is_idle, wait_until


class Seeded(random.Random):
    """Stands for `secrets`."""

    def token_hex(self, count):
        return self.randbytes(count).hex()

    randbelow = random.Random.randrange


def verdicts(results):
    return {result.name: result.verdict for result in results}


def on_device(kernels):
    layout = MINI.page_layout(16, packed=kernels.needs_packed_rows)
    # These have tests of their own, and the Pallas interpreter copies every operand.
    with mock.patch.object(pool_copies, "check", return_value=[]):
        return verdicts(device.check(kernels, MINI, layout, device.QUICK, V7X))


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param([f"--model_path={GLM52}"], marks=slow, id="small"),
        pytest.param([], marks=pytest.mark.soak, id="real widths"),
    ],
)
def test_the_command_passes_here(flags, tmp_path):
    results = run("selfcheck", tmp_path, "--quick", *flags)
    timed = {
        check["name"].split(",")[0]: check["verdict"]
        for check in results["checks"]
        if check["roofline_seconds"]
    }
    assert timed == {
        **dict.fromkeys(["indexer", "sparse_mla", "experts"], "passed"),
        # XLA's are their own references.
        **dict.fromkeys(["q_a_proj", "kv_b_proj", "sum_pages"], "not judged"),
    }
    assert results["rates"]["assumed"]["hbm_bytes_per_second"] == V7X.hbm_bytes_per_second
    assert results["rates"]["measured"]["hbm_bytes_per_second"] > 0
    assert results["rates"]["measured"]["link_bytes_per_second"] is None  # It has one device.


@pytest.mark.soak
@pytest.mark.parametrize("flags", [[], ["--kv_cache_dtype=fp8", "--kernels=xla"]], ids=str)
def test_the_command_passes_for_a_model_with_no_indexer(flags, tmp_path):
    checks = run("selfcheck", tmp_path, "--quick", f"--model_path={FLASH}", *flags)["checks"]
    passed = {check["name"].split(",")[0] for check in checks if check["verdict"] == "passed"}
    assert passed >= {"dense_mla", "2 layers", "no copy of the pool"}


@slow
def test_a_kernel_that_fails_is_named_and_the_other_checks_still_run():
    failed = [name for name, verdict in on_device(Faulty("compile")).items() if verdict == "failed"]
    assert [name.split(",")[0] for name in failed] == ["indexer", "2 layers"]


@slow
def test_every_rate_is_measured_on_several_devices(caplog):
    measured = rates.as_json(rates.measure_rates(XLA, rates.QUICK))
    assert "could not be measured" not in caplog.text
    del measured["expanded_weights_per_second"]  # A difference of two times, which noise can hide.
    assert all(rate > 0 for rate in measured.values())


def test_a_rate_that_could_not_be_measured_is_shown_as_that_beside_the_assumed_one():
    table = rates.describe(replace(V7X, link_bytes_per_second=math.nan), V7X, "v7x")
    rows = [" ".join(line.split()) for line in table.splitlines()[1:]]
    assert len(rows) == len(fields(V7X))
    assert {"HBM 3100 3100 GB/s", "interconnect not measured 200 GB/s"} < set(rows)


@pytest.mark.soak
def test_the_tpus_versions_are_each_checked():
    results = on_device(PALLAS)
    assert {verdict for name, verdict in results.items() if not name.endswith(", xla")} == {
        "passed"
    }
    assert {name.rpartition(", ")[2] for name in results} >= {
        "pallas",
        "masked",
        "gathered",
        "gathered by XLA",
        "xla",
    }


@pytest.mark.soak
def test_a_real_deployment_passes_unless_it_has_other_weights_or_a_damaged_cache(
    tmp_path, monkeypatch
):
    with deploy() as server:
        results = run(
            "selfcheck", tmp_path, f"--url={server.url}", "--quick", f"--model_path={GLM52}"
        )
        assert [check["verdict"] for check in results["checks"]] == [
            "passed",
            "not judged",
            "passed",
            "not judged",
        ]
        run(
            "selfcheck",
            tmp_path,
            f"--url={server.url}",
            "--quick",
            f"--model_path={GLM5}",
            status=1,
        )
        assert deployment.Checks(server, None, 256).known_answers().holds is None

        def complete_and_damage(*arguments):
            reply = Client.complete(server, *arguments)
            wait_until(lambda: is_idle(server))
            pool = server.prefill_executor.pool
            pool.arrays["latent"] = -pool.arrays["latent"]
            return reply

        server.complete = complete_and_damage
        monkeypatch.setattr(deployment, "secrets", Seeded(0))
        # With checksums the server would compute the damaged pages again.
        with without_checksums():
            assert deployment.Checks(server, GLM52, 256).cold_against_cached().holds is False


@pytest.mark.parametrize(
    ("replies", "holds"),
    [
        (
            [[0.0] * 16, [0.01, 0.02, 0.9, math.inf], [0.0, math.inf], [math.inf], [0.2, 0.0, 0.0]],
            True,
        ),
        ([[0.0] * 16, [math.inf], [math.inf], [math.inf]], False),
        ([[0.5] + [0.0] * 15] * 3, False),
        ([[0.0] + [0.5] * 15] * 3, False),
    ],
    ids=[
        "rounding",
        "most replies wrong at once",
        "a wrong cache on prefill",
        "a wrong cache on decode",
    ],
)
def test_replies_are_judged_by_their_first_tokens_and_by_all(replies, holds):
    assert deployment._judge(replies, "").holds is holds


def scripted(healthy, accepted):
    """Stands for a server of a real model."""

    def answer(request):
        body = json.loads(request.content or "{}")
        usage = {"prompt_tokens": 9, "completion_tokens": 101}
        if request.url.path == "/v1/models":
            return httpx.Response(200, json={"data": [{"max_model_len": 4096}]})
        if request.url.path == "/tokenize":
            return httpx.Response(200, json={"tokens": [1] * len(body["prompt"].split())})
        if request.url.path == "/v1/completions":
            usage["prompt_tokens_details"] = {"cached_tokens": 0}
            return httpx.Response(200, json={"usage": usage})
        text = body["messages"][0]["content"]
        asked = re.search(r"value of (\S+)\?", text)
        if not healthy:
            reply = ""
        elif asked:
            reply = re.search(rf"{asked[1]} = (\d+)", text)[1]
        else:
            reply = deployment.QUESTIONS.get(text, "").title()
        usage["completion_tokens_details"] = {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": 9,
        }
        return httpx.Response(
            200, json={"choices": [{"message": {"content": reply}}], "usage": usage}
        )

    client = Client("http://127.0.0.1")
    client.http = httpx.Client(base_url=client.url, transport=httpx.MockTransport(answer))
    return client


@pytest.mark.parametrize(
    ("healthy", "accepted", "verdict"), [(True, 29, "passed"), (False, 28, "failed")]
)
def test_a_model_that_knows_language_is_judged_by_its_answers_and_its_drafts(
    healthy, accepted, verdict
):
    assert verdicts(deployment.check(scripted(healthy, accepted), None, 512)) == {
        "known answers": verdict,
        "look up": verdict,
        "cold against cached": "not judged",
        "accept length": verdict,
    }


def test_a_gateway_that_refuses_the_key_is_one_line():
    client = Client("http://127.0.0.1")
    client.http = httpx.Client(
        base_url=client.url, transport=httpx.MockTransport(lambda _: httpx.Response(401))
    )
    with pytest.raises(SetupError, match="401"):
        next(deployment.check(client, None, 512))


@slow
def test_the_fp8_caches_error_is_measured(tmp_path):
    results = run("fp8_cache", tmp_path, "--tokens=64")
    assert 0 < results["fp8 cache against bfloat16"]["median_error"] < deployment.TOLERANCE
