"""Pallas kernels for TPUs. Pallas is slow to import, so this package is imported only where it is used."""
