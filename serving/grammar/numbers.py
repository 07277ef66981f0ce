"""Regular expressions for the JSON numbers in a range.

llguidance has its own, but they let through 1e999, and 0.99999999999999999 as less than 1. These
hold for the double that a client reads.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction

from serving.grammar.shapes import Number

MAX_DIGITS = 30  # Before the point.
MAX_DECIMALS = 22  # After it. Python writes 0.00012345678901234567 with 20.
MAX_EXPONENT = 307
EXACT_INTEGERS = 2**53  # A double holds every integer up to this one.

type Digits = list[tuple[int, int]]  # For each place, its lowest digit and its highest.


def inclusive_bounds(number: Number) -> tuple[Fraction, Fraction]:
    """Every decimal between the two is in the number's range, even after a client rounds it."""
    low = _lowest(number.minimum, number.excludes_minimum, number.is_integer)
    high = -_lowest(-number.maximum, number.excludes_maximum, number.is_integer)
    return low, high


@functools.lru_cache(maxsize=256)
def number_regex(number: Number) -> str | None:
    """None if the range is empty. It does not look at `multiple_of`."""
    low, high = inclusive_bounds(number)
    decimals = 0 if number.is_integer else MAX_DECIMALS
    options = []
    for sign, least, most in (("", low, high), ("-", -high, -low)):
        # Zero has no sign.
        smallest = Fraction(1, 10**decimals) if sign else Fraction(0)
        forms = list(_plain_forms(max(least, smallest), most, decimals))
        if not number.is_integer:
            forms += _exponent_forms(least, most)
        if forms:
            options.append(f"{sign}(?:{'|'.join(forms)})")
    return "|".join(options) or None


def _lowest(bound: float, is_exclusive: bool, is_integer: bool) -> Fraction:
    largest = 10 ** (MAX_EXPONENT + 1)
    bound = max(-largest, min(bound, largest))
    if is_integer:
        return Fraction(math.floor(bound) + 1 if is_exclusive else math.ceil(bound))
    double = float(bound)
    if double < bound or (is_exclusive and double == bound):
        double = math.nextafter(double, math.inf)
    return Fraction(repr(double)) if abs(double) < EXACT_INTEGERS else Fraction(double)


def _plain_forms(low: Fraction, high: Fraction, decimals: int) -> Iterator[str]:
    """For numbers with no sign and no exponent."""
    first = math.ceil(low * 10**decimals)
    last = math.floor(high * 10**decimals)
    for length in range(1, MAX_DIGITS + 1):
        width = length + decimals
        start = max(first, 10 ** (width - 1) if length > 1 else 0)
        end = min(last, 10**width - 1)
        if start <= end:
            for digits in _cover(start, end, width):
                yield _spell(digits[:length]) + _spell_fraction(digits[length:])


def _exponent_forms(low: Fraction, high: Fraction) -> Iterator[str]:
    """For the forms like 1.5e-7, with each exponent whose whole decade is in the range."""
    if high <= 0:
        return
    first = -MAX_EXPONENT if low <= 0 else max(_decade(low), -MAX_EXPONENT)
    if Fraction(10) ** first < low:
        first += 1
    last = min(_decade(high) - 1, MAX_EXPONENT)
    mantissa = rf"[1-9](?:\.[0-9]{{1,{MAX_DECIMALS}}})?[eE]"
    for sign, least, most in ((r"\+?", max(first, 0), last), ("-", max(-last, 1), -first)):
        if exponents := list(_plain_forms(Fraction(least), Fraction(most), decimals=0)):
            yield f"{mantissa}{sign}0?(?:{'|'.join(exponents)})"


def _decade(value: Fraction) -> int:
    """The floor of its logarithm, exactly."""
    estimate = len(str(value.numerator)) - len(str(value.denominator))
    return estimate if Fraction(10) ** estimate <= value else estimate - 1


def _cover(start: int, end: int, width: int) -> Iterator[Digits]:
    """Splits the integers from `start` to `end` into runs like 12[3-7][0-9][0-9]."""
    while start <= end:
        num_free = 0
        while num_free + 1 < width:
            size = 10 ** (num_free + 1)
            if start % size or start + size - 1 > end:
                break
            num_free += 1
        size = 10**num_free
        *prefix, digit = map(int, str(start // size).zfill(width - num_free))
        count = min(10 - digit, (end - start + 1) // size)
        fixed = [(each, each) for each in prefix]
        yield [*fixed, (digit, digit + count - 1), *[(0, 9)] * num_free]
        start += count * size


def _spell(digits: Digits) -> str:
    pieces = []
    for (low, high), run in itertools.groupby(digits):
        count = len(list(run))
        digit = str(low) if low == high else f"[{low}-{high}]"
        pieces.append(digit if count == 1 else f"{digit}{{{count}}}")
    return "".join(pieces)


def _spell_fraction(digits: Digits) -> str:
    """Trailing zeros may be left out, and the point too if no digit is left."""
    if not digits:
        return ""
    num_needed = max((place + 1 for place, (low, _) in enumerate(digits) if low), default=0)
    needed = digits[: max(num_needed, 1)]
    rest = digits[len(needed) :]
    num_free = rest.count((0, 9))
    tail = f"[0-9]{{0,{num_free}}}" if num_free else ""
    for digit in reversed(rest[: len(rest) - num_free]):
        tail = f"(?:{_spell([digit])}{tail})?"
    fraction = rf"\.{_spell(needed)}{tail}"
    return fraction if num_needed else f"(?:{fraction})?"
