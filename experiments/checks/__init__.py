"""What `experiments.selfcheck` runs."""
