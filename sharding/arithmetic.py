"""Integer arithmetic for sizes. It needs no JAX, so every package can use it."""

from typing import Protocol, Self


class Integer(Protocol):
    """An int, or an array of them, which may be traced."""

    def __neg__(self) -> Self: ...
    def __floordiv__(self, divisor: int, /) -> Self: ...
    def __mod__(self, divisor: int, /) -> Self: ...


def ceil_div[T: Integer](dividend: T, divisor: int) -> T:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
