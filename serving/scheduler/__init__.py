"""What a worker does next: plain Python over plain data, with no JAX, I/O or real clock."""
