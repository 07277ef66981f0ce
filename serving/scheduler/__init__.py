"""What a worker does next: plain Python over plain data, with no JAX, no I/O and an injected clock."""
