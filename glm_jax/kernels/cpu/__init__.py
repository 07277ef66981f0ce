"""The operations in plain JAX, arranged for XLA's CPU backend."""
