"""Compiles what the parity cases launch, for the GPU named by its capability, and prints what each needs."""

import json
import sys

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, compile, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from benchmarks.gpu.kernel_parity import CASES, Inputs
from stapes.ops.backend import Precision
from stapes.ops.cuda.backend import CudaBackend

target = GPUTarget("cuda", int(sys.argv[1]), 32)
backend = make_backend(target)


def compile_instead(kernel, *args, grid, warmup, **kwargs):
    """As a launch would, with the same knowledge of alignment and constants."""
    bound, special, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
        *args, **kwargs
    )
    options, signature, constants, attributes = kernel._pack_args(backend, kwargs, bound, special, options)
    compiled = compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)
    facts = {
        "bytes": len(compiled.asm["cubin"]),
        "shared": compiled.metadata.shared,
        "mma": "mma" in compiled.asm["ptx"],
    }
    print(json.dumps({"kernel": kernel.__name__, "dtype": name, "case": case, **facts}))


JITFunction.run = compile_instead
for name in sys.argv[2:]:
    for case in CASES:
        CASES[case](Inputs(CudaBackend(Precision(getattr(torch, name))), getattr(torch, name)))
