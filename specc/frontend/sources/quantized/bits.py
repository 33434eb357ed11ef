"""Unpacks numbers of 1 to 8 bits that follow one another with no gaps, lowest bit first."""

import numpy as np
import torch
from torch import Tensor


def along_rows(words: Tensor, bits: int, count: int) -> Tensor:
    """A byte for each of the first `count` numbers of every row."""
    stored, octets = words.contiguous().view(-1).view(torch.uint8).numpy(), -(-count // 8)
    size = words.shape[1] * words.element_size()
    # Eight numbers fill `bits` bytes. They are loaded as one word, which is halved three times.
    padded = np.concatenate([stored, np.zeros(8, np.uint8)])
    spread: np.ndarray = np.ndarray((len(words), octets), "<u8", padded, strides=(size, bits))
    for half in (4, 2, 1):
        low = sum((1 << half * bits) - 1 << start for start in range(0, 64, 16 * half))
        spread = spread & low | (spread >> half * bits & low) << 8 * half
    return torch.from_numpy(np.ascontiguousarray(spread).view(np.uint8)[:, :count])


def along_columns(words: Tensor, bits: int, start: int, stop: int, added: int = 0) -> Tensor:
    """That range of the numbers in each column of int32 words, after adding `added` to every word."""
    first = start // 32
    some = words[first * bits : -(-stop * bits // 32)] + added
    return along_rows(some.T, bits, stop - 32 * first)[:, start - 32 * first :].T.contiguous()
