"""The gateway's public APIs: each turns its request into jobs, and their deltas into its reply."""
