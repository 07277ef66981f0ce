"""The parts of `experiments.train_tiny`."""
