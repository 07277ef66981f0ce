"""Benchmarks and reproductions, one command each."""
