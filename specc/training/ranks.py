"""The processes of one run, as `torchrun` starts them. Without it there is one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from specc.runtime.errors import SpeccError

T = TypeVar("T")
_PATIENCE = timedelta(hours=2)  # one process may take long over its share of the answers


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def has_bfloat16(self) -> bool:
        if self.device.type == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.cpu._is_avx512_bf16_supported()

    def gather(self, value: T) -> list[T]:
        """Every process's value, in every process."""
        values: list[Any] = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def from_first(self, action: Callable[[], T]) -> T:
        """Only the first process has the run's folder. All get its result, or its refusal."""
        box: list[Any] = [None]
        if self.is_first:
            try:
                box[0] = action()
            except SpeccError as error:
                box[0] = error
        if self.count > 1:
            distributed.broadcast_object_list(box)
        if isinstance(box[0], SpeccError):
            raise box[0]
        return box[0]


@contextmanager
def joined(device: str | None) -> Iterator[Ranks]:
    if device == "cuda" and not torch.cuda.is_available():
        raise SpeccError("torch finds no CUDA GPU; install a torch built for CUDA, or use --device cpu")
    is_cuda = device != "cpu" and torch.cuda.is_available()
    place = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if is_cuda else torch.device("cpu")
    if is_cuda:
        torch.cuda.set_device(place)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks(place)
        return
    distributed.init_process_group("cpu:gloo,cuda:nccl" if is_cuda else "gloo", timeout=_PATIENCE)
    try:
        yield Ranks(place, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
