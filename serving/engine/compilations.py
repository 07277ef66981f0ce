"""Counts the programs that this process compiles, or fetches from the persistent cache."""

import jax


class Compilations:
    total = 0

    @classmethod
    def hear(cls, event: str, duration_secs: float, **details: str | int) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            cls.total += 1


jax.monitoring.register_event_duration_secs_listener(Compilations.hear)
