"""Refuses checkpoints that are already quantized."""

from typing import Any

from torch import Tensor

from specc.frontend.sources.layout import USE_UNQUANTIZED
from specc.frontend.sources.messages import one_line, refusal

_METHOD_NAMES = {"fp8": "FP8", "fbgemm_fp8": "FP8", "awq": "AWQ", "gptq": "GPTQ", "mxfp4": "MXFP4"}
_METHOD_OF_TENSOR = {
    "qweight": "AWQ or GPTQ",
    "weight_packed": "compressed-tensors",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
}


def refuse_quantized_config(config: dict[str, Any], name: str) -> None:
    settings = config.get("quantization_config") or config.get("compression_config")
    if isinstance(settings, dict):
        bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
        method = settings.get("quant_method") or ("bitsandbytes" if bitsandbytes else "unnamed method")
        method = one_line(getattr(method, "value", method))
        raise refusal(name, f"is pre-quantized ({_METHOD_NAMES.get(method, method)})", USE_UNQUANTIZED)
    if isinstance(text_config := config.get("text_config"), dict):
        refuse_quantized_config(text_config, name)


def refuse_quantized_tensors(tensors: dict[str, Tensor], name: str) -> None:
    """For a config that does not say so: casting such weights would silently drop their scales."""
    for key, tensor in tensors.items():
        last = key.rpartition(".")[2]
        method = _METHOD_OF_TENSOR.get(last)
        if tensor.is_floating_point() and tensor.element_size() == 1:
            method = "FP8"
        elif last == "weight" and not tensor.is_floating_point():
            method = str(tensor.dtype).removeprefix("torch.")
        if method:
            raise refusal(name, f"is pre-quantized ({method}, in {one_line(key)})", USE_UNQUANTIZED)
