"""The quantized formats that are measured on a GPU, and random matrices in them."""

import functools
import math
import zlib

import torch
from torch import Tensor, nn

from specc.frontend.sources.gguf.blocks import BLOCK_TYPES
from specc.ir.lazy import lazy
from specc.ir.schemes import E2M1, OWN_SCHEMES, WHOLE_ROW, Field, Prequantized, Quantized, Scheme

SPREAD = 0.02  # of random weights
_GGUF = "Q8_0", "Q6_K", "Q5_K", "Q4_K", "IQ4_XS", "Q2_K", "MXFP4"
FORMATS = OWN_SCHEMES | {name: BLOCK_TYPES[name].scheme for name in _GGUF}
FORMATS |= {
    "NVFP4": Scheme(4, (Field("e4m3", 16), Field("f32", WHOLE_ROW)), table=E2M1, shift=1),
    "AWQ": Scheme(4, (Field("f16", 128),), Field("u4", 128)),
    "block-FP8": Scheme(8, (Field("f32", 128),), is_float=True),
    "channel-int8": Scheme(8, (Field("bf16", WHOLE_ROW),), 128),
}
_FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "e4m3": torch.float8_e4m3fn}


def random_rows(scheme: Scheme, rows: int, width: int, generator: torch.Generator) -> Quantized:
    """On the generator's device."""
    return _drawn(scheme, rows, width, generator, _step(scheme))


def quantize_layers(model: nn.Module, scheme: Scheme) -> None:
    """Gives a stand-in's layers random matrices in that form. As in most releases, the head stays."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and ".layers." in name:

            def read(start: int, stop: int, name: str = name, width: int = module.in_features) -> Quantized:
                generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {start}".encode()))
                return random_rows(scheme, stop - start, width, generator)

            shape = module.out_features, module.in_features
            module.weight = nn.Parameter(lazy(Prequantized(scheme, shape, read)), False)


@functools.cache
def _step(scheme: Scheme) -> float:
    return SPREAD / _drawn(scheme, 16, 512, torch.Generator().manual_seed(0), 1.0).values().std().item()


def _drawn(scheme: Scheme, rows: int, width: int, generator: torch.Generator, step: float) -> Quantized:
    """The first factor of the scale is `step`. That of the offset centres the values, roughly."""
    device, firsts = generator.device, {0: step}
    if scheme.offsets:
        firsts[len(scheme.fields) - len(scheme.offsets)] = -step * ((1 << scheme.bits) - 1) / 2

    def numbers(place: int, field: Field) -> Tensor:
        shape, value = (rows, field.count(width)), firsts.get(place, 1.0)
        if field.kind in _FLOATS:
            return torch.full(shape, value, device=device).to(_FLOATS[field.kind])
        if field.kind in ("e8m0", "e5m5"):
            power = round(math.log2(value))
            return torch.full(shape, 127 + power if field.kind == "e8m0" else 24 + power << 5, device=device)
        return torch.randint(1 << field.bits, shape, generator=generator, device=device)

    codes = torch.randint(
        1 << scheme.bits, (rows, width), generator=generator, device=device, dtype=torch.uint8
    )
    codes &= 0xFE if scheme.is_float else 0xFF  # which leaves out NaN
    return Quantized(scheme, codes, [numbers(*each) for each in enumerate(scheme.fields)])
