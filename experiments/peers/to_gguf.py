"""Rewrites the benchmark checkpoint as a bf16 GGUF file for llama.cpp.

    python to_gguf.py CHECKPOINT_DIR OUT.gguf

The tokenizer and the MTP layer are left out. It runs in the peers' environment, with gguf, torch
and safetensors.
"""

import json
import sys
from pathlib import Path
from typing import Any

# GGUF's names for the config's fields.
FIELDS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "vocab_size": "vocab_size",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "layer_norm_rms_eps": "rms_norm_eps",
    "rope_dimension_count": "qk_rope_head_dim",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "value_length": "kv_lora_rank",
    "value_length_mla": "v_head_dim",
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_count": "n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_count": "n_shared_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
    "indexer_head_count": "index_n_heads",
    "indexer_key_length": "index_head_dim",
    "indexer_top_k": "index_topk",
}


def rearranged(config: dict[str, Any], source: dict[str, Any]) -> dict[str, Any]:
    """llama.cpp takes kv_b_proj in its absorbed halves, and a layer's experts as one tensor."""
    import torch

    mtp_layer = f"layers.{config['num_hidden_layers']}."
    tensors: dict[str, Any] = {}
    for name, tensor in source.items():
        if mtp_layer in name:
            continue
        if name.endswith("kv_b_proj.weight"):
            by_head = tensor.unflatten(0, (config["num_attention_heads"], -1))
            keys, values = by_head.split([config["qk_nope_head_dim"], config["v_head_dim"]], 1)
            tensors[name.replace("kv_b", "k_b")] = keys.mT
            tensors[name.replace("kv_b", "v_b")] = values
        elif ".experts.0." in name:
            experts = [
                source[name.replace(".experts.0.", f".experts.{expert}.")]
                for expert in range(config["n_routed_experts"])
            ]
            tensors[name.replace(".experts.0.", ".experts.")] = torch.stack(experts)
        elif ".experts." not in name:
            tensors[name.replace("correction_bias", "correction.bias")] = tensor
    return tensors


def main(folder: Path, output: str) -> None:
    import gguf
    import torch
    from safetensors.torch import load_file

    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(output, "glm-dsa")
    metadata = {key: config[field] for key, field in FIELDS.items()}
    metadata |= {
        "head_count_kv": 1,
        "rope_freq_base": config["rope_parameters"]["rope_theta"],
        "key_length": config["kv_lora_rank"] + config["qk_rope_head_dim"],
        "key_length_mla": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
        "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID,
        "tokenizer_model": "none",
    }
    for key, value in metadata.items():
        getattr(writer, f"add_{key}")(value)

    source = {}
    for file in folder.glob("*.safetensors"):
        source.update(load_file(file))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM_DSA, config["num_hidden_layers"])
    for name, tensor in rearranged(config, source).items():
        gguf_name = names.get_name(name, (".weight", ".bias"))
        if tensor.ndim == 1 or "gate_inp" in gguf_name:  # Norms and the router must be float32.
            writer.add_tensor(gguf_name, tensor.float().numpy())
        else:
            raw_bytes = tensor.contiguous().view(torch.uint8).numpy()
            writer.add_tensor(gguf_name, raw_bytes, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
