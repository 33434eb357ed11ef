"""Matrices and tiny models as a reader of a quantized checkpoint gives them."""

import torch
from torch import nn

from specc.ir.lazy import lazy
from specc.ir.schemes import Field, Prequantized, Quantized, Scheme

NIBBLES = Scheme(4, (Field("f16", 32),), zero=8)
BYTES = Scheme(8, (Field("f16", 32),), zero=128)
GROUPS = Scheme(4, (Field("f16", 32),), zero=Field("u4", 32))  # as GPTQ has
_FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "e4m3": torch.float8_e4m3fn}


def random_rows(scheme, rows, width):
    """Of any scheme, with all of its codes. It draws from torch's generator."""

    def numbers(field):
        shape = rows, field.count(width)
        if field.kind in _FLOATS:
            return ((torch.rand(shape) + 0.1) * (torch.randint(2, shape) * 2 - 1)).to(_FLOATS[field.kind])
        return torch.randint(
            *{"e8m0": (124, 130), "e5m5": (600, 700)}.get(field.kind, [1 << field.bits]), shape
        )

    codes = torch.randint(len(scheme.table) or 1 << scheme.bits, (rows, width), dtype=torch.uint8)
    if scheme.is_float:
        codes[codes & 127 == 127] = 126  # not NaN
    return Quantized(scheme, codes, list(map(numbers, scheme.fields)))


def as_matrix(rows, column_order=None):
    def read(start, stop):
        return Quantized(rows.scheme, rows.codes[start:stop], [each[start:stop] for each in rows.numbers])

    return lazy(Prequantized(rows.scheme, tuple(rows.codes.shape), read, column_order))


def random_matrix(scheme, rows, width, reordered=False):
    """Its values have a spread of about 0.2. It draws from torch's generator."""
    codes = torch.randint(1 << scheme.bits, (rows, width), dtype=torch.uint8)
    numbers = [
        torch.randint(6, 10, (rows, field.count(width)))
        if field.kind == "u4"
        else ((torch.rand(rows, field.count(width)) + 0.2) / (1 << scheme.bits)).half()
        for field in scheme.fields
    ]
    order = reordered if isinstance(reordered, torch.Tensor) else torch.randperm(width) if reordered else None
    return as_matrix(Quantized(scheme, codes, numbers), order)


def with_weights(model, replacement):
    """`replacement(name, parameter)` gives each matrix or stack of them, or None to keep it."""
    made = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if id(parameter) not in made:
            values = replacement(name, parameter.detach()) if parameter.ndim > 1 else None
            made[id(parameter)] = parameter, parameter if values is None else nn.Parameter(values)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, made[id(parameter)][1])
    return model
