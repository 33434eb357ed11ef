"""Random matrices of GGUF's block types, and the `gguf` library's values for them."""

import gguf
import numpy as np
import torch

from specc.frontend.sources.gguf.blocks import BLOCK_TYPES, prequantized

# The library cannot dequantize these two yet.
TOO_NEW = {"Q1_0", "Q2_0"}
TYPES = [name for name in BLOCK_TYPES if name not in TOO_NEW]


def random_blocks(name, rows, width, seed=0, largest=1e30):
    """`[row, byte]`, from blocks of random bytes whose values are below `largest`."""
    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(seed)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    kept, count = np.empty((0, size), np.uint8), rows * width // weights
    while len(kept) < count:
        blocks = random.integers(0, 256, (2 * count, size), np.uint8)
        if name == "NVFP4":
            blocks[:, :4] &= 127  # its scales have no sign
        with np.errstate(all="ignore"):
            kept = np.vstack([kept, blocks[(abs(gguf.dequantize(blocks, kind)) < largest).all(1)]])
    return kept[:count].reshape(rows, -1)


def random_matrix(name, rows, width, **options):
    kind, blocks = gguf.GGMLQuantizationType[name], random_blocks(name, rows, width, **options)
    matrix = prequantized(kind, (rows, width), lambda start, stop: torch.from_numpy(blocks[start:stop]))
    return matrix, torch.from_numpy(gguf.dequantize(blocks, kind))
