"""Runs Mosaic's layout passes. It needs jax and jaxlib 0.8.1, the last whose wheel has them.

    python tests/mosaic/lay_out.py GENERATION < kernels.json

It reads a list of texts from `extract`, and prints a list with the reason for which each was
rejected, or null. The passes say nothing of the SparseCore, DMA alignment, VMEM allocation or
spills, and they may reject what a newer Mosaic accepts.
"""

import contextlib
import json
import sys

from jax._src.interpreters import mlir
from jax._src.lib import tpu
from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager


@contextlib.contextmanager
def mosaic_context():
    """It works with the project's JAX too."""
    with mlir.make_ir_context() as context, ir.Location.unknown():
        context.append_dialect_registry(mlir.upstream_dialects)
        context.load_all_available_dialects()
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        yield


def pipeline(generation):
    chip = f"hardware-generation={generation} sublane-count=8 lane-count=128"
    mxu_size = 128 if generation < 6 else 256
    mxu = f"mxu-contracting-size={mxu_size} mxu-noncontracting-size={mxu_size}"
    passes = [
        "mosaic-serde{serialize=false},canonicalize,cse",
        f"func.func(tpu-infer-memref-layout{{{chip}}}),canonicalize,cse",
        f"func.func(tpu-canonicalize-mosaic{{{chip} compatibility-mode=true}}),canonicalize,cse",
        f"func.func(tpu-infer-vector-layout{{{chip}}})",
        f"func.func(tpu-relayout-insertion{{{chip}}})",
        f"func.func(tpu-apply-vector-layout{{{chip} {mxu} max-sublanes-in-scratch=72}})",
    ]
    return [f"builtin.module({step})" for step in passes]


def rejection(text, generation):
    with mosaic_context():
        try:
            module = ir.Module.parse(text)
            for step in pipeline(generation):
                PassManager.parse(step).run(module.operation)
        except ir.MLIRError as error:
            return " ".join(str(error).split())[:400]
    return None


if __name__ == "__main__":
    generation = int(sys.argv[1])
    json.dump([rejection(text, generation) for text in json.load(sys.stdin)], sys.stdout)
