"""Limits that are compiled into the programs. The gateway reads them here, without JAX."""

TOP_LOGPROBS = 20
MOST_DRAFTS = 15  # With the last token, they fill the largest tile of queries.
