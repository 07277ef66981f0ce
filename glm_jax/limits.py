"""What the programs are compiled for, where the gateway can read it without JAX."""

TOP_LOGPROBS = 20
