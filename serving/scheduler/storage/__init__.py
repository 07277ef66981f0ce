"""Decides what prefill reads from the storage tier and writes to it. `tier` is the way in."""
