"""The parts of `experiments.checksum_trials`: what is asked, what is damaged, and who does it."""
