"""Gumbel noise as a pure function of (seed, choice, position, token id).

Target and drafter draw the same noise, and so do a plain and a speculative run. Changing anything
here changes every seeded answer.
"""

import numpy as np
from numpy.typing import NDArray

# (shift, multiplier) steps of the MurmurHash3 32-bit finaliser, and its last shift.
MIX_STEPS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))
MIX_LAST_SHIFT = 16
KEY_SALTS = (0x243F6A88, 0x13198A2E)


def _mix(value: NDArray[np.uint32]) -> NDArray[np.uint32]:
    for shift, multiplier in MIX_STEPS:
        value = (value ^ (value >> np.uint32(shift))) * np.uint32(multiplier)
    return value ^ (value >> np.uint32(MIX_LAST_SHIFT))


def gumbel(seed_low: int, seed_high: int, choice: int, position: int, tokens: int) -> NDArray[np.float32]:
    keys = np.array(KEY_SALTS, np.uint32)
    for word in (seed_low, seed_high, choice, position):
        keys = _mix(keys ^ np.uint32(word & 0xFFFFFFFF))
    bits = _mix(_mix(np.arange(tokens, dtype=np.uint32) ^ keys[0]) + keys[1])
    # The winning draws are those near 0, where this form keeps all 31 bits.
    uniform = np.minimum(((bits >> np.uint32(1)) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return (-np.log(-np.log1p(-uniform))).astype(np.float32)
