"""The keys of a GGUF file, split or not, and where its tensors lie. Imports no torch.

The `gguf` package's own reader makes two numpy arrays of every string and believes every count, so only its
constants are used here.
"""

import math
import re
import struct
from collections import Counter
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from specc.frontend.sources.files import FETCH_AGAIN, read_head
from specc.frontend.sources.messages import one_line, refusal, refusing, some_of
from specc.ir.mapping import map_file
from specc.runtime.errors import SpeccError

MAX_HEADER_BYTES = 64 << 20
MAX_ARRAY_ITEMS = 1 << 21  # of all arrays together; a vocabulary of 262,144 tokens takes 1.3 million
MAX_ENTRIES = 1 << 16  # of keys, and of tensors
_VERSIONS = (2, 3)
_SHARD = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")
_NUMBERS = {
    GGUFValueType[name]: code
    for name, code in {
        **{"UINT8": "B", "UINT16": "H", "UINT32": "I", "UINT64": "Q", "BOOL": "?"},
        **{"INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q", "FLOAT32": "f", "FLOAT64": "d"},
    }.items()
}


class LaterType(IntEnum):
    """Those that llama.cpp has, and version 0.19 of the `gguf` package lacks."""

    Q2_0 = 42
    F8_E4M3 = 43


# By a type's number: the type, and the weights and bytes of its block.
TYPES: dict[int, tuple[IntEnum, int, int]] = {
    **{kind: (kind, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()},
    LaterType.Q2_0: (LaterType.Q2_0, 64, 18),
    LaterType.F8_E4M3: (LaterType.F8_E4M3, 1, 1),
}


@dataclass(frozen=True, eq=False, repr=False)
class StoredTensor:
    kind: IntEnum
    shape: tuple[int, ...]
    data: memoryview


Contents = tuple[dict[str, Any], dict[str, StoredTensor]]


def read_headers(path: Path) -> Contents:
    """`path` is the only file, or the first shard. Tensors are mapped, and none is read."""
    metadata, stored = _read_file(path)
    if metadata.get("split.count", 1) not in (0, 1):
        _add_shards(path, metadata, stored)
    return metadata, stored


def _add_shards(path: Path, metadata: dict[str, Any], stored: dict[str, StoredTensor]) -> None:
    count = metadata["split.count"]
    if metadata.get("split.no") != 0:
        raise refusal(path, "is not the first shard of its model", "name the one that has -00001-of-")
    if not isinstance(count, int) or not (named := _SHARD.fullmatch(path.name)):
        raise refusal(path, "is a shard that has been renamed", "end its name with -00001-of-0000N.gguf")
    for number in range(1, count):
        shard = path.with_name(f"{named[1]}-{number + 1:05}-of-{count:05}.gguf")
        keys, tensors = _read_file(shard)
        if keys.get("split.no") != number or tensors.keys() & stored.keys():
            raise refusal(shard, f"is not shard {number + 1} of {path.name}", FETCH_AGAIN)
        stored |= tensors
    if (declared := metadata.get("split.tensors.count")) != len(stored):
        cause = f"declares {one_line(declared)} tensors, but its shards have {len(stored)}"
        raise refusal(path, cause, "download all of them again")


def _read_file(path: Path) -> Contents:
    if not read_head(path).startswith(b"GGUF"):
        raise refusal(path, "is not a GGUF file", FETCH_AGAIN)
    with refusing(path, "is damaged", FETCH_AGAIN):
        header = _Header(path)
        version = header.numbers("I", 2)[1]
        if version and not version & 0xFFFF:
            raise refusal(path, "is a big-endian GGUF file", "convert it with gguf-convert-endian")
        if version not in _VERSIONS:
            raise refusal(path, f"has GGUF version {version}, not 2 or 3", "convert the model again")
        tensor_count, key_count = header.numbers("Q", 2)
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise header.over(f"{MAX_ENTRIES:,} keys or tensors")
        pairs = [(header.text(), header.value()) for _ in range(key_count)]
        entries = [(header.text(), header.tensor_entry()) for _ in range(tensor_count)]
        metadata = _distinct(pairs, path)
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise refusal(path, f"has the alignment {one_line(alignment)}, not a power of two", FETCH_AGAIN)
        return metadata, _mapped_tensors(header, _distinct(entries, path), alignment)


def _distinct(pairs: list[tuple[str, Any]], path: Path) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        repeated = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]
        raise refusal(path, f"repeats {some_of(repeated)}", FETCH_AGAIN)
    return found


