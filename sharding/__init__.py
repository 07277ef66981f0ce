"""Meshes, partition rules and the collectives. Knows nothing of the model or of requests."""
