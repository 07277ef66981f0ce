"""`quantization_config` as compressed-tensors writes it."""

FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
FP8_CHANNEL = {"type": "float", "num_bits": 8, "strategy": "channel", "group_size": None}
FP8_BLOCK = FP8_CHANNEL | {"strategy": "block", "block_structure": [32, 16]}


def compressed_tensors(*weights, **settings):
    """A group for each of `weights`, which may also have that group's `targets` and `inputs`."""
    groups = {
        f"group_{i}": {
            "targets": group.get("targets", ["Linear"]),
            "weights": {"symmetric": True} | group,
            "input_activations": group.get("inputs"),
        }
        for i, group in enumerate(weights)
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ["lm_head"],
        "sparsity_config": {},
        "transform_config": {},
    } | settings