def _mapped_tensors(header: "_Header", entries: dict[str, Any], alignment: int) -> dict[str, StoredTensor]:
    """Each must begin where the last one ends, so a size or a type that lies is found out."""
    path, data = header.path, memoryview(header.file)
    start = end = header.at + -header.at % alignment
    tensors = {}
    for name, (shape, code, offset) in entries.items():
        if code not in TYPES:
            cause = f"stores {one_line(name)} as type {code}, which is unknown"
            raise refusal(path, cause, "use a file of one of llama.cpp's own types, such as Q4_K_M")
        kind, block, block_bytes = TYPES[code]
        if not math.prod(shape) or shape[-1] % block:
            cause = f"gives {one_line(name)} the shape {list(shape)}, which {kind.name} cannot have"
            raise refusal(path, cause, FETCH_AGAIN)
        first = end + -end % alignment
        if start + offset != first:
            raise refusal(path, f"has sizes and offsets that disagree, at {one_line(name)}", FETCH_AGAIN)
        end = first + math.prod(shape) // block * block_bytes
        if end > len(data):
            cause = f"is truncated: it has {len(data):,} bytes, and {one_line(name)} ends at {end:,}"
            raise refusal(path, cause, FETCH_AGAIN)
        tensors[name] = StoredTensor(kind, shape, data[first:end])
    return tensors


class _Header:
    """Reads on from the start of a file, and checks each length before it allocates anything."""

    def __init__(self, path: Path) -> None:
        self.path, self.file, self.at, self.items = path, map_file(path), 0, 0
        self.end = min(len(self.file), MAX_HEADER_BYTES)

    def over(self, limit: str) -> SpeccError:
        return refusal(self.path, f"declares more than {limit}, so it is probably damaged", FETCH_AGAIN)

    def take(self, size: int) -> bytes:
        self.at += size
        if self.at > len(self.file):
            raise refusal(self.path, "is truncated or damaged: its header runs past its end", FETCH_AGAIN)
        if self.at > self.end:
            raise self.over(f"{MAX_HEADER_BYTES >> 20} MiB of header")
        return self.file[self.at - size : self.at]

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code)))

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode()

    def value(self) -> Any:
        kind = GGUFValueType(*self.numbers("I"))
        if kind is GGUFValueType.ARRAY:
            return self.array(GGUFValueType(*self.numbers("I")), *self.numbers("Q"))
        (value,) = self.array(kind, 1)
        # As it was in the config: 1e-05, not 9.999999747378752e-06.
        return float(str(np.float32(value))) if kind is GGUFValueType.FLOAT32 else value

    def array(self, kind: GGUFValueType, count: int) -> list[Any]:
        self.items += count
        if self.items > MAX_ARRAY_ITEMS:
            raise self.over(f"{MAX_ARRAY_ITEMS:,} values")
        if kind is GGUFValueType.ARRAY:
            raise ValueError("an array of arrays")
        if kind is GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        return list(self.numbers(_NUMBERS[kind], count))

    def tensor_entry(self) -> tuple[tuple[int, ...], int, int]:
        """Its shape in torch's order, its type, and its offset."""
        (rank,) = self.numbers("I")
        if rank > 4:
            raise self.over("4 dimensions of a tensor")
        return self.numbers("Q", rank)[::-1] or (1,), self.numbers("I")[0], self.numbers("Q")[0]
