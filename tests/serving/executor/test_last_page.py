"""A worker does not serve if its kernels miss the far end of its pool."""

from dataclasses import dataclass

import jax
import pytest

from experiments.chips import CHIPS
from glm_jax.errors import SetupError
from glm_jax.kernels.tpu.gather import with_xla
from glm_jax.kernels.tpu.kernels import PallasKernels
from glm_jax.kernels.xla import XLA, Kernels
from kvstore.pool import DevicePool, abstract_pool, write_pages
from serving.engine.config import EngineConfig
from serving.engine.runner import ModelRunner
from serving.executor import last_page
from sharding.layer_split import LayerSplit
from sharding.mesh import DATA, EVERYWHERE, abstract_on, make_mesh
from tests.glm_jax.kernels.test_choice import MINI, MINI_FLASH
from tests.glm_jax.kernels.versions import GLM, PALLAS, slow
from tests.models import GLM52

PAGES = 6


@pytest.fixture(autouse=True)
def small_pools_are_checked(monkeypatch):
    monkeypatch.setattr(last_page, "SMALLEST_CHECKED_ON_CPU", 0)


@dataclass(frozen=True)
class Wrapping(Kernels):
    """The last rank's page numbers wrap in some operations."""

    operations: tuple[str, ...] = ()

    def wrapped(self, operation, pages):
        if operation not in self.operations:
            return pages
        is_last_rank = jax.lax.axis_index(DATA) == jax.lax.axis_size(DATA) - 1
        return jax.numpy.where(is_last_rank, pages % 4, pages)

    def write_rows(self, cache, mapping, rows):
        pages = self.wrapped("write", mapping.rows.pages)
        return cache.with_rows(mapping.rows._replace(pages=pages), rows)

    def copy_pages(self, source, source_pages, *others):
        return super().copy_pages(source, self.wrapped("copy", source_pages), *others)

    def attend(self, queries, latent, chosen, batch, latent_dim):
        batch = batch._replace(tables=self.wrapped("attend", batch.tables))
        return super().attend(queries, latent, chosen, batch, latent_dim)

    def attend_densely(self, queries, latent, batch, latent_dim):
        batch = batch._replace(tables=self.wrapped("attend", batch.tables))
        return super().attend_densely(queries, latent, batch, latent_dim)


def check(kernels, is_prefill, config=MINI, ranks=2, fp8=False):
    layout = config.page_layout(16, fp8, kernels.needs_packed_rows)
    pool = DevicePool(layout, LayerSplit(ranks if is_prefill else 1), make_mesh(ranks), PAGES)
    last_page.check_last_page(pool, kernels, config, is_prefill)


def test_sound_kernels_pass():
    check(XLA, is_prefill=False, fp8=True)


@pytest.mark.parametrize(
    ("operations", "message"),
    [
        # What was written is read back, so only a look at the other pages can tell.
        (("write", "copy", "attend"), "latent rows landed on another page"),
        pytest.param(("attend",), "device, attention read wrong rows. Refusing", marks=slow),
        pytest.param(("copy",), "latent rows were miscopied", marks=slow),
    ],
)
def test_an_address_that_wraps_on_one_device_is_found(operations, message):
    with pytest.raises(SetupError, match=message):
        check(Wrapping(operations), is_prefill=True)


@slow
def test_dense_attention_is_checked_too():
    with pytest.raises(SetupError, match="device, attention read wrong rows"):
        check(Wrapping(("attend",)), is_prefill=False, config=MINI_FLASH)


@slow
def test_a_commit_whose_address_wraps_is_found(monkeypatch):
    def wrapping_write(array, pages, contents):
        return write_pages(array, pages % 4, contents)

    monkeypatch.setattr(last_page, "write_pages", wrapping_write)
    with pytest.raises(SetupError, match="latent rows landed on another page"):
        check(XLA, is_prefill=False)


@slow
def test_the_tpus_gather_is_checked_though_a_page_is_too_short_to_need_it():
    def wrapping_gather(lines, all_runs):
        return with_xla(lines, [runs._replace(wanted=runs.wanted % 64) for runs in all_runs])

    config = GLM.replace(num_attention_heads=8, index_topk=128)
    with pytest.raises(SetupError, match=r"device, gathered attention read wrong rows\. "):
        check(PallasKernels(PALLAS.core, wrapping_gather), True, config, ranks=1)


@slow
@pytest.mark.parametrize("is_prefill", [True, False])
def test_the_check_lowers_for_a_pool_of_over_four_billion_elements(is_prefill):
    mesh = CHIPS["v7x"].mesh(16)
    layout = GLM.page_layout(64, packed=True)
    pool = abstract_pool(layout, LayerSplit(), mesh, pages=3400)
    with jax.sharding.use_abstract_mesh(mesh):
        probe = last_page.Probe(layout, mesh, PallasKernels.for_this_chip(), GLM, is_prefill)
        rows, queries = abstract_on(probe.random_inputs(), mesh, EVERYWHERE)
        probe.write.trace(pool, rows).lower(lowering_platforms=("tpu",))
        traced = probe.read.trace(pool, rows, queries)
        assert "sparse_mla_gather" in traced.lower(lowering_platforms=("tpu",)).as_text()


@slow
def test_a_worker_checks_its_pool_as_it_warms_up(monkeypatch):
    monkeypatch.setattr("serving.engine.runner.choose", lambda *_, **__: Wrapping(("attend",)))
    monkeypatch.setattr("serving.engine.runner.verify", lambda *_, **__: None)
    with pytest.raises(SetupError, match="attention read wrong rows"):
        ModelRunner(EngineConfig(GLM52, "float32"), make_mesh(), ["decode"])
