"""A reader for each way of storing codes. The layouts are those of the library that each names."""

from dataclasses import replace

import torch
from torch import Tensor

from specc.frontend.sources.quantized.bits import along_columns, along_rows
from specc.frontend.sources.quantized.declared import ALL, Declared, Grouping
from specc.frontend.sources.quantized.matrix import SCALE_KINDS, RowReader, StoredMatrix
from specc.ir.schemes import E2M1, Prequantized, Scheme

_TENSOR_OR_CHANNEL = (Grouping(ALL, ALL), Grouping(1, ALL))
_MX, _NVFP4 = Grouping(1, 32), Grouping(1, 16)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # of eight rows, in their word


def read_matrix(stored: StoredMatrix, declared: Declared) -> Prequantized:
    codes = stored.parts["codes"]
    if codes.ndim != 2 or not codes.numel():
        raise stored.fault(f"of the shape {list(codes.shape)}, which is no matrix")
    if declared.method in ("awq", "gptq"):
        return _awq(stored, declared) if declared.method == "awq" else _gptq(stored, declared)
    if codes.dtype == torch.uint8 or (codes.dtype == torch.int8 and declared.method == "fp8"):
        return _fp4(stored)
    if codes.dtype == torch.int32:
        return _packed_integers(stored, declared)
    return _int8(stored, declared) if codes.dtype == torch.int8 else _fp8(stored, declared)


def _scales(stored: StoredMatrix, *dtypes: torch.dtype) -> Tensor:
    scales = stored.part("scales", *dtypes)
    if scales.ndim == 4 and scales.shape[1::2] == (1, 1):  # ModelOpt's blocks
        return scales[:, 0, :, 0]
    if scales.ndim > 2:
        raise stored.fault(f"with its scales in the shape {list(scales.shape)}")
    return scales if scales.ndim == 2 else scales.reshape(-1, 1)


def _refuse_zero_points(stored: StoredMatrix) -> None:
    if "zero points" in stored.parts and stored.parts["zero points"].float().any():
        raise stored.fault("with zero points, though its codes are floats")


def _fp8(stored: StoredMatrix, declared: Declared) -> Prequantized:
    codes = stored.part("codes", torch.float8_e4m3fn).view(torch.uint8)
    shape, scales = (len(codes), codes.shape[1]), _scales(stored, *SCALE_KINDS)
    _refuse_zero_points(stored)
    grouping = stored.grouping(shape, scales.shape, (*declared.groupings, *_TENSOR_OR_CHANNEL, _MX))
    scheme = Scheme(8, (), is_float=True)
    return stored.assembled(scheme, shape, lambda start, stop: codes[start:stop], grouping, scales)


def _fp4(stored: StoredMatrix) -> Prequantized:
    """NVFP4 has E4M3 scales, and one more for the tensor. MXFP4 has powers of two."""
    codes, scales = (
        stored.parts["codes"],
        _scales(stored, *(each for each in SCALE_KINDS if each.itemsize == 1)),
    )
    shape, is_nvfp4 = (len(codes), 2 * codes.shape[1]), scales.dtype == torch.float8_e4m3fn
    _refuse_zero_points(stored)
    if is_nvfp4 and not {"second scale", "global scale"} & stored.parts.keys():
        raise stored.fault("without its scale for the whole tensor")
    grouping = stored.grouping(shape, scales.shape, [_NVFP4 if is_nvfp4 else _MX])
    scheme = Scheme(4, (), table=E2M1, shift=1)
    return stored.assembled(scheme, shape, _packed_rows(codes, 4, shape[1]), grouping, scales)


def _packed_rows(words: Tensor, bits: int, width: int) -> RowReader:
    return lambda start, stop: along_rows(words[start:stop], bits, width)


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _int8(stored: StoredMatrix, declared: Declared) -> Prequantized:
    codes = stored.parts["codes"].view(torch.uint8)
    shape, allowed = (len(codes), codes.shape[1]), declared.groupings
    allowed += _TENSOR_OR_CHANNEL * (declared.method == "modelopt")
    return _signed(stored, 8, shape, lambda start, stop: codes[start:stop] ^ 128, allowed)


