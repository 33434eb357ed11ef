"""How a quantized matrix lies in `weights.bin` for a CPU.

It is `[panel][group]` of blocks. A block has 32 columns of 32 rows: `[word][row]` of codes, and then each
row's grid. A word has four columns in its bytes; in int4, the next four are in their high halves.
"""

import torch
from torch import Tensor

from specc.ir.quantization import BITS, GROUP, dequantize

PANEL = GROUP
GRID_BYTES = 2


def words_in_a_group(dtype: str) -> int:
    return GROUP * BITS[dtype] // 32


def block_bytes(dtype: str) -> int:
    return PANEL * (4 * words_in_a_group(dtype) + GRID_BYTES)


def packed(codes: Tensor, grids: Tensor, dtype: str) -> Tensor:
    """The blocks of whole panels."""
    words = codes.view(torch.int32)
    if dtype == "int4":
        words = words[..., 0::2] | words[..., 1::2] << 4
    parts = words.unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1), grids.short().unflatten(0, (-1, PANEL)).mT
    return torch.cat([each.contiguous().view(torch.uint8).flatten(2) for each in parts], 2)


def unpacked(stored: Tensor, rows: int, width: int, dtype: str) -> Tensor:
    """The values of the matrix that the bytes start with."""
    panels, groups, size = -(-rows // PANEL), -(-width // GROUP), block_bytes(dtype)
    blocks = stored[: panels * groups * size].view(panels, groups, size)
    words = blocks[..., : -PANEL * GRID_BYTES].view(torch.int32).unflatten(2, (-1, PANEL)).permute(0, 3, 1, 2)
    if dtype == "int4":
        words = torch.stack([words, words >> 4], -1).flatten(3) & 0x0F0F0F0F
    grids = blocks[..., -PANEL * GRID_BYTES :].view(torch.int16).mT.flatten(0, 1).int() & 0xFFFF
    return dequantize(words.contiguous().view(torch.uint8).flatten(0, 1), grids, dtype)[:rows, :width]
