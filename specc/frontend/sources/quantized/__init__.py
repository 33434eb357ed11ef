"""Checkpoints that their publisher quantized: FP8, MXFP4, NVFP4, compressed-tensors, AWQ and GPTQ."""

from specc.frontend.sources.quantized.declared import (
    declared_in,
    quantization_settings,
    read_declared,
    without_quantization,
)
from specc.frontend.sources.quantized.weights import join_quantized, refuse_quantized_tensors

__all__ = [
    "declared_in",
    "join_quantized",
    "quantization_settings",
    "read_declared",
    "refuse_quantized_tensors",
    "without_quantization",
]
