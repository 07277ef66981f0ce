"""Write a random-weight checkpoint in the layout that GLM-5 has on the Hugging Face Hub.

    python -m experiments.random_checkpoint --spec SPEC.json --output_dir DIR

A spec is {"seed", "shards", "config"}, and perhaps a default "temperature"; its config overrides BASE.
The weights are shaped so that mistakes show: no norm weight is 1, no bias is 0, the routing bias sits on a
large offset as in the real model, and the MTP layer guesses right often enough to exercise both accept and reject.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from absl import app, flags
from safetensors.numpy import save_file

type Json = dict[str, Any]
type Tensors = Iterator[tuple[str, np.ndarray]]

SPECS = Path(__file__).parent / "specs"
ROLES = [
    "<|endoftext|>",
    "[gMASK]",
    "<sop>",
    "<|system|>",
    "<|user|>",
    "<|assistant|>",
    "<|observation|>",
]
STOPS = ["<|endoftext|>", "<|user|>", "<|observation|>"]
TAGS = [
    f"<{s}{n}>"
    for n in ("think", "tool_call", "tool_response", "arg_key", "arg_value")
    for s in ("", "/")
]
BASE = {
    "architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa", "dtype": "bfloat16",
    "attention_bias": False, "hidden_act": "silu", "rms_norm_eps": 1e-5, "tie_word_embeddings": False,
    "rope_interleave": True, "indexer_rope_interleave": True, "max_position_embeddings": 202752,
    "rope_parameters": {"rope_theta": 1000000, "rope_type": "default"},
    "scoring_func": "sigmoid", "topk_method": "noaux_tc", "n_group": 1, "topk_group": 1,
    "norm_topk_prob": True, "routed_scaling_factor": 2.5, "n_shared_experts": 1,
    "first_k_dense_replace": 1, "num_nextn_predict_layers": 1,
}  # fmt: skip


def byte_tokenizer(size: int) -> Json:
    """The body of a tokenizer.json with exactly `size` ids: bytes, byte pairs as filler, GLM's control tokens."""
    alphabet = [chr(c) for c in (*range(33, 127), *range(161, 173), *range(174, 324))]
    pairs = [[a, b] for a in alphabet for b in alphabet][: size - 256 - len(ROLES) - len(TAGS)]
    vocab = {token: i for i, token in enumerate(alphabet + [a + b for a, b in pairs])}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": token, "special": token in ROLES} | plain
            for i, token in enumerate(ROLES + TAGS, len(vocab))
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": pairs},
    }


def weights(c: Json, rng: np.random.Generator) -> Tensors:
    """Yield (name, float32 array) for every tensor, the MTP layer included."""
    d = c["hidden_size"]
    heads = c["num_attention_heads"]
    rope = c["qk_rope_head_dim"]
    q_rank = c["q_lora_rank"]
    kv_rank = c["kv_lora_rank"]
    depth = c["num_hidden_layers"]

    def linear(rows: int, cols: int, gain: float = 1.0) -> np.ndarray:
        return rng.standard_normal((rows, cols), np.float32) * np.float32(gain / cols**0.5)

    def norm(size: int) -> np.ndarray:
        return rng.uniform(0.85, 1.15, size).astype(np.float32)

    def mlp(name: str, width: int, gain: float) -> Tensors:
        yield f"{name}.gate_proj.weight", linear(width, d)
        yield f"{name}.up_proj.weight", linear(width, d)
        yield f"{name}.down_proj.weight", linear(d, width, gain)

    residual = 0.4 / depth**0.5
    yield "model.embed_tokens.weight", linear(c["vocab_size"], d, d**0.5)
    yield "lm_head.weight", linear(c["vocab_size"], d, 3.0)
    yield "model.norm.weight", norm(d)
    for i in range(depth + c["num_nextn_predict_layers"]):
        layer = f"model.layers.{i}"
        attn = f"model.layers.{i}.self_attn"
        yield f"{layer}.input_layernorm.weight", norm(d)
        yield f"{layer}.post_attention_layernorm.weight", norm(d)
        yield f"{attn}.q_a_proj.weight", linear(q_rank, d)
        yield f"{attn}.q_a_layernorm.weight", norm(q_rank)
        yield f"{attn}.q_b_proj.weight", linear(heads * (c["qk_nope_head_dim"] + rope), q_rank, 2.0)
        yield f"{attn}.kv_a_proj_with_mqa.weight", linear(kv_rank + rope, d)
        yield f"{attn}.kv_a_layernorm.weight", norm(kv_rank)
        yield (
            f"{attn}.kv_b_proj.weight",
            linear(heads * (c["qk_nope_head_dim"] + c["v_head_dim"]), kv_rank),
        )
        yield f"{attn}.o_proj.weight", linear(d, heads * c["v_head_dim"], 2 * residual)
        if i >= depth or c.get("indexer_types", ["full"] * depth)[i] == "full":
            yield (
                f"{attn}.indexer.wq_b.weight",
                linear(c["index_n_heads"] * c["index_head_dim"], q_rank),
            )
            yield f"{attn}.indexer.wk.weight", linear(c["index_head_dim"], d)
            yield f"{attn}.indexer.k_norm.weight", norm(c["index_head_dim"])
            yield f"{attn}.indexer.k_norm.bias", norm(c["index_head_dim"]) - 1
            yield f"{attn}.indexer.weights_proj.weight", linear(c["index_n_heads"], d)
        if i < c["first_k_dense_replace"]:
            yield from mlp(f"{layer}.mlp", c["intermediate_size"], residual)
        else:
            experts = c["n_routed_experts"]
            yield f"{layer}.mlp.gate.weight", linear(experts, d)
            yield (
                f"{layer}.mlp.gate.e_score_correction_bias",
                np.asarray(rng.uniform(33.9, 34.1, experts), np.float32),
            )
            yield from mlp(
                f"{layer}.mlp.shared_experts",
                c["moe_intermediate_size"] * c["n_shared_experts"],
                residual,
            )
            for e in range(experts):
                yield from mlp(f"{layer}.mlp.experts.{e}", c["moe_intermediate_size"], residual / 2)
        if i >= depth:
            yield f"{layer}.enorm.weight", norm(d)
            yield f"{layer}.hnorm.weight", norm(d)
            yield (
                f"{layer}.eh_proj.weight",
                np.hstack([np.eye(d, dtype=np.float32), linear(d, d, 0.3)]),
            )
            yield f"{layer}.shared_head.norm.weight", norm(d)


