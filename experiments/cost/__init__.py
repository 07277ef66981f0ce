"""Estimates of what the engine's programs would cost on a TPU, counted from their traces."""
