"""Checks, before a worker serves, that the kernels reach the far end of its real pool.

A pool can have over 2**32 elements, and `kernels.choice.verify` tries only small ones. An address
that wrapped would give a request another's rows, but only once the pool had filled that far.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from glm_jax.batch import Batch
from glm_jax.config import LATENT, Config
from glm_jax.errors import SetupError
from glm_jax.kernels import dense_mla, sparse_mla
from glm_jax.kernels.trials import TOLERANCE
from glm_jax.kernels.xla import Kernels
from kvstore.layout import PageLayout, Part
from kvstore.paged import NOWHERE, PagedCache, PageMapping, RowMapping
from kvstore.pool import Arrays, DevicePool, read_pages, write_pages
from sharding.arithmetic import ceil_div
from sharding.mesh import BY_RANK, DATA, EVERYWHERE, TP, program, put

# No 32-bit offset wraps in a pool of fewer bytes. There a CPU saves the time to compile the check.
SMALLEST_CHECKED_ON_CPU = 2**31

type Verdicts = dict[str, jax.Array]  # Whether each thing holds, by what went wrong if it does not.


def check_last_page(pool: DevicePool, kernels: Kernels, config: Config, is_prefill: bool) -> None:
    """Writes the last page of each rank's last layer, and reads it back in every way that serves.

    The pool must be new. All hosts call it together, and all raise `SetupError` if a device fails.
    """
    is_cpu = pool.mesh.devices.flat[0].platform == "cpu"
    if is_cpu and pool.bytes_per_device < SMALLEST_CHECKED_ON_CPU:
        return
    probe = Probe(pool.layout, pool.mesh, kernels, config, is_prefill)
    rows, queries = put(probe.random_inputs(), pool.mesh, EVERYWHERE)
    pool.arrays = probe.write(pool.arrays, rows)
    verdicts = probe.read(pool.arrays, rows, queries)
    problems = [problem for problem, holds in jax.device_get(verdicts).items() if not holds]
    if problems:
        raise SetupError(
            f"at the last page of a pool of {pool.bytes_per_device / 1e9:.1f} GB a device, "
            f"{' and '.join(problems)}. Refusing to serve; try a lower --max_total_tokens, "
            "--kernels=xla_gather or --kernels=xla"
        )


class Probe:
    """Two programs, because XLA copies the pool in one that both writes it and reads it so often.

    `write` takes (a pool's arrays, rows) and gives the new arrays. `read` takes those, the same
    rows and queries, and gives `Verdicts`. The right answers come from a pool of one page.
    """

    def __init__(
        self, layout: PageLayout, mesh: Mesh, kernels: Kernels, config: Config, is_prefill: bool
    ) -> None:
        self._layout = layout
        self._kernels = kernels
        self._config = config
        self._is_prefill = is_prefill
        self._heads = config.num_attention_heads // mesh.shape[TP]
        options = kernels.compiler_options
        write_inputs = (BY_RANK, EVERYWHERE)
        self.write = program(self._write, mesh, write_inputs, BY_RANK, [0], options)
        read_inputs = (BY_RANK, EVERYWHERE, EVERYWHERE)
        self.read = program(self._read, mesh, read_inputs, EVERYWHERE, options=options)

    def random_inputs(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """A page of rows for each part, and one token's queries."""
        rng = np.random.default_rng(0)
        layout = self._layout
        rows = {
            part.name: rng.standard_normal((layout.page_size, part.width)).astype(layout.dtype)
            for part in layout.parts
        }
        width = rows[LATENT].shape[1]
        queries = rng.normal(scale=3 * width**-0.5, size=(1, self._heads, width))
        return rows, queries.astype(layout.dtype)

    def _write(self, pool: Arrays, rows: Arrays) -> Arrays:
        """The page arrives as a load or a commit brings one, and a step adds its second half."""
        written = dict(pool)
        is_first_half = jnp.arange(self._layout.page_size) < self._layout.page_size // 2
        for part in self._layout.parts:
            cache = self._last_layer(part, pool[part.name])
            encoded = _encoded(cache, rows[part.name])
            blank = self._blank(part, cache.pool)
            arriving = blank.with_rows(_on_last_page(blank, is_first_half).rows, encoded).pool
            second_half = _on_last_page(cache, ~is_first_half)
            if self._is_prefill:
                cache = cache.with_pages(_last_page(cache), arriving[0])
                written[part.name] = self._kernels.write_rows(cache, second_half, encoded).pool
            else:
                parcel = jnp.pad(arriving, ((cache.local_layer, 0), (0, 0), (0, 0), (0, 0)))
                cache = cache._replace(pool=write_pages(cache.pool, _last_page(cache), parcel))
                written[part.name] = cache.with_rows(second_half.rows, encoded).pool
        return written

    def _read(self, pool: Arrays, rows: Arrays, queries: jax.Array) -> Verdicts:
        verdicts: Verdicts = {}
        for part in self._layout.parts:
            array = pool[part.name]
            cache = self._last_layer(part, array)
            blank = self._blank(part, array)
            encoded = _encoded(cache, rows[part.name])
            every_row = jnp.ones(self._layout.page_size, bool)
            expected = blank.with_rows(_on_last_page(blank, every_row).rows, encoded)
            verdicts |= self._check_page(part, cache, expected, blank)
            if part.name == LATENT:
                verdicts |= self._check_attention(cache, expected, queries)
        as_numbers = {problem: holds.astype(jnp.int32) for problem, holds in verdicts.items()}
        return lax.pmin(as_numbers, (DATA, TP))

    def _last_layer(self, part: Part, array: jax.Array) -> PagedCache:
        return PagedCache(array, len(array) - 1, self._layout.packing(part))

    def _blank(self, part: Part, array: jax.Array) -> PagedCache:
        """A pool like `array`, of one empty page."""
        return self._last_layer(part, jnp.zeros((1, 1, *array.shape[2:]), array.dtype))

    def _check_page(
        self, part: Part, cache: PagedCache, expected: PagedCache, blank: PagedCache
    ) -> Verdicts:
        is_stray = _written_pages(cache.pool).at[-1, -1].set(False)
        exported = read_pages(cache.pool, _last_page(cache))[-1]
        verdicts = {
            f"a write of {part.name} rows landed on another page": ~is_stray.any(),
            f"the {part.name} rows were not read back": (exported == expected.pool[0]).all(),
        }
        if self._is_prefill:
            count = jnp.int32(1)
            copy = self._kernels.copy_pages(
                cache, _last_page(cache), blank, _last_page(blank), count
            )
            verdicts[f"the {part.name} rows were miscopied"] = (copy.pool == expected.pool).all()
        return verdicts

    def _check_attention(
        self, cache: PagedCache, expected: PagedCache, queries: jax.Array
    ) -> Verdicts:
        k = self._config.index_topk
        latent_dim = self._config.kv_lora_rank
        page_size = cache.page_size

        def batch_on(pool: PagedCache) -> Batch:
            tables = jnp.tile(_last_page(pool), (1, ceil_div(k, page_size) + 1))
            return Batch(jnp.zeros((1, 1), jnp.int32), jnp.full((1, 1), page_size - 1), tables)

        batch = batch_on(cache)
        results = {}
        if self._config.is_sparse:
            offsets = page_size - 1 - jnp.arange(k)
            chosen = jnp.maximum(offsets, -1)[None]  # The pool's very last row comes first.
            reference = sparse_mla.attend(queries, expected, chosen, batch_on(expected), latent_dim)
            for name, kernels in _forms_of_attention(self._kernels).items():
                results[name] = kernels.attend(queries, cache, chosen, batch, latent_dim)
        else:
            reference = dense_mla.attend(queries, expected, batch_on(expected), latent_dim)
            results["attention"] = self._kernels.attend_densely(queries, cache, batch, latent_dim)

        reference = reference.astype(jnp.float32)
        allowed = TOLERANCE[self._layout.dtype] * jnp.abs(reference).max()
        return {
            f"{name} read wrong rows": (jnp.abs(mixed - reference) <= allowed).all()
            for name, mixed in results.items()
        }


def _forms_of_attention(kernels: Kernels) -> dict[str, Kernels]:
    if kernels.name != "pallas":
        return {"attention": kernels}
    pallas: Any = kernels
    # Left to choose, the kernels mask a context of one page.
    return {"masked attention": pallas, "gathered attention": replace(pallas, masked_limit=0)}


def _written_pages(array: jax.Array) -> jax.Array:
    """Bool [layers, pages]. Wherever a whole page lands, it covers the first line of one."""
    layers, pages, _, lanes = array.shape

    def of_layer(layer: jax.Array) -> jax.Array:
        first_lines = lax.dynamic_slice(array, (layer, 0, 0, 0), (1, pages, 1, lanes))
        return (first_lines != 0).any((0, 2, 3))

    return lax.map(of_layer, jnp.arange(layers))


def _encoded(cache: PagedCache, rows: jax.Array) -> jax.Array:
    return cache.packing.encode(rows) if cache.packing else rows


def _last_page(cache: PagedCache) -> jax.Array:
    """[1]"""
    return jnp.array([cache.pool.shape[1] - 1], jnp.int32)


def _on_last_page(cache: PagedCache, is_written: jax.Array) -> PageMapping:
    """Row i goes to offset i, where `is_written` [page_size] holds."""
    offsets = jnp.arange(cache.page_size)
    rows = RowMapping(jnp.where(is_written, _last_page(cache), NOWHERE), offsets)
    sources = jnp.where(is_written, offsets, -1)[None]
    return PageMapping(rows, _last_page(cache), sources, num_pages=jnp.int32(1))
