"""`--threads` while compiling and training. Their own thread pools take torch's count."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def limited_threads(threads: int | None) -> Iterator[None]:
    """None leaves torch's own choice."""
    with ExitStack() as stack:
        if threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield
