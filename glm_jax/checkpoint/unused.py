"""Judges the tensors that the model has no place for.

One inside a layer, the embedding, the final norm or the head was meant to change the result, so
leaving it out would give other logits. It is refused, unless it is of a kind known to be harmless.
"""

import logging
import re
from collections.abc import Collection

from glm_jax.config import Config
from glm_jax.errors import SetupError, list_briefly

IN_A_LAYER = re.compile(r"(?:^|\.)model\.layers\.(\d+)\.")
AROUND_THE_LAYERS = re.compile(r"(?:^|\.)(?:model\.embed_tokens|model\.norm|lm_head)\.")
ONLY_IN_AN_MTP_LAYER = re.compile(r"model\.layers\.(\d+)\.(?:eh_proj|enorm|hnorm)\.")
HARMLESS = re.compile(
    r"""
      \.rotary_emb\.(inv_freq|cos_cached|sin_cached)$   # Computed from the config.
    | [._](input|input_global|activation)_scale$        # For quantized activations. Ours are not.
    | \.input_zero_point$                               # The same.
    | \.(q|k|v|kv|prob)_(global_)?scale$                # For a quantized cache. Ours has its own.
    | \.(q|k|v)_zero_point$                             # The same.
    | \._extra_state$                                   # A trainer's bookkeeping.
    | \.layers\.\d+\.(embed_tokens|shared_head\.head)\. # The MTP layer's copies of shared tables.
    """,
    re.VERBOSE,
)
logger = logging.getLogger(__name__)


def has_layer(names: Collection[str], number: int) -> bool:
    """Whether any of the tensors `names` belongs to that layer and matters to it."""
    prefix = f"model.layers.{number}."
    return any(name.startswith(prefix) and not HARMLESS.search(name) for name in names)


def judge_unused(names: Collection[str], config: Config, where: str) -> None:
    """Raises `SetupError` if any of these unused tensors matters, and otherwise logs them."""
    # An MTP layer only drafts, so one that the config does not ask for changes no output.
    mtp_layers = {int(match[1]) for match in map(ONLY_IN_AN_MTP_LAYER.match, names) if match}
    spare_layers = mtp_layers - set(config.layers)

    def matters(name: str) -> bool:
        if HARMLESS.search(name):
            return False
        layer = IN_A_LAYER.search(name)
        if not layer:
            return bool(AROUND_THE_LAYERS.search(name))
        number = int(layer[1])
        shares_index = config.is_sparse and number not in config.indexed_layers
        if ".indexer." in name and number in config.layers and shares_index:
            # The config switches this indexer off, which is how people try index sharing.
            # transformers does not use its tensors either.
            return False
        return number not in spare_layers

    refused = sorted(filter(matters, names))
    if refused:
        others = f" (and {len(refused) - 1} more)" if len(refused) > 1 else ""
        raise SetupError(
            f"tensor {refused[0]}{others} in {where} would change the result, "
            f"but {_why_unused(refused[0], config)}"
        )
    if names:
        logger.warning(
            "Ignoring tensors in %s that the model does not use: %s", where, list_briefly(names)
        )


def _why_unused(name: str, config: Config) -> str:
    if layer := IN_A_LAYER.search(name):
        number = int(layer[1])
        expert = re.search(r"\.experts\.(\d+)\.", name)
        if number not in config.layers:
            return f"the config's num_hidden_layers is {config.num_hidden_layers}"
        if "experts." in name and number not in config.expert_layers:
            return f"the config makes layer {number} dense"
        if expert and int(expert[1]) >= config.n_routed_experts:
            return f"the config's n_routed_experts is {config.n_routed_experts}"
    return "the model that the config describes has no place for it"