def _packed_integers(stored: StoredMatrix, declared: Declared) -> Prequantized:
    """compressed-tensors' `pack-quantized`."""
    words = stored.parts["codes"]
    rows, width = stored.part("shape", torch.int64, torch.int32, shape=[2]).tolist()
    allowed = tuple(each for each in declared.groupings if words.shape == (rows, _words(width, each.bits)))
    if len({each.bits for each in allowed}) != 1:
        raise stored.fault(
            f"of {rows} x {width} weights in {list(words.shape)} words, against its config's bits"
        )
    bits = allowed[0].bits
    return _signed(stored, bits, (rows, width), _packed_rows(words, bits, width), allowed)


def _signed(
    stored: StoredMatrix, bits: int, shape: tuple[int, int], codes: RowReader, allowed: tuple[Grouping, ...]
) -> Prequantized:
    """Codes and zero points are signed numbers, which are read with half their range added."""
    scales, middle = _scales(stored, *_FLOATS), 1 << bits - 1
    grouping = stored.grouping(shape, scales.shape, allowed)
    scheme = Scheme(bits, (), zero=middle)
    if not grouping.has_zeros and "zero points" not in stored.parts:
        return stored.assembled(scheme, shape, codes, grouping, scales)
    zeros = stored.part("zero points", torch.int32, torch.int8)
    if zeros.dtype == torch.int32:
        stored.part("zero points", torch.int32, shape=(_words(len(scales), bits), scales.shape[1]))
    elif zeros.numel() != scales.numel() or not -middle <= int(zeros.min()) <= int(zeros.max()) < middle:
        raise stored.fault("whose zero points do not fit its scales and bits")

    def read_zeros(start: int, stop: int) -> Tensor:
        if zeros.dtype == torch.int32:
            return along_columns(zeros, bits, start, stop)
        return zeros.reshape(scales.shape)[start:stop].view(torch.uint8) + middle

    return stored.assembled(scheme, shape, codes, grouping, scales, read_zeros)


def _awq(stored: StoredMatrix, declared: Declared) -> Prequantized:
    """AutoAWQ's `gemm`. Every tensor is transposed, and a word holds eight rows."""
    words, scales = stored.part("codes", torch.int32), _scales(stored, *_FLOATS).T
    shape = 8 * words.shape[1], len(words)
    grouping = stored.grouping(shape, scales.shape, declared.groupings)
    zeros = stored.part("zero points", torch.int32, shape=(scales.shape[1], words.shape[1]))

    def reader(words: Tensor) -> RowReader:
        def read(start: int, stop: int) -> Tensor:
            shifts = 4 * torch.tensor(_AWQ_PLACES, dtype=torch.int32)[:, None]
            some = words[:, start // 8 : -(-stop // 8)].T.contiguous()[:, None]
            return ((some >> shifts).to(torch.uint8) & 15).flatten(0, 1)[start % 8 :][: stop - start]

        return read

    return stored.assembled(Scheme(4, ()), shape, reader(words), grouping, scales, reader(zeros))


def _gptq(stored: StoredMatrix, declared: Declared) -> Prequantized:
    """GPTQModel's. Every tensor is transposed. Codes are packed along a row, and zero points across rows."""
    words, scales = stored.part("codes", torch.int32).T, _scales(stored, *_FLOATS).T
    zeros, rows = stored.part("zero points", torch.int32), len(words)
    allowed = [
        each for each in declared.groupings if zeros.shape == (scales.shape[1], _words(rows, each.bits))
    ]
    if len({each.bits for each in allowed}) != 1:
        raise stored.fault(
            f"with its zero points in the shape {list(zeros.shape)}, against its config's bits"
        )
    bits = allowed[0].bits
    shape = rows, words.shape[1] * 32 // bits
    grouping = stored.grouping(shape, scales.shape, allowed)

    def read_zeros(start: int, stop: int) -> Tensor:
        if bits == 3:
            return along_columns(zeros.T, bits, start, stop) + declared.zeros_are_one_less & 7
        # Version 1 subtracts from the whole word, so a zero point of 0 borrows from its neighbour.
        ones = (2**32 - 1) // (2**bits - 1)
        return along_columns(zeros.T, bits, start, stop, added=ones * declared.zeros_are_one_less)

    scheme, codes = Scheme(bits, ()), _packed_rows(words, bits, shape[1])
    if not grouping.has_zeros and (read_zeros(0, rows) == 1 << bits - 1).all():
        return stored.assembled(replace(scheme, zero=1 << bits - 1), shape, codes, grouping, scales)
    return stored.assembled(scheme, shape, codes, grouping, scales, read_zeros)
