"""Joins the tensors of each quantized matrix into one lazy float32 weight, under the name its model uses."""

import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from specc.frontend.sources.layout import CONFIG, USE_UNQUANTIZED
from specc.frontend.sources.messages import one_line, refusal
from specc.frontend.sources.quantized.declared import Declared, read_declared
from specc.frontend.sources.quantized.matrix import StoredMatrix
from specc.frontend.sources.quantized.readers import read_matrix
from specc.ir.lazy import lazy

# For each role, what may follow the weight's name, and what may stand in place of its last word, "weight".
_SPELLINGS = {
    "scales": (("_scale_inv", "_scale", "_scales", "_weight_scale"), ("scales", "scale", "qscale_weight")),
    "second scale": (("_scale_2", "_weight_scale_2"), ()),
    "global scale": (("_global_scale",), ()),
    "zero points": (("_zero_point",), ("qzeros",)),
    "g_idx": (("_g_idx",), ("g_idx",)),
    "shape": (("_shape",), ()),
}
_FOR_ACTIVATIONS = re.compile(
    r"(\.|_proj_)((input|output|activation)_(global_)?(scale|scale_ub|zero_point)|qscale_act)$"
    r"|\.((q|k|v|kv|prob)_(global_)?(scale|zero_point)|[kv]_proj\.[kv]_bias)$"
)


def join_quantized(tensors: dict[str, Tensor], folder: Path, name: str) -> dict[str, Tensor]:
    """With any quantized matrix, the other floats become float32 too, so that no cast rounds its values."""
    if (declared := read_declared(folder, name)) is None:
        return tensors
    rest = {key: each for key, each in tensors.items() if not _FOR_ACTIVATIONS.search(key)}
    weights = {}
    for key in [key for key, each in rest.items() if _holds_codes(key, each)]:
        stored = _take_parts(rest, key, name)
        if stored.key in rest or stored.key in weights:
            raise stored.fault("and another of the same name")
        weights[stored.key] = _weight(stored, declared, is_transposed=key.endswith("_blocks"))
    return {key: _widened(each) for key, each in rest.items()} | weights if weights else rest


def refuse_quantized_tensors(tensors: dict[str, Tensor], name: str) -> None:
    """For codes that no config describes: casting such weights would silently drop their scales."""
    for key, tensor in tensors.items():
        if _holds_codes(key, tensor):
            what = f"{one_line(key)}, in {str(tensor.dtype).removeprefix('torch.')}"
            cause = f"has quantized weights ({what}) that its {CONFIG} does not describe"
            raise refusal(name, cause, f"restore its quantization_config, or {USE_UNQUANTIZED}")


def _holds_codes(key: str, tensor: Tensor) -> bool:
    last = key.rpartition(".")[2]
    if tensor.is_floating_point():
        return tensor.element_size() == 1 and not re.search("scale|zero_point", last)
    return last in ("weight", "qweight") or (
        tensor.ndim > 1 and last.endswith(("_packed", "_blocks", "_proj"))
    )


def _take_parts(tensors: dict[str, Tensor], codes: str, name: str) -> StoredMatrix:
    key = re.sub(r"_packed$|_blocks$|\bq(?=weight$)", "", codes)
    parts, module = {"codes": tensors.pop(codes)}, key.removesuffix("weight")
    for role, (suffixes, words) in _SPELLINGS.items():
        spellings = [key + each for each in suffixes] + [module + each for each in words if module != key]
        if found := next((each for each in spellings if each in tensors), None):
            parts[role] = tensors.pop(found)
    if codes.endswith("_blocks") and parts["codes"].ndim == 4:
        parts["codes"] = parts["codes"].flatten(2)
    return StoredMatrix(name, key, parts)


def _weight(stored: StoredMatrix, declared: Declared, is_transposed: bool) -> Tensor:
    """Stacked experts are read one by one. Some models hold them transposed, as `[expert, input, output]`."""
    codes, scales = stored.parts["codes"], stored.parts.get("scales")
    if codes.ndim != 3 or not codes.numel():
        return lazy(read_matrix(stored, declared))
    if declared.method == "fbgemm_fp8":  # the shape of its scales does not say which axis they follow
        raise refusal(
            stored.checkpoint, "has stacked fbgemm_fp8 experts, which are not supported", USE_UNQUANTIZED
        )
    if scales is not None and scales.ndim == 3 and scales.shape[2] == codes.shape[2] > 1:
        stored = replace(stored, parts=stored.parts | {"codes": codes.mT, "scales": scales.mT})
        is_transposed = True
    experts = torch.stack([lazy(read_matrix(_expert(stored, each), declared)) for each in range(len(codes))])
    return experts.transpose(1, 2) if is_transposed else experts


def _expert(stored: StoredMatrix, number: int) -> StoredMatrix:
    def own(role: str, part: Tensor) -> Tensor:
        if part.numel() == 1:
            return part.reshape(())
        if role == "shape":
            return part[1:]
        if len(part) != len(stored.parts["codes"]):
            raise stored.fault(f"with {role} for {len(part)} of its {len(stored.parts['codes'])} experts")
        return part[number]

    return replace(stored, parts={role: own(role, part) for role, part in stored.parts.items()})


def _widened(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    return (lazy(tensor) if tensor.ndim > 1 else tensor).float()