def stored(name: str, w: np.ndarray, block: list[int] | None) -> dict[str, np.ndarray]:
    """The tensor as the Hub stores it: bf16, or e4m3 with one scale a block; the routing bias in fp32."""
    if name.endswith("correction_bias"):
        return {name: w}
    unquantised = ("embed_tokens", "lm_head", "mlp.gate.weight", "weights_proj", "eh_proj")
    if block is None or w.ndim == 1 or any(part in name for part in unquantised):
        return {name: w.astype(ml_dtypes.bfloat16)}
    (rows, cols) = w.shape
    (bh, bw) = block
    tiles = np.pad(np.abs(w), ((0, -rows % bh), (0, -cols % bw))).reshape(
        -(-rows // bh), bh, -1, bw
    )
    scale = tiles.max(axis=(1, 3)) / np.float32(448)
    quantised = w / scale.repeat(bh, 0).repeat(bw, 1)[:rows, :cols]
    return {name: quantised.astype(ml_dtypes.float8_e4m3fn), f"{name}_scale_inv": scale}


def spec_of(name: str, **config: Any) -> Json:
    """One of `SPECS`, with changes to its config."""
    spec = json.loads((SPECS / f"{name}.json").read_bytes())
    return spec | {"config": spec["config"] | config}


def write(spec: Json, out: Path) -> None:
    config = BASE | spec["config"]
    save(
        spec,
        weights(config, np.random.default_rng(spec["seed"])),
        byte_tokenizer(config["vocab_size"]),
        out,
    )


def save(spec: Json, named: Tensors, tokenizer: Json, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    config = BASE | spec["config"]
    stops = [t["id"] for t in tokenizer["added_tokens"] if t["content"] in STOPS]
    config |= {
        "eos_token_id": stops,
        "pad_token_id": stops[0],
        "num_key_value_heads": config["num_attention_heads"],
    }
    block = config.get("quantization_config", {}).get("weight_block_size")
    tensors: dict[str, np.ndarray] = {}
    for name, w in named:
        tensors |= stored(name, w, block)
    count = spec["shards"]
    files = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    where = {name: files[i * count // len(tensors)] for i, name in enumerate(sorted(tensors))}
    for file in files:
        save_file(
            {n: t for n, t in tensors.items() if where[n] == file}, out / file, {"format": "pt"}
        )
    for file, body in {
        "config.json": config,
        "tokenizer.json": tokenizer,
        "generation_config.json": {
            "eos_token_id": stops,
            "temperature": spec.get("temperature", 1.0),
            "top_p": 0.95,
        },
        "model.safetensors.index.json": {
            "metadata": {"total_size": sum(t.nbytes for t in tensors.values())},
            "weight_map": where,
        },
    }.items():
        (out / file).write_text(json.dumps(body, indent=1) + "\n")


if __name__ == "__main__":
    SPEC = flags.DEFINE_string(
        "spec", str(SPECS / "bench.json"), "The spec. By default, the benchmark checkpoint's."
    )
    OUTPUT_DIR = flags.DEFINE_string(
        "output_dir", None, "Where to write the checkpoint.", required=True
    )
    app.run(lambda _: write(json.loads(Path(SPEC.value).read_bytes()), Path(OUTPUT_DIR.value)))
