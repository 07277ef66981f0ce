"""Writes a random-weight checkpoint in the layout that GLM-5 has on the Hugging Face Hub.

    python -m experiments.random_checkpoint --spec SPEC.json --output_dir DIR

A spec has "seed", "shards" and "config", and perhaps a default "temperature". Its config overrides
BASE, and a field that it sets to null is left out. Without `index_topk` there is no indexer. With
`quant_algo` NVFP4 the routed experts are packed as ModelOpt packs them, except the MTP layer's.

The weights are chosen so that mistakes show: no norm weight is 1, no bias is 0, the routing bias
sits on a large offset as in the real model, and the MTP layer guesses right often enough to
exercise both accepting and rejecting.

The order of the random draws decides the weights, which the reference outputs depend on.
"""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from absl import app, flags
from safetensors.numpy import save_file

from glm_jax.quantization import NVFP4_GROUP
from sharding.arithmetic import ceil_div

type Json = dict[str, Any]
type Tensors = Iterator[tuple[str, np.ndarray]]

SPECS = Path(__file__).parent / "specs"
BOTH_ROLES = [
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
    "<think>", "</think>",
    "<tool_call>", "</tool_call>",
    "<tool_response>", "</tool_response>",
    "<arg_key>", "</arg_key>",
    "<arg_value>", "</arg_value>",
]  # fmt: skip
BASE = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "attention_bias": False,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "rope_interleave": True,
    "indexer_rope_interleave": True,
    "max_position_embeddings": 202752,
    "rope_parameters": {"rope_theta": 1000000, "rope_type": "default"},
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
}
UNQUANTISED = ("embed_tokens", "lm_head", "mlp.gate.weight", "weights_proj", "eh_proj")
FP8_MAX = 448
FP4_MAX = 6


def byte_tokenizer(size: int) -> Json:
    """The body of a tokenizer.json with exactly `size` ids.

    They are the bytes, then pairs of bytes as filler, and then GLM's control tokens.
    """
    # The characters with which byte-level BPE spells the 256 bytes.
    alphabet = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
    num_pairs = size - len(alphabet) - len(BOTH_ROLES) - len(TAGS)
    pairs = [list(pair) for pair in itertools.product(alphabet, repeat=2)][:num_pairs]
    pieces = alphabet + ["".join(pair) for pair in pairs]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    matched_exactly = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": spelling, "special": spelling in BOTH_ROLES} | matched_exactly
            for token, spelling in enumerate(BOTH_ROLES + TAGS, len(vocab))
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": pairs},
    }


def weights(config: Json, rng: np.random.Generator) -> Tensors:
    """The name and float32 array of every tensor, including the MTP layer's."""
    return _RandomWeights(config, rng).model()


