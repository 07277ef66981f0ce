"""The TPU compiler's options for decode's step."""

import logging
from collections.abc import Mapping

import jax
import jax.numpy as jnp

# XLA moves a gather from a large array to the SparseCore, however few rows it fetches. The wait
# for each took another server's step from 13.7 to 21.4 ms. Prefill's large gathers gain from it.
DECODE_ON_TPU = {
    "xla_tpu_offload_gather_to_sparsecore": "false",
    "xla_tpu_offload_all_supported_gathers_to_sparsecore": "false",
}


def for_decode(device: jax.Device) -> dict[str, str]:
    return known_to_the_compiler(DECODE_ON_TPU, device) if device.platform == "tpu" else {}


def known_to_the_compiler(options: Mapping[str, str], device: jax.Device) -> dict[str, str]:
    """Options come and go between releases of the runtime, which refuses one that it lacks."""
    number = jax.device_put(0.0, device)
    known = {}
    for name, value in options.items():
        try:
            jax.jit(jnp.negative, compiler_options={name: value}).lower(number).compile()
        except jax.errors.JaxRuntimeError:
            logging.info("This runtime does not take %s, so decode is compiled without it.", name)
        else:
            known[name] = value
    return known
