"""What the programs are compiled for, where the gateway can read it without JAX."""

TOP_LOGPROBS = 20
MOST_DRAFTS = 15  # With the last token, they fill the largest tile of queries.