class _RandomWeights:
    def __init__(self, config: Json, rng: np.random.Generator) -> None:
        self._config = config
        self._rng = rng
        self._hidden = config["hidden_size"]
        self._num_layers = config["num_hidden_layers"]
        # The gain of a matrix that writes to the residual stream.
        self._residual_gain = 0.4 / self._num_layers**0.5

    def model(self) -> Tensors:
        hidden = self._hidden
        vocab_size = self._config["vocab_size"]
        yield "model.embed_tokens.weight", self._linear(vocab_size, hidden, gain=hidden**0.5)
        yield "lm_head.weight", self._linear(vocab_size, hidden, gain=3.0)
        yield "model.norm.weight", self._norm(hidden)
        for layer in range(self._num_layers + self._config["num_nextn_predict_layers"]):
            yield from self._layer(layer)

    def _layer(self, layer: int) -> Tensors:
        config = self._config
        prefix = f"model.layers.{layer}"
        is_mtp = layer >= self._num_layers
        indexer_types = config.get("indexer_types", ["full"] * self._num_layers)
        yield f"{prefix}.input_layernorm.weight", self._norm(self._hidden)
        yield f"{prefix}.post_attention_layernorm.weight", self._norm(self._hidden)
        yield from self._attention(f"{prefix}.self_attn")
        if "index_topk" in config and (is_mtp or indexer_types[layer] == "full"):
            yield from self._indexer(f"{prefix}.self_attn.indexer")
        if layer < config["first_k_dense_replace"]:
            yield from self._mlp(f"{prefix}.mlp", config["intermediate_size"], self._residual_gain)
        else:
            yield from self._experts(f"{prefix}.mlp")
        if is_mtp:
            yield from self._mtp(prefix)

    def _attention(self, prefix: str) -> Tensors:
        config = self._config
        hidden = self._hidden
        heads = config["num_attention_heads"]
        q_rank = config["q_lora_rank"]
        kv_rank = config["kv_lora_rank"]
        nope_dim = config["qk_nope_head_dim"]
        rope_dim = config["qk_rope_head_dim"]
        value_dim = config["v_head_dim"]
        output_gain = 2 * self._residual_gain
        yield f"{prefix}.q_a_proj.weight", self._linear(q_rank, hidden)
        yield f"{prefix}.q_a_layernorm.weight", self._norm(q_rank)
        yield f"{prefix}.q_b_proj.weight", self._linear(heads * (nope_dim + rope_dim), q_rank, 2.0)
        yield f"{prefix}.kv_a_proj_with_mqa.weight", self._linear(kv_rank + rope_dim, hidden)
        yield f"{prefix}.kv_a_layernorm.weight", self._norm(kv_rank)
        yield f"{prefix}.kv_b_proj.weight", self._linear(heads * (nope_dim + value_dim), kv_rank)
        yield f"{prefix}.o_proj.weight", self._linear(hidden, heads * value_dim, output_gain)

    def _indexer(self, prefix: str) -> Tensors:
        heads = self._config["index_n_heads"]
        head_dim = self._config["index_head_dim"]
        yield f"{prefix}.wq_b.weight", self._linear(heads * head_dim, self._config["q_lora_rank"])
        yield f"{prefix}.wk.weight", self._linear(head_dim, self._hidden)
        yield f"{prefix}.k_norm.weight", self._norm(head_dim)
        yield f"{prefix}.k_norm.bias", self._norm(head_dim) - 1
        yield f"{prefix}.weights_proj.weight", self._linear(heads, self._hidden)

    def _experts(self, prefix: str) -> Tensors:
        num_experts = self._config["n_routed_experts"]
        width = self._config["moe_intermediate_size"]
        shared_width = width * self._config["n_shared_experts"]
        yield f"{prefix}.gate.weight", self._linear(num_experts, self._hidden)
        routing_bias = self._rng.uniform(33.9, 34.1, num_experts)
        yield f"{prefix}.gate.e_score_correction_bias", np.asarray(routing_bias, np.float32)
        yield from self._mlp(f"{prefix}.shared_experts", shared_width, self._residual_gain)
        for expert in range(num_experts):
            yield from self._mlp(f"{prefix}.experts.{expert}", width, self._residual_gain / 2)

    def _mlp(self, prefix: str, width: int, output_gain: float) -> Tensors:
        yield f"{prefix}.gate_proj.weight", self._linear(width, self._hidden)
        yield f"{prefix}.up_proj.weight", self._linear(width, self._hidden)
        yield f"{prefix}.down_proj.weight", self._linear(self._hidden, width, output_gain)

    def _mtp(self, prefix: str) -> Tensors:
        hidden = self._hidden
        yield f"{prefix}.enorm.weight", self._norm(hidden)
        yield f"{prefix}.hnorm.weight", self._norm(hidden)
        # The next token's embedding passes through unchanged, which makes many drafts right.
        from_embedding = np.eye(hidden, dtype=np.float32)
        from_state = self._linear(hidden, hidden, gain=0.3)
        yield f"{prefix}.eh_proj.weight", np.hstack([from_embedding, from_state])
        yield f"{prefix}.shared_head.norm.weight", self._norm(hidden)

    def _linear(self, outputs: int, inputs: int, gain: float = 1.0) -> np.ndarray:
        scale = np.float32(gain / inputs**0.5)
        return self._rng.standard_normal((outputs, inputs), np.float32) * scale

    def _norm(self, size: int) -> np.ndarray:
        return self._rng.uniform(0.85, 1.15, size).astype(np.float32)


def stored(name: str, weight: np.ndarray, block: list[int] | None) -> dict[str, np.ndarray]:
    """The tensor as the Hub stores it.

    That is bf16, or FP8 with a scale for each `block`. The routing bias stays in float32.
    """
    if name.endswith("correction_bias"):
        return {name: weight}
    if block is None or weight.ndim == 1 or any(part in name for part in UNQUANTISED):
        return {name: weight.astype(ml_dtypes.bfloat16)}
    rows, columns = weight.shape
    block_rows, block_columns = block
    padded = np.pad(np.abs(weight), ((0, -rows % block_rows), (0, -columns % block_columns)))
    blocks = padded.reshape(ceil_div(rows, block_rows), block_rows, -1, block_columns)
    scales = blocks.max(axis=(1, 3)) / np.float32(FP8_MAX)
    element_scales = scales.repeat(block_rows, 0).repeat(block_columns, 1)[:rows, :columns]
    quantised = (weight / element_scales).astype(ml_dtypes.float8_e4m3fn)
    return {name: quantised, f"{name}_scale_inv": scales}


