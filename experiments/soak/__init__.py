"""The parts of `python -m experiments.soak`."""
