"""Tokens a second for Hugging Face transformers on a checkpoint: prefill, then greedy decode.

    python time_transformers.py CHECKPOINT_DIR {float32,bfloat16} PROMPT_TOKENS STREAMS STEPS

It runs in an environment of its own, with torch and transformers 5.27 or later.
"""

import json
import sys
import time
from typing import Any

CHUNK = 512


def main(folder: str, dtype: str, length: int, streams: int, steps: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).eval()
    prompt = torch.randint(model.config.vocab_size, (streams, length))

    def step(ids: Any, cache: Any) -> tuple[Any, Any]:
        output = model(ids, cache=cache, use_cache=True, logits_to_keep=1)
        return output.logits.argmax(-1), output.cache

    with torch.inference_mode():
        step(prompt[:, :64], None)  # To warm up.
        cache = None
        start = time.perf_counter()
        for chunk in prompt.split(CHUNK, 1):
            token, cache = step(chunk, cache)
        prefilled = time.perf_counter()
        for _ in range(steps):
            token, cache = step(token, cache)
        end = time.perf_counter()
    speeds = {
        "prefill": streams * length / (prefilled - start),
        "decode": streams * steps / (end - prefilled),
    }
    print(json.dumps(speeds))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