def as_nvfp4(name: str, weight: np.ndarray) -> dict[str, np.ndarray]:
    """The tensors that ModelOpt stores for a matrix."""
    groups = weight.reshape(len(weight), -1, NVFP4_GROUP)
    global_scale = np.abs(weight).max() / np.float32(FP4_MAX * FP8_MAX)
    smallest = ml_dtypes.finfo(ml_dtypes.float8_e4m3fn).smallest_subnormal  # For a group of zeros.
    scales = np.maximum(np.abs(groups).max(-1) / FP4_MAX / global_scale, np.float32(smallest))
    scales = scales.astype(ml_dtypes.float8_e4m3fn)
    values = groups / (scales.astype(np.float32) * global_scale)[..., None]
    codes = values.clip(-FP4_MAX, FP4_MAX).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    codes = codes.reshape(weight.shape)
    return {
        name: codes[:, 0::2] | codes[:, 1::2] << 4,
        f"{name}_scale": scales,
        f"{name}_scale_2": np.array(global_scale, np.float32),
        name.replace(".weight", ".input_scale"): np.array(0.002, np.float32),
    }


def config_of(spec: Json) -> Json:
    return {name: value for name, value in (BASE | spec["config"]).items() if value is not None}


def spec_of(name: str, **config: Any) -> Json:
    """One of `SPECS`, with changes to its config."""
    spec = json.loads((SPECS / f"{name}.json").read_bytes())
    return spec | {"config": spec["config"] | config}


def write(spec: Json, folder: Path) -> None:
    config = config_of(spec)
    tensors = weights(config, np.random.default_rng(spec["seed"]))
    save(spec, tensors, byte_tokenizer(config["vocab_size"]), folder)


def save(spec: Json, tensors: Tensors, tokenizer: Json, folder: Path) -> None:
    """Writes a whole checkpoint from float32 tensors."""
    folder.mkdir(parents=True, exist_ok=True)
    config = config_of(spec)
    stop_tokens = [added["id"] for added in tokenizer["added_tokens"] if added["content"] in STOPS]
    config |= {
        "eos_token_id": stop_tokens,
        "pad_token_id": stop_tokens[0],
        "num_key_value_heads": config["num_attention_heads"],
    }
    quantization = config.get("quantization_config", {})
    is_nvfp4 = quantization.get("quant_algo") == "NVFP4"
    mtp_prefix = f"model.layers.{config['num_hidden_layers']}."
    stored_tensors: dict[str, np.ndarray] = {}
    for name, weight in tensors:
        if is_nvfp4 and ".mlp.experts." in name and not name.startswith(mtp_prefix):
            stored_tensors |= as_nvfp4(name, weight)
        else:
            stored_tensors |= stored(name, weight, quantization.get("weight_block_size"))
    index = _save_shards(stored_tensors, spec["shards"], folder)
    json_files = {
        "config.json": config,
        "tokenizer.json": tokenizer,
        "generation_config.json": {
            "eos_token_id": stop_tokens,
            "temperature": spec.get("temperature", 1.0),
            "top_p": 0.95,
        },
        "model.safetensors.index.json": index,
    }
    for file, body in json_files.items():
        (folder / file).write_text(json.dumps(body, indent=1) + "\n")


def _save_shards(tensors: dict[str, np.ndarray], num_shards: int, folder: Path) -> Json:
    """Writes the safetensors files, and returns their index."""
    files = [f"model-{shard + 1:05}-of-{num_shards:05}.safetensors" for shard in range(num_shards)]
    weight_map = {}
    for position, name in enumerate(sorted(tensors)):
        weight_map[name] = files[position * num_shards // len(tensors)]
    for file in files:
        contents = {name: tensor for name, tensor in tensors.items() if weight_map[name] == file}
        save_file(contents, folder / file, {"format": "pt"})
    total_size = sum(tensor.nbytes for tensor in tensors.values())
    return {"metadata": {"total_size": total_size}, "weight_map": weight_map}


def main(_argv: list[str]) -> None:
    spec = json.loads(Path(flags.FLAGS.spec).read_bytes())
    write(spec, Path(flags.FLAGS.output_dir))


if __name__ == "__main__":
    flags.DEFINE_string(
        "spec", str(SPECS / "bench.json"), "The spec. By default, the benchmark checkpoint's."
    )
    flags.DEFINE_string("output_dir", None, "Where to write the checkpoint.", required=True)
    app.run(main)
