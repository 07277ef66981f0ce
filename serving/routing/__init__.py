"""Runs jobs on pairs of workers: picks them, watches their health, and retries.

It knows nothing of the public APIs. `service.Service` is the way in.
"""
