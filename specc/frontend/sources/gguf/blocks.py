"""GGUF's block types in the one form of `specc.ir.schemes`. The layouts are ggml's.

A reader takes the bytes of some blocks, `[block, byte]`. It returns their codes, and then the numbers of each
of the scheme's fields, as bits. A vector codebook becomes a code for each weight, into a table of its levels.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from gguf import quants
from numpy.typing import NDArray
from torch import Tensor

from specc.ir.schemes import E2M1, Field, Prequantized, Quantized, Scheme
from specc.runtime.errors import SpeccError

Array = NDArray[Any]
Reader = Callable[..., tuple[Array, ...]]


@dataclass(frozen=True)
class BlockType:
    """A block has `weights` weights. `read` takes an array for each of its `parts`, sized in bytes."""

    weights: int
    parts: tuple[int, ...]
    scheme: Scheme
    read: Reader


BLOCK_TYPES: dict[str, BlockType] = {}


def prequantized(
    kind: Enum, shape: tuple[int, int], read_blocks: Callable[[int, int], Tensor]
) -> Prequantized:
    """`kind` has ggml's name. `read_blocks` gives the bytes of a range of rows, as `[row, byte]`."""
    if (block := BLOCK_TYPES.get(kind.name)) is None:
        raise SpeccError(
            f"GGUF's type {kind.name} is not supported; use a file of another type, such as Q4_K_M"
        )
    if shape[1] % block.weights:
        raise SpeccError(
            f"a {kind.name} tensor has rows of {shape[1]}, which blocks of {block.weights} do not fill;"
            " download the file again"
        )

    def read(start: int, stop: int) -> Quantized:
        stored = read_blocks(start, stop).numpy()
        *ends, size = accumulate(block.parts)
        parts = [np.ascontiguousarray(each) for each in np.hsplit(stored.reshape(-1, size), ends)]
        counts = [shape[1], *(each.count(shape[1]) for each in block.scheme.fields)]
        codes, *numbers = (
            torch.from_numpy(np.require(each, requirements=("C", "W")).reshape(len(stored), count))
            for each, count in zip(block.read(*parts), counts, strict=True)
        )
        return Quantized(block.scheme, codes, numbers)

    return Prequantized(block.scheme, shape, read)


def _block(name: str, weights: int, parts: tuple[int, ...], scheme: Scheme) -> Callable[[Reader], Reader]:
    def register(read: Reader) -> Reader:
        BLOCK_TYPES[name] = BlockType(weights, parts, scheme, read)
        return read

    return register


