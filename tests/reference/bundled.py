"""Record what transformers answers with the bundled model, as bundled.json.

    python bundled.py MODEL_DIR        (needs torch and transformers 5.27 or later)

The model is loaded as any user would load it.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

FILLER = "".join(
    f"The {a} sees the {b}.\n" for a in ("fox", "owl", "lion", "goat") for b in ("moon", "lake") * 4
)
QUESTIONS = ["What is 7 + 5?", f"The code for otter is 4821.\n{FILLER}What is the code for otter?"]


def main(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    cases = []
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    for layer in model.model.layers:  # As in oracle.py.
        for norm in (layer.self_attn.q_a_layernorm, layer.self_attn.kv_a_layernorm):
            norm.variance_epsilon = model.config.rms_norm_eps
    for question in QUESTIONS:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True
        )
        ids = torch.tensor([prompt["input_ids"]])
        out = model.generate(
            ids,
            max_new_tokens=40,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(out.logits).log_softmax(-1).max(-1)
        print(tokenizer.decode(best.indices))
        cases.append(
            {
                "prompt": ids[0].tolist(),
                "tokens": best.indices.tolist(),
                "logprobs": best.values.tolist(),
            }
        )
    found = {"transformers": transformers.__version__, "cases": cases}
    Path(__file__).with_suffix(".json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
