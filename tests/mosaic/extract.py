"""Takes the TensorCore kernels out of a lowered program, in a form that jaxlib 0.8.1 can read."""

import base64
import re

from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

from tests.mosaic.lay_out import mosaic_context

# A kernel's body is bytecode, in base64, within the JSON of its custom call. \22 is a quote.
KERNEL = re.compile(r'\\22body\\22: \\22([^\\]+)\\22.*?kernel_name = "([^"]+)"')
SPARSE_CORE = re.compile("sc_(vector|scalar)_subcore")
TO_OLDER_VERSION = (
    "builtin.module(mosaic-serde{serialize=false},mosaic-serde{serialize=true target-version=9})"
)


def kernels_in(program_text):
    """(name, text) of each distinct kernel. The text of a SparseCore's kernel is None."""
    return {(name, _older_text(body)) for body, name in set(KERNEL.findall(program_text))}


def _older_text(body):
    with mosaic_context():
        module = ir.Module.parse(base64.b64decode(body))
        if SPARSE_CORE.search(str(module)):
            return None
        PassManager.parse(TO_OLDER_VERSION).run(module.operation)
        return _in_older_spellings(module.operation.get_asm(print_generic_op_form=True))


def _in_older_spellings(text):
    """The serializer leaves three things in forms that the older release does not know."""
    text = re.sub(r",? ?transpose_lhs_hint = \w+", "", text).replace("<{, ", "<{")
    text = WAIT_DMA.sub(OLDER_WAIT_DMA, text)
    return REDUCTION_TO_SCALAR.sub(_reduction_through_a_vector, text)


WAIT_DMA = re.compile(
    r'"stable_mosaic.tpu.wait_dma"\((%\w+), (%\w+), (%\w+)\) .*? : '
    r"\((memref<.*?>>), (memref<.*?>>), (memref<.*?>>)\) -> \(\)"
)
# The semaphore comes first here, and not last.
OLDER_WAIT_DMA = (
    r'"stable_mosaic.tpu.wait_dma2"(\3, \1, \2) '
    r"{operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>, strict_ordering = false} "
    r": (\6, \4, \5) -> ()"
)
REDUCTION_TO_SCALAR = re.compile(
    r'%(\w+) = "stable_mosaic.vector.multi_reduction"\((%\w+), %\w+\) (.*?) : '
    r"\(vector<(\w+)>, f32\) -> f32"
)


def _reduction_through_a_vector(match):
    """Adds a leading axis, reduces the others to a vector of one value, and extracts that."""
    result, operand, properties, shape = match.groups()
    wide = f"vector<1x{shape}>"
    single = "vector<1xf32>"
    shifted_axes = properties.replace("0, 1", "1, 2")
    return (
        f'%wide{result} = "stable_mosaic.vector.shape_cast"({operand})'
        f" : (vector<{shape}>) -> {wide}\n"
        f'%zero{result} = "stable_mosaic.arith.constant"() {{value = dense<0.0> : {single}}}'
        f" : () -> {single}\n"
        f'%single{result} = "stable_mosaic.vector.multi_reduction"(%wide{result}, %zero{result})'
        f" {shifted_axes} : ({wide}, {single}) -> {single}\n"
        f'%{result} = "stable_mosaic.vector.extract"(%single{result})'
        f" {{static_position = array<i64: 0>}} : ({single}) -> f32"
    )
