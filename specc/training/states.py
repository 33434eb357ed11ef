"""The target's hidden states for one sample, and a folder of bounded size that keeps them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor


class States(NamedTuple):
    taps: Tensor  # [T, taps * hidden]
    finals: Tensor  # what the head reads at each anchor
    picks: Tensor  # the greedy token after each anchor


class StateStore:
    """Keeps the first states that fit its budget. A sample comes once an epoch, so evicting is no gain.

    It is only a cache: a file that is missing, damaged or cannot be written costs a pass of the target.
    """

    def __init__(self, folder: Path, target: str, taps: Sequence[int], budget_bytes: float) -> None:
        self._folder, self.taps = folder, tuple(taps)
        self._prefix = xxhash.xxh3_64_hexdigest(f"{target} {self.taps}".encode())
        self.bytes_left = budget_bytes
        for path in sorted(folder.glob("*.states*")):
            size = path.stat().st_size
            if path.suffix == ".states" and path.name.startswith(self._prefix) and size <= self.bytes_left:
                self.bytes_left -= size
            else:
                path.unlink()

    def get(self, tokens: np.ndarray, start: int) -> States | None:
        with suppress(OSError, SafetensorError):
            return States(**load_file(self._path(tokens, start)))
        return None

    def put(self, tokens: np.ndarray, start: int, states: States) -> None:
        content = save({name: each.contiguous() for name, each in states._asdict().items()})
        path = self._path(tokens, start)
        if len(content) > self.bytes_left:
            return
        self.bytes_left -= 0 if path.exists() else len(content)
        partial = path.with_suffix(".states-partial")
        try:
            self._folder.mkdir(exist_ok=True)
            partial.write_bytes(content)
            partial.replace(path)
        except OSError:
            self.bytes_left = 0
            with suppress(OSError):
                partial.unlink()

    def _path(self, tokens: np.ndarray, start: int) -> Path:
        digest = xxhash.xxh3_128_hexdigest(np.append(tokens, start).astype(np.int32).tobytes())
        return self._folder / f"{self._prefix}-{digest}.states"
