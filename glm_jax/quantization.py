"""What a checkpoint's settings say of its weights' formats.

The settings give a forecast, for checks and plans that come before any weight is downloaded. Once
the tensors' headers are read, they decide.
"""

import fnmatch
import functools
import itertools
import re
from dataclasses import dataclass
from typing import Literal

NVFP4_GROUP = 16  # Columns that share a scale.
EVERY_MATRIX = "Linear"  # As a pattern: the class that every matrix has in PyTorch.
REGEX = "re:"


@dataclass(frozen=True)
class Format:
    """How a matrix is stored. `kernels.matrices` has each format's arrays on a device."""

    kind: Literal["plain", "fp8_block", "fp8_row", "nvfp4"]
    block: tuple[int, int] | None = None  # For "fp8_block": the rows and columns of a block.


PLAIN = Format("plain")
FP8_BY_ROW = Format("fp8_row")  # Also for a matrix that has only one scale.
NVFP4 = Format("nvfp4")


def fp8_by_block(rows: int, columns: int) -> Format:
    return Format("fp8_block", (rows, columns))


@dataclass(frozen=True)
class Scheme:
    format: Format
    targets: tuple[str, ...] = (EVERY_MATRIX,)


@dataclass(frozen=True)
class Quantization:
    """Targets and `ignore` are patterns of modules' names: see `_matches`."""

    schemes: tuple[Scheme, ...] = ()
    ignore: tuple[str, ...] = ()

    def format_of(self, module: str) -> Format:
        """A scheme that names the module comes before one for every matrix."""
        if _matches(module, self.ignore):
            return PLAIN
        for scheme in sorted(self.schemes, key=lambda scheme: EVERY_MATRIX in scheme.targets):
            if _matches(module, scheme.targets):
                return scheme.format
        return PLAIN

    @property
    def fp8_block(self) -> tuple[int, int] | None:
        """The size of FP8's blocks, which the shapes of the tensors do not tell."""
        blocks = [scheme.format.block for scheme in self.schemes if scheme.format.block]
        return blocks[0] if blocks else None


UNQUANTIZED = Quantization()


def _matches(module: str, patterns: tuple[str, ...]) -> bool:
    """A pattern is a regular expression after "re:", a glob, or a module or one of its parents."""
    names, expressions = _sorted_out(patterns)
    parents = itertools.accumulate(module.split("."), "{}.{}".format)
    if not names.isdisjoint([EVERY_MATRIX, *parents]):
        return True
    return any(expression.match(module) for expression in expressions)


@functools.cache
def _sorted_out(patterns: tuple[str, ...]) -> tuple[set[str], list[re.Pattern[str]]]:
    """The plain names and the others. Settings may name each of 60,000 experts' matrices."""
    names = set()
    expressions = []
    for pattern in patterns:
        if pattern.startswith(REGEX):
            expressions.append(re.compile(pattern.removeprefix(REGEX)))
        elif "*" in pattern:
            expressions.append(re.compile(fnmatch.translate(pattern)))
        else:
            names.add(pattern)
    return names, expressions
