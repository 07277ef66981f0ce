"""The sampling defaults in a checkpoint's generation_config.json."""

import json
from pathlib import Path

import pydantic

from glm_jax.checkpoint import files
from glm_jax.errors import SetupError
from serving import validation
from serving.sampling_options import SamplingOptions

# The fields of transformers' GenerationConfig that change the output and that this server lacks,
# and the options that only a request may have.
CHECKPOINT_UNSUPPORTED: validation.Unsupported = {
    **validation.ENGINE_UNSUPPORTED,
    **dict.fromkeys(["n", "num_beams", "num_beam_groups", "num_return_sequences"], (1,)),
    **dict.fromkeys(["typical_p", "guidance_scale", "encoder_repetition_penalty"], (1,)),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"], (0,)),
    **dict.fromkeys(["min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], (0,)),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens"], ()),
    **dict.fromkeys(["sequence_bias", "forced_bos_token_id", "forced_eos_token_id"], ()),
    **dict.fromkeys(["force_words_ids", "constraints", "top_h", "dola_layers"], ()),
    **dict.fromkeys(["watermarking_config", "exponential_decay_length_penalty"], ()),
    **dict.fromkeys(["stop_strings", "logit_bias", "json_schema", "regex"], ()),
    "token_healing": (False,),
}


def read_sampling_defaults(folder: Path) -> SamplingOptions:
    """The values for the options that a request leaves out."""
    path = folder / "generation_config.json"
    config = files.read_json(path) if path.exists() else {}
    refused = [
        f"{name}={json.dumps(config[name]):.40}"
        for name, neutral_values in CHECKPOINT_UNSUPPORTED.items()
        if not validation.is_neutral(config.get(name), neutral_values)
    ]
    if refused:
        raise SetupError(
            f"{path} sets {', '.join(refused)}, which this server cannot apply; to sample without "
            "that, remove it from the file, or from a local copy of the model's folder"
        )
    # A missing `do_sample` is not False here: GLM's releases lack it, and are meant to be sampled.
    if config.get("do_sample") is False:
        config = {**config, "temperature": 0}
    try:
        return SamplingOptions.model_validate(config)
    except pydantic.ValidationError as error:
        raise SetupError(f"{path}: {validation.describe(error)}") from error
