"""Typical results for the two choices that depend on the weights: of keys, and of experts."""

import functools
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from experiments.cost.values import Operands, StandIn
from glm_jax.config import Config
from glm_jax.kernels.experts import sort_routes

DRAWS = 15  # Of routings, to find the typical one among.


def stand_ins(config: Config, live_share: float) -> dict[str, StandIn]:
    """`live_share` is the share of all ranks' tokens that are not padding."""

    def routes(call: Any, _: Operands) -> list[np.ndarray]:
        num_tokens = call.invars[0].aval.shape[0]
        num_local_experts = call.outvars[-1].aval.size - 1
        return _busiest_routes(
            config, num_tokens, round(live_share * num_tokens), num_local_experts
        )

    return {"topk": _spread_positions, "_has_too_many_ties": _never, "sort_routes": routes}


def _never(call: JaxprEqn, _: Operands) -> list[np.ndarray]:
    return [np.array(False)]


def _spread_positions(call: JaxprEqn, scalars: Operands) -> list[np.ndarray]:
    """The kernel's result if the chosen keys lie evenly, up to the query's own."""
    shape = call.params["out_avals"][0].shape
    k = shape[1] * shape[2]
    lengths = scalars[0][:, None].astype(np.int64)
    ranks = np.arange(k)
    positions = (ranks + 1) * np.maximum(lengths, k) // k - 1
    return [np.where(ranks < lengths, positions, -1).reshape(shape).astype(np.int32)]


@functools.cache
def _busiest_routes(
    config: Config, num_tokens: int, num_live: int, num_local_experts: int
) -> list[np.ndarray]:
    """Tokens choose at random, and all devices wait for the busiest. This is the median draw's."""
    rng = np.random.default_rng(0)
    k = config.num_experts_per_tok
    draws = []
    for _ in range(DRAWS):
        preferences = rng.random((num_live, config.n_routed_experts), np.float32)
        choices = preferences.argpartition(k - 1)[:, :k]
        counts = np.bincount(choices.ravel(), minlength=config.n_routed_experts)
        loads = [
            (np.count_nonzero(own), own.sum()) for own in counts.reshape(-1, num_local_experts)
        ]
        busiest = loads.index(max(loads))
        draws.append((max(loads), choices - busiest * num_local_experts))
    _, choices = sorted(draws, key=lambda draw: draw[0])[DRAWS // 2]
    padded = np.pad(choices, ((0, num_tokens - num_live), (0, 0)), constant_values=-1)
    gates = np.ones(padded.shape, np.float32)
    routes = sort_routes(padded.astype(np.int32), gates, num_local_experts)
    return jax.device_get(jax.tree.leaves(routes))
