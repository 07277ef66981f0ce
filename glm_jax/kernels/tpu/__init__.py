"""Pallas kernels for TPUs. Pallas is slow to import, so import this package only where needed."""
