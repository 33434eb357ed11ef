"""The names under which every kind of state publishes a prefix."""

import hashlib
from array import array
from collections.abc import Iterator

from specc.runtime.engine.request import Request

HEADER_TOKENS = 8  # at a prompt's end, which a chat template may spell differently in the next turn


def prefix_keys(request: Request, has_drafter: bool, page_size: int) -> Iterator[bytes]:
    """Each hashes the text to its page's end, and one token more, on which an EAGLE's last entry depends.

    Requests without the drafter leave its entries out, so they share state only with each other.
    """
    key, start = bytes([has_drafter]), 0
    while True:
        tokens = array("i", request.text(start, page_size + 1))
        key, start = hashlib.blake2b(key + tokens.tobytes(), digest_size=16).digest(), start + page_size
        yield key
