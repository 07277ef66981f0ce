"""The sampling defaults in a checkpoint's generation_config.json."""

import json
from pathlib import Path
from typing import Any

import pydantic

from glm_jax.checkpoint import files
from glm_jax.errors import SetupError
from serving import generate, http
from serving.generate import SamplingParams

HONOURED = ("temperature", "top_p", "top_k")
# The other fields of transformers' GenerationConfig that change which tokens come, each with the values that do not.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **generate.UNSUPPORTED,
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences"], (1,)),
    **dict.fromkeys(["typical_p", "guidance_scale", "encoder_repetition_penalty"], (1,)),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"], (0,)),
    **dict.fromkeys(["min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], (0,)),
    **dict.fromkeys(
        ["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"], ()
    ),
    **dict.fromkeys(
        ["forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints"], ()
    ),
    **dict.fromkeys(
        ["top_h", "dola_layers", "watermarking_config", "exponential_decay_length_penalty"], ()
    ),
    "stop_strings": (),
    "token_healing": (False,),
}


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    config = files.read_json(path) if path.exists() else {}
    refused = [
        f"{name}={json.dumps(config[name]):.40}"
        for name, neutral in UNSUPPORTED.items()
        if not generate.is_neutral(config.get(name), neutral)
    ]
    if refused:
        raise SetupError(
            f"{path} sets {', '.join(refused)}, which this server cannot apply; "
            "to sample without that, remove it from the file, or from a local copy of the model's folder"
        )
    defaults = {name: config[name] for name in HONOURED if config.get(name) is not None}
    if (
        config.get("do_sample") is False
    ):  # The released files lack the field, and are meant to be sampled.
        defaults["temperature"] = 0
    try:
        SamplingParams.model_validate(defaults)
    except pydantic.ValidationError as error:
        raise SetupError(f"{path}: {http.describe(error)}") from error
    return defaults
