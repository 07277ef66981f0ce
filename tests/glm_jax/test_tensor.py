import numpy as np
import pytest

from glm_jax.checkpoint.tensor import DTYPES, check_finite
from glm_jax.errors import SetupError


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_the_check_on_bits_agrees_with_isfinite(dtype):
    """On every value of the narrow types, and on every upper half of a float32."""
    bits = 8 * np.dtype(dtype).itemsize
    patterns = np.arange(0, 2**bits, 2 ** max(bits - 16, 0), dtype=np.uint64)
    values = patterns.astype(f"uint{bits}").view(dtype)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(values.astype(np.float32))
    check_finite(values[finite], "good")
    for i in np.flatnonzero(~finite):
        with pytest.raises(SetupError, match="tensor bad"):
            check_finite(values[[0, i]], "bad")
