"""What Triton's interpreter lacks: rounding to bfloat16, tensor cores' fixed order, and our inline PTX."""

from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.language.extra import cuda
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def install(monkeypatch):
    cast = InterpreterBuilder.cast_impl

    def rounding_cast(builder, source, wanted):
        if (source.dtype.scalar, wanted.scalar) == (tl.float32, tl.bfloat16):
            return TensorHandle(_bfloat16(source.data), tl.bfloat16)
        if (source.dtype.scalar, wanted.scalar) == (tl.bfloat16, tl.float32):
            return TensorHandle(_widened(source.data), tl.float32)
        return cast(builder, source, wanted)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", _dot)
    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", _inline_ptx)
    for name in ("gdc_wait", "gdc_launch_dependents"):  # kernels run one after another
        monkeypatch.setattr(cuda, name, lambda: None)
    monkeypatch.setattr(InterpreterBuilder, "get_bf16", _constant, raising=False)


def _constant(builder, value):
    return TensorHandle(_bfloat16(np.array([value], np.float32)), tl.bfloat16)


def _bfloat16(values):
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)


def _widened(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _dot(builder, left, right, total, *_):
    """Rounds after each 16 products, whatever the tile."""
    a, b = (
        (_widened(x.data) if x.dtype.scalar == tl.bfloat16 else x.data).astype(float) for x in (left, right)
    )
    sums = total.data
    for start in range(0, len(b), 16):
        sums = (sums + a[:, start : start + 16] @ b[start : start + 16]).astype(np.float32)
    return TensorHandle(sums, tl.float32)


def _halves(words):
    return [words.astype(np.uint16), (words >> 16).astype(np.uint16)]


def _fma(*operands):
    halves = zip(*map(_halves, operands), strict=True)
    low, high = (_bfloat16(_widened(a).astype(float) * _widened(b) + _widened(c)) for a, b, c in halves)
    return [low | high.astype(np.uint32) << 16]


def _permuted(low, high, choices):
    """No kernel sets the bit of a choice that would ask for a byte's sign."""
    assert not (choices & 0x8888).any()
    both = low | high.astype(np.uint64) << 32
    return [sum((both >> (choices >> 4 * i & 7) * 8 & 255) << 8 * i for i in range(4)).astype(np.uint32)]


_PTX = {
    "prmt.b32 $0, $1, $2, $3;": _permuted,
    "lop3.b32 $0, $1, $2, $3, 0xE4;": lambda a, b, c: [a & c | b & ~c],
    "lop3.b32 $0, $1, $2, $3, 0xEA;": lambda a, b, c: [a & b | c],
    "fma.rn.bf16x2 $0, $1, $2, $3;": _fma,
    "mov.b32 {$0, $1}, $2;": _halves,
    "mov.b32 $0, {$1, $1};": lambda half: [half.astype(np.uint32) * 0x10001],
}


def _inline_ptx(builder, text, constraints, operands, types, is_pure, pack):
    if "prefetch" in text:
        results = [np.zeros(operands[0].data.shape, np.int32)]
    else:
        results = _PTX[text](*(each.data for each in operands))
    kinds = {np.uint16: tl.bfloat16, np.uint32: tl.uint32, np.int32: tl.int32}
    return SimpleNamespace(get_result=lambda i: TensorHandle(results[i], kinds[results[i].dtype.type]))
