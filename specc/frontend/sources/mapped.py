"""Maps a safetensors file, however much larger than memory it is."""

import json
import struct
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from specc.frontend.sources.layout import USE_UNQUANTIZED
from specc.frontend.sources.messages import one_line, refusal
from specc.ir.mapping import map_file

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"BOOL": torch.bool, "C64": torch.complex64},
}


def map_safetensors(path: Path) -> dict[str, Tensor]:
    # The library validates the header. Its own torch mapping would reserve memory for the whole file.
    with safe_open(path, "numpy") as checked:
        names = checked.keys()
    file = map_file(path)
    start = 8 + struct.unpack_from("<Q", file)[0]
    header, tensors = json.loads(file[8:start]), {}
    for name in names:
        entry = header[name]
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise refusal(
                path, f"has {one_line(name)} in {entry['dtype']}, which is not supported", USE_UNQUANTIZED
            )
        first, end = entry["data_offsets"]
        stored = memoryview(file)[start + first : start + end]
        flat = torch.frombuffer(stored, dtype=dtype) if stored else torch.empty(0, dtype=dtype)
        tensors[name] = flat.view(entry["shape"])
    return tensors
