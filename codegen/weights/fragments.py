"""How a quantized matrix lies in `weights.bin` for a GPU: in the order that tensor cores take it.

A slab of 16 rows is a run of blocks, each of 64 columns. A block has 16 bytes of codes for each of a warp's
32 lanes, once in 4 bits and twice in 8, and then its scales and zero points. Lane `4 * g + t` holds rows `g`
and `g + 8`, and of every 8 columns those at `2 * t` and `2 * t + 1`. Such a pair lies at the same place in
the two halves of a word, so one mask widens both. In fp8 a slab ends with a float32 scale for each row
instead.
"""

import torch
from torch import Tensor

from specc.ir.quantization import BITS, GROUP, dequantize, dequantize_fp8

SLAB, BLOCK = 16, 64
# A slab's codes are [h, g, block, group, q1, q0, t, e], for row 8h + g and column 16q1 + 8q0 + 2t + e of a
# group.
_CODE_AXES = {4: (0, 3, 2, 7, 4, 1, 8, 5, 6), 8: (0, 3, 4, 2, 7, 5, 1, 8, 6)}
_GRID_AXES = 0, 3, 2, 4, 1  # of [slab, h, g, block, group]
_CODE_SIZES = 2, 8, -1, 2, 2, 2, 4, 2


def code_bytes(dtype: str) -> int:
    return SLAB * BLOCK * BITS[dtype] // 8


def block_bytes(dtype: str) -> int:
    return code_bytes(dtype) + (0 if dtype == "fp8" else 2 * SLAB * BLOCK // GROUP)


def slab_bytes(width: int, dtype: str) -> int:
    return -(-width // BLOCK) * block_bytes(dtype) + (4 * SLAB if dtype == "fp8" else 0)


def packed(codes: Tensor, scales: Tensor, dtype: str) -> Tensor:
    """The bytes of whole slabs, from rows of whole blocks."""
    slabs = len(codes) // SLAB
    codes = codes.view(slabs, *_CODE_SIZES).permute(_CODE_AXES[BITS[dtype]])
    if dtype == "fp8":
        return torch.cat([codes.flatten(1), scales.view(slabs, -1).view(torch.uint8)], 1)
    # int8's top bit is inverted, which lets a mask put it in an exponent.
    codes = codes[..., 0] | codes[..., 1] << 4 if dtype == "int4" else codes ^ 0x80
    grids = scales.short().view(slabs, 2, 8, -1, 2).permute(_GRID_AXES).flatten(2).contiguous()
    return torch.cat([codes.flatten(2), grids.view(torch.uint8)], 2)


def unpacked(stored: Tensor, rows: int, width: int, dtype: str) -> Tensor:
    """The values of the matrix that the bytes start with."""
    count, blocks, axes = -(-rows // SLAB), -(-width // BLOCK), _CODE_AXES[BITS[dtype]]
    slabs = stored[: count * slab_bytes(width, dtype)].view(count, -1)
    body = slabs[:, : blocks * block_bytes(dtype)].unflatten(1, (blocks, -1))
    codes = body[..., : code_bytes(dtype)]
    if dtype != "fp8":
        codes = torch.stack([codes & 15, codes >> 4], -1) if dtype == "int4" else codes ^ 0x80
    codes = _restored(codes, (count, *_CODE_SIZES), axes).reshape(count * SLAB, -1, GROUP)
    if dtype == "fp8":
        scales = slabs[:, -4 * SLAB :].contiguous().view(torch.float32).flatten()
        return dequantize_fp8(codes.flatten(1), scales)[:rows, :width]
    grids = body[..., code_bytes(dtype) :].contiguous().view(torch.int16).int() & 0xFFFF
    grids = _restored(grids, (count, 2, 8, -1, 2), _GRID_AXES).reshape(count * SLAB, -1)
    return dequantize(codes, grids, dtype)[:rows, :width]


def _restored(values: Tensor, sizes: tuple[int, ...], axes: tuple[int, ...]) -> Tensor:
    return values.reshape([sizes[each] for each in axes]).permute([*map(axes.index, range(len(axes)))])
