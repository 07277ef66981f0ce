"""transformers accepts several spellings of many config.json settings. This picks one of each."""

from typing import Any

from glm_jax.architectures import complete
from glm_jax.checkpoint.files import INDEX, SINGLE_FILE
from glm_jax.errors import SetupError
from glm_jax.quantization_settings import read_settings

INDEXER_LETTERS = {"full": "F", "shared": "S", "F": "F", "S": "S"}
type Body = dict[str, Any]


def standardize(body: Body) -> Body:
    """The fields of `Config`. Raises `SetupError` for a setting that would otherwise be ignored."""
    body = complete(body)
    _refuse_unsupported(body)
    return body | _rope(body) | _indexer_schedule(body) | _quantization(body)


def _refuse_unsupported(body: Body) -> None:
    if body.get("transformers_weights", INDEX) not in (INDEX, SINGLE_FILE):
        raise SetupError(
            f"transformers_weights is {body['transformers_weights']!r}; "
            f"weights are read only through {INDEX}, or from {SINGLE_FILE}"
        )
    if not body.get("is_causal", True):
        raise SetupError(f"is_causal is {body['is_causal']!r}; only causal attention is served")
    if body.get("per_layer_config"):
        raise SetupError("per_layer_config is set; layers cannot have settings of their own")
    for kind in ("sliding_attention", "chunked_attention", "linear_attention"):
        if kind in str(body.get("layer_types")):
            raise SetupError(f"layer_types has {kind!r}; only full or indexed attention is served")


def _rope(body: Body) -> Body:
    """In order of precedence: `rope_scaling`, `rope_parameters`, a top-level `rope_theta`."""
    newer = _section(body, "rope_parameters")
    older = _section(body, "rope_scaling")
    rope = older or newer
    section = "rope_scaling" if older else "rope_parameters"
    for name, value in rope.items():
        if isinstance(value, dict):
            raise SetupError(f"{section}.{name} is an object; all layers must have the same RoPE")
    type_field = "rope_type" if "rope_type" in rope else "type"
    if rope.get(type_field, "default") != "default":
        raise SetupError(
            f"{section}.{type_field} is {rope[type_field]!r}; only 'default' is served"
        )
    factor = rope.get("partial_rotary_factor", body.get("partial_rotary_factor", 1))
    if factor not in (1, None):
        raise SetupError(
            f"partial_rotary_factor is {factor!r}; RoPE must rotate all of qk_rope_head_dim"
        )

    theta = rope.get("rope_theta", body.get("rope_theta"))
    if "rope_theta" not in rope and newer.get("rope_theta", theta) != theta:
        raise SetupError(
            f"rope_parameters.rope_theta is {newer['rope_theta']!r}, but rope_scaling hides it and "
            f"makes it {theta!r}; remove one of the two sections"
        )
    return {"rope_theta": theta}


def _indexer_schedule(body: Body) -> Body:
    """A value that is not understood is left as it is, for `Config` to refuse."""
    fields: Body = {}
    pattern = body.get("index_topk_pattern")
    if isinstance(pattern, list) and all(str(kind) in INDEXER_LETTERS for kind in pattern):
        fields["index_topk_pattern"] = "".join(INDEXER_LETTERS[kind] for kind in pattern)
    if body.get("indexer_types"):  # The list overrides the pattern, which is then not checked.
        fields["index_topk_pattern"] = None
    if isinstance(body.get("index_topk_freq"), int):
        fields["index_topk_freq"] = max(body["index_topk_freq"], 1)
    return fields


def _quantization(body: Body) -> Body:
    settings = read_settings(_section(body, "quantization_config"))
    return settings._asdict() | {"stored_formats": ()}


def _section(body: Body, name: str) -> Body:
    section = body.get(name, {})
    if not isinstance(section, dict):
        raise SetupError(f"{name} is {section!r}; it must be an object")
    return section