def _unpack(packed: Array, bits: int, run: int = 1) -> Array:
    """Each `run` bytes hold `run` numbers in their lowest bits, then `run` in the next bits, and so on."""
    shape = len(packed), packed.shape[1] * 8 // bits
    if bits == run == 1:
        return np.unpackbits(packed.ravel(), bitorder="little").reshape(shape)
    # As one element, a run is copied in one step.
    planes = [(packed >> shift & (1 << bits) - 1).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(planes, -1).view(np.uint8).reshape(shape)


def _pieces(words: Array, bits: int) -> Array:
    """The four lowest pieces of each word."""
    pieces = words[..., None] >> np.arange(0, 4 * bits, bits, dtype=words.dtype) & (1 << bits) - 1
    return pieces.reshape(len(words), 4 * words.shape[1])


def _half(stored: Array) -> Array:
    return stored.view(np.float16)


_HALF_32, _HALF_256 = Field("f16", 32), Field("f16", 256)


@_block("Q1_0", 128, (2, 16), Scheme(1, (Field("f16", 128),), table=(-1, 1)))
def _q1_0(scale: Array, codes: Array) -> tuple[Array, ...]:
    return _unpack(codes, 1), _half(scale)


@_block("Q2_0", 64, (2, 16), Scheme(2, (Field("f16", 64),), zero=1))
def _q2_0(scale: Array, codes: Array) -> tuple[Array, ...]:
    return _unpack(codes, 2), _half(scale)


@_block("Q4_0", 32, (2, 16), Scheme(4, (_HALF_32,), zero=8))
@_block("IQ4_NL", 32, (2, 16), Scheme(4, (_HALF_32,), table=quants.IQ4_NL.kvalues))
def _q4_0(scale: Array, codes: Array) -> tuple[Array, ...]:
    return _unpack(codes, 4, 16), _half(scale)


@_block("Q4_1", 32, (2, 2, 16), Scheme(4, (_HALF_32,), offsets=(_HALF_32,)))
def _q4_1(scale: Array, offset: Array, codes: Array) -> tuple[Array, ...]:
    return *_q4_0(scale, codes), _half(offset)


@_block("Q5_0", 32, (2, 4, 16), Scheme(5, (_HALF_32,), zero=16))
def _q5_0(scale: Array, high: Array, low: Array) -> tuple[Array, ...]:
    return _unpack(low, 4, 16) | _unpack(high, 1) * 16, _half(scale)


@_block("Q5_1", 32, (2, 2, 4, 16), Scheme(5, (_HALF_32,), offsets=(_HALF_32,)))
def _q5_1(scale: Array, offset: Array, high: Array, low: Array) -> tuple[Array, ...]:
    return *_q5_0(scale, high, low), _half(offset)


@_block("Q8_0", 32, (2, 32), Scheme(8, (_HALF_32,), zero=128))
def _q8_0(scale: Array, codes: Array) -> tuple[Array, ...]:
    return codes ^ 128, _half(scale)


@_block("MXFP4", 32, (1, 16), Scheme(4, (Field("e8m0", 32),), table=E2M1, shift=1))
def _mxfp4(scale: Array, codes: Array) -> tuple[Array, ...]:
    return _unpack(codes, 4, 16), scale


@_block("NVFP4", 64, (4, 32), Scheme(4, (Field("e4m3", 16),), table=E2M1, shift=1))
def _nvfp4(scales: Array, codes: Array) -> tuple[Array, ...]:
    scales = scales & 127  # they have no sign, and ggml reads E4M3's NaN as 0
    return _unpack(codes, 4, 8), scales * (scales != 127)


@_block("TQ1_0", 256, (32, 16, 4, 2), Scheme(2, (_HALF_256,), zero=1))
def _tq1_0(first: Array, second: Array, last: Array, scale: Array) -> tuple[Array, ...]:
    # A byte is a fraction of 256, and its digits in base 3 are codes.
    runs = [run * 3**digit for run, digits in ((first, 5), (second, 5), (last, 4)) for digit in range(digits)]
    return (np.hstack(runs).astype(np.uint16) * 3 >> 8).astype(np.uint8), _half(scale)


@_block("TQ2_0", 256, (64, 2), Scheme(2, (_HALF_256,), zero=1))
def _tq2_0(codes: Array, scale: Array) -> tuple[Array, ...]:
    return _unpack(codes, 2, 32), _half(scale)


# The K types: a float for the block, times a whole number for each group.


def _with_minimums(bits: int, kind: str, group: int) -> Scheme:
    factors = (_HALF_256, Field(kind, group))
    return Scheme(bits, factors, offsets=factors)


@_block("Q2_K", 256, (16, 64, 2, 2), _with_minimums(2, "u4", 16))
def _q2_k(groups: Array, codes: Array, scale: Array, minimum: Array) -> tuple[Array, ...]:
    return _unpack(codes, 2, 32), _half(scale), groups & 15, -_half(minimum), groups >> 4


@_block("Q3_K", 256, (32, 64, 8, 4, 2), Scheme(3, (_HALF_256, Field("s8", 16)), zero=4))
def _q3_k(high: Array, low: Array, groups_low: Array, groups_high: Array, scale: Array) -> tuple[Array, ...]:
    groups = _unpack(groups_low, 4, 8) | _unpack(groups_high, 2, 4) * 16
    return _unpack(low, 2, 32) | _unpack(high, 1, 32) * 4, _half(scale), groups - 32


@_block("Q4_K", 256, (2, 2, 4, 4, 4, 128), _with_minimums(4, "u6", 32))
def _q4_k(
    scale: Array, minimum: Array, scales: Array, minimums: Array, nibbles: Array, codes: Array
) -> tuple[Array, ...]:
    def six_bits(first: Array, nibble: Array) -> Array:
        """The last four groups keep their top bits above those of the first four."""
        halves = first & 63, first >> 2 & 48 | nibble
        return np.hstack([each.view(np.uint32) for each in halves]).view(np.uint8)

    scales, minimums = six_bits(scales, nibbles & 15), six_bits(minimums, nibbles >> 4)
    return _unpack(codes, 4, 32), _half(scale), scales, -_half(minimum), minimums


@_block("Q5_K", 256, (2, 2, 4, 4, 4, 32, 128), _with_minimums(5, "u6", 32))
def _q5_k(*parts: Array) -> tuple[Array, ...]:
    *factors, high, low = parts
    codes, *numbers = _q4_k(*factors, low)
    return codes | _unpack(high, 1, 32) * 16, *numbers


@_block("Q6_K", 256, (128, 64, 16, 2), Scheme(6, (_HALF_256, Field("s8", 16)), zero=32))
def _q6_k(low: Array, high: Array, groups: Array, scale: Array) -> tuple[Array, ...]:
    return _unpack(low, 4, 64) | _unpack(high, 2, 32) * 16, _half(scale), groups


@_block("IQ4_XS", 256, (2, 2, 4, 128), Scheme(4, (_HALF_256, Field("s8", 32)), table=quants.IQ4_NL.kvalues))
def _iq4_xs(scale: Array, groups_high: Array, groups_low: Array, codes: Array) -> tuple[Array, ...]:
    groups = _unpack(groups_low, 4) | _unpack(groups_high, 2) * 16
    return _unpack(codes, 4, 16), _half(scale), groups - 32


# The vector codebooks. A group's scale is an odd number, and a bit for each weight or vector picks the
# table's second half.


@functools.cache
def _grid(codebook: Any) -> Array:
    """An element for each vector, with the place of each of its weights among the codebook's levels."""
    codebook.init_grid()
    places = np.searchsorted(codebook.grid_map, codebook.grid[0, 0]).astype(np.uint8)
    return places.view(f"u{places.shape[1]}").ravel()


def _look_up(codebook: Any, vectors: Array, second_half: Array) -> Array:
    return _grid(codebook).take(vectors).view(np.uint8) + second_half * len(codebook.grid_map)


def _signed(codebook: Any, group: int, shift: int) -> Scheme:
    table = (*codebook.grid_map, *(-each for each in codebook.grid_map))
    return Scheme((len(table) - 1).bit_length(), (_HALF_256, Field("u5", group)), table=table, shift=shift)


def _even_signs(seven_bits: Array) -> Array:
    """The eighth sign makes the count of minus signs even."""
    signs = seven_bits.astype(np.uint8)
    return _unpack(signs | np.bitwise_count(signs) << 7, 1)


def _odd(numbers: Array) -> Array:
    return (2 * numbers + 1).astype(np.uint8)


def _wide(low: Array, high: Array) -> Array:
    return low | high.astype(np.uint16) << 8


@_block("IQ2_XXS", 256, (2, 64), _signed(quants.IQ2_XXS, 32, shift=3))
def _iq2_xxs(scale: Array, groups: Array) -> tuple[Array, ...]:
    vectors, words = groups.view(np.uint32)[:, ::2].copy(), groups.view(np.uint32)[:, 1::2]
    codes = _look_up(quants.IQ2_XXS, vectors.view(np.uint8), _even_signs(_pieces(words, 7)))
    return codes, _half(scale), _odd(words >> 28)


@_block("IQ2_XS", 256, (2, 64, 8), _signed(quants.IQ2_XS, 16, shift=3))
def _iq2_xs(scale: Array, vectors: Array, groups: Array) -> tuple[Array, ...]:
    words = vectors.view(np.uint16)
    codes = _look_up(quants.IQ2_XS, words & 511, _even_signs(words >> 9))
    return codes, _half(scale), _odd(_unpack(groups, 4))


@_block("IQ2_S", 256, (2, 32, 32, 8, 8), _signed(quants.IQ2_S, 16, shift=3))
def _iq2_s(scale: Array, low: Array, signs: Array, high: Array, groups: Array) -> tuple[Array, ...]:
    codes = _look_up(quants.IQ2_S, _wide(low, _unpack(high, 2)), _unpack(signs, 1))
    return codes, _half(scale), _odd(_unpack(groups, 4))


@_block("IQ3_XXS", 256, (2, 64, 32), _signed(quants.IQ3_XXS, 32, shift=2))
def _iq3_xxs(scale: Array, vectors: Array, groups: Array) -> tuple[Array, ...]:
    words = groups.view(np.uint32)
    return _look_up(quants.IQ3_XXS, vectors, _even_signs(_pieces(words, 7))), _half(scale), _odd(words >> 28)


@_block("IQ3_S", 256, (2, 64, 8, 32, 4), _signed(quants.IQ3_S, 32, shift=0))
def _iq3_s(scale: Array, low: Array, high: Array, signs: Array, groups: Array) -> tuple[Array, ...]:
    codes = _look_up(quants.IQ3_S, _wide(low, _unpack(high, 1)), _unpack(signs, 1))
    return codes, _half(scale), _odd(_unpack(groups, 4))


_IQ1_EIGHTHS = (-7, 1, 9, -9, -1, 7)  # -1, 0 and 1, plus an eighth and minus an eighth


@_block("IQ1_S", 256, (2, 32, 16), Scheme(3, (_HALF_256, Field("u4", 32)), table=_IQ1_EIGHTHS, shift=3))
def _iq1_s(scale: Array, low: Array, groups: Array) -> tuple[Array, ...]:
    words = groups.view(np.uint16)
    codes = _look_up(
        quants.IQ1_S, _wide(low, _pieces(words, 3)), (words >> 15).astype(np.uint8).repeat(32, 1)
    )
    return codes, _half(scale), _odd(words >> 12 & 7)


@_block("IQ1_M", 256, (32, 16, 8), Scheme(3, (_HALF_256, Field("u4", 16)), table=_IQ1_EIGHTHS, shift=3))
def _iq1_m(low: Array, high: Array, groups: Array) -> tuple[Array, ...]:
    words, high = groups.view(np.uint16), _unpack(high, 4)
    nibbles = words >> 12 << np.arange(0, 16, 4, dtype=np.uint16)  # of the block's float
    codes = _look_up(quants.IQ1_M, _wide(low, high & 7), (high >> 3).repeat(8, 1))
    return codes, _half(np.bitwise_or.reduce(nibbles, 1)), _odd(_pieces(words, 3))
