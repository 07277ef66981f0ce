import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import pytest

from experiments.chips import CHIPS
from glm_jax.config import Config
from glm_jax.errors import SetupError
from glm_jax.kernels import choice
from glm_jax.kernels.tpu import gather
from glm_jax.kernels.xla import XLA, XLA_ON_TPU, Kernels
from serving.engine.config import EngineConfig
from serving.engine.runner import ModelRunner
from sharding.mesh import make_mesh
from tests.glm_jax.kernels.versions import FP8_PALLAS, GLM, slow
from tests.models import FLASH, GLM52, ROOT
from tests.ports import free_port
from tests.serving.workers.harness import together

MINI = Config.read(Path(GLM52))
MINI_FLASH = Config.read(Path(FLASH))


@dataclass(frozen=True)
class Faulty(Kernels):
    name = "faulty"
    fault: str = ""

    def select(self, queries, weights, keys, batch, k):
        if self.fault == "compile":
            raise NotImplementedError("unsupported shape cast")
        return super().select(queries, weights, keys, batch, k)

    def attend(self, queries, latent, chosen, batch, rank):
        if self.fault == "copy":
            latent = latent._replace(
                pool=jax.lax.cumsum(latent.pool[latent.local_layer][None], 1), local_layer=0
            )
        mixed = super().attend(
            queries,
            latent,
            chosen.at[:, 0].set(-1) if self.fault == "skip" else chosen,
            batch,
            rank,
        )
        return mixed.at[0, 0, 0].set(np.nan) if self.fault == "nan" else mixed

    def attend_densely(self, queries, latent, batch, rank):
        """It skips each token's own row."""
        earlier = batch._replace(positions=batch.positions - 1)
        return super().attend_densely(queries, latent, earlier, rank)


def verify(kernels, config=MINI):
    choice.verify(
        kernels, config, config.page_layout(64, packed=kernels.needs_packed_rows), make_mesh()
    )


@pytest.mark.parametrize("chip", CHIPS)
def test_a_tpu_gets_pallas_unless_the_flag_or_the_widths_say_otherwise(chip, caplog):
    with jax.sharding.use_abstract_mesh(CHIPS[chip].mesh()):
        fastest = gather.with_xla if chip == "v5e" else gather.with_sparse_core
        assert choice.choose("auto", GLM, 64, "tpu").gather is fastest
        assert choice.choose("xla_gather", GLM, 64, "tpu").gather is gather.with_xla
        assert choice.choose("xla", GLM, 64, "tpu") == XLA_ON_TPU
        assert choice.choose("auto", GLM, 64, "gpu") == XLA
        assert not caplog.text
        assert (
            choice.choose("auto", MINI, 64, "tpu")
            == choice.choose("auto", GLM, 48, "tpu")
            == XLA_ON_TPU
        )
        assert "multiples of 128" in caplog.text and "--page_size" in caplog.text


def test_a_worker_whose_kernel_does_not_compile_refuses_before_it_loads_weights(monkeypatch):
    monkeypatch.setattr("serving.engine.runner.choose", lambda *_: Faulty("compile"))
    monkeypatch.delattr("serving.engine.runner.Loader.load")
    with pytest.raises(
        SetupError, match=r"indexer kernel failed to compile.*shape cast.*--kernels=xla"
    ):
        ModelRunner(EngineConfig(GLM52), make_mesh(), ["decode"])


@pytest.mark.parametrize("fault", ["skip", pytest.param("nan", marks=slow)])
def test_a_kernel_that_disagrees_is_refused(fault):
    with pytest.raises(
        SetupError, match=r"sparse_mla kernel differs from its reference.*--kernels=xla"
    ):
        verify(Faulty(fault))


@slow
def test_dense_attention_that_disagrees_is_refused():
    with pytest.raises(SetupError, match="dense_mla kernel differs from its reference"):
        verify(Faulty(), MINI_FLASH)


@slow
def test_a_host_whose_own_kernels_pass_stops_with_the_one_that_failed():
    command = [
        sys.executable,
        "-m",
        "tests.glm_jax.kernels.verify_on_one_host",
        f"127.0.0.1:{free_port()}",
    ]
    healthy, faulty = together(
        lambda rank: subprocess.check_output([*command, rank], cwd=ROOT, timeout=300), "01"
    )
    assert b"failed its check on host 1. Refusing to serve; --kernels=xla" in healthy
    assert b"the indexer kernel failed to compile" in faulty


@slow
def test_the_pallas_kernels_pass_the_whole_comparison(monkeypatch):
    seen = set()
    problem = choice._problem
    monkeypatch.setattr(
        choice, "_problem", lambda kernels, trial: seen.add(trial.name) or problem(kernels, trial)
    )
    narrow = {
        "hidden_size": 128,
        "q_lora_rank": 128,
        "intermediate_size": 128,
        "moe_intermediate_size": 128,
    }
    verify(FP8_PALLAS, GLM.replace(**narrow, num_attention_heads=2, index_topk=128))
    assert seen >= {
        "indexer",
        "sparse_mla",
        "experts",
        "swiglu",
        "kv_b_proj",
        "kv_a_proj_with_mqa",
        "o_proj",
    }


@slow
def test_serving_on_xla_never_imports_pallas():
    code = (
        "import sys, serving.__main__; "
        "print([name for name in sys.modules if name.endswith('pallas.tpu')])"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "[]"
    )
