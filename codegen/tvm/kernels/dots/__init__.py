"""The dot products of a quantized matmul, on vectors as wide as a register.

A lane is one output. It holds a word of levels, and meets the same word of activations as every other lane.
"""

from specc.codegen.tvm.isa import Isa
from specc.codegen.tvm.kernels.dots.neon import MatrixDot, NeonDot, NeonFloatDot, WideningDot
from specc.codegen.tvm.kernels.dots.portable import Dot, FloatDot, IntegerDot, Sums
from specc.codegen.tvm.kernels.dots.x86 import ShortDot, VnniDot, X86Dot, X86FloatDot
from specc.ir.schemes import Scheme

__all__ = ["Dot", "IntegerDot", "Sums", "dot_for"]


def dot_for(isa: Isa, scheme: Scheme) -> Dot:
    if isa.has_neon:
        whole = MatrixDot if "i8mm" in isa.features else NeonDot if "asimddp" in isa.features else WideningDot
        return (NeonFloatDot if scheme.is_float else whole)(isa, scheme)
    if "avx2" not in isa.features:
        return (FloatDot if scheme.is_float else IntegerDot)(isa, scheme)
    if scheme.is_float:
        return X86FloatDot(isa, scheme)
    if isa.has_vnni:
        return VnniDot(isa, scheme)
    # Beside 8-bit codes, activations as coarse as `ShortDot` needs would be the larger error.
    return (ShortDot if scheme.bits < 8 else X86Dot)(isa, scheme)
