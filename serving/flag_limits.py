"""The limits on every flag's value, whether it comes from a command line or from Python."""

import math

from absl import flags

from glm_jax.errors import SetupError

LARGEST_NUMBER = 2**63  # Sizes and times are computed from the flags, and must not overflow.
LONGEST_TIMEOUT = 1e9  # Seconds. A deadline must still be a date.


def check_numbers(values: flags.FlagValues) -> None:
    """absl's own bounds let nan through, since no comparison with it holds."""
    for name in values:
        flag = values[name]
        if flag.present:
            for value in flag.value if isinstance(flag.value, list) else [flag.value]:
                _check_number(name, value)


def _check_number(name: str, value: object) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise SetupError(f"--{name} is {value}; it must be a finite number")
    if isinstance(value, int | float) and abs(value) > LARGEST_NUMBER:
        raise SetupError(f"--{name} is {value}; no flag takes a number beyond {LARGEST_NUMBER}")
