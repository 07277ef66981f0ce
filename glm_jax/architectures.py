"""The values of config.json's `model_type` that are served, and what each implies."""

import reprlib
from pathlib import Path
from typing import Any

from glm_jax.errors import SetupError

GLM5 = "glm_moe_dsa"
FLASH = "glm4_moe_lite"
SERVED = {GLM5: "GLM-5", FLASH: "GLM-4.7-Flash"}
# Their names suggest that they are among those, so the error says what they are.
RELATIVES = {"glm5_next": "GLM-5.3-Flash", "glm_loop": "GLM-5.4", "glm4_moe": "GLM-4.5 to 4.7"}

# What transformers assumes for a field that is left out.
_COMMON_DEFAULTS = {
    "vocab_size": 154880,
    "max_position_embeddings": 202752,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "rope_theta": 10000,
}
DEFAULTS = {
    GLM5: {
        **_COMMON_DEFAULTS,
        "hidden_size": 6144,
        "num_hidden_layers": 78,
        "num_attention_heads": 64,
        "q_lora_rank": 2048,
        "index_topk": 2048,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "intermediate_size": 12288,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5,
    },
    FLASH: {
        **_COMMON_DEFAULTS,
        "hidden_size": 2048,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "q_lora_rank": 768,
        "intermediate_size": 10240,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
    },
}
# Null is as good as leaving these out. For the other fields above it is an error.
_NULLABLE = ("first_k_dense_replace", "routed_scaling_factor")
_INDEXER_SIZES = ("index_topk", "index_n_heads", "index_head_dim")


def check_model_type(body: dict[str, Any], path: Path) -> None:
    model_type = body.get("model_type")
    if str(model_type) in SERVED:
        return
    relative = RELATIVES.get(str(model_type))
    note = f" ({relative}, which is another architecture)" if relative else ""
    served = " and ".join(f"{name}'s {served_type!r}" for served_type, name in SERVED.items())
    raise SetupError(
        f"{path} has model_type {reprlib.repr(model_type)}{note}; only {served} are served"
    )


def complete(body: dict[str, Any]) -> dict[str, Any]:
    """`body` with its architecture's defaults, and without null fields."""
    model_type = body.get("model_type", GLM5)
    defaults = DEFAULTS[model_type]
    body = {name: value for name, value in (defaults | body).items() if value is not None}
    if model_type == FLASH:
        _check_flash(body)
    else:
        for name in _INDEXER_SIZES:
            if name not in body:  # `Config` would take it for a model with no indexer.
                raise SetupError(f"{name} is null")
    return {name: defaults[name] for name in _NULLABLE} | body


def _check_flash(body: dict[str, Any]) -> None:
    for name, value in body.items():
        if name.startswith(("index_", "indexer_")):
            raise SetupError(f"{name} is {reprlib.repr(value)}, but {FLASH} has no indexer")
    # transformers reads the first of each pair too, and it changes the model if the two differ.
    pairs = {"head_dim": "qk_rope_head_dim", "num_key_value_heads": "num_attention_heads"}
    for name, twin in pairs.items():
        if name in body and twin in body and body[name] != body[twin]:
            raise SetupError(
                f"{name} is {reprlib.repr(body[name])}; "
                f"it must equal {twin}, which is {reprlib.repr(body[twin])}"
            )
