"""Random matrices in each safetensors format, with the float32 values that its library gives them.

A maker takes rows and width. It returns the stored tensors by the ends of their names, and the values.
"""

import importlib
import importlib.util
import json
import sys
from functools import partial
from unittest.mock import Mock

import torch
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn


def library(module, *packages):
    """Imports a module without running those packages' `__init__`, which patch transformers or need more."""
    for name in packages:
        if name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
            sys.modules[name].__getattr__ = partial(_unused, name)
    return importlib.import_module(module)


def _unused(package, name):
    if name.startswith("_"):
        raise AttributeError(name)
    return Mock(side_effect=AssertionError(f"{package}.{name} is needed after all"))


def auto_round(module):
    packages = ("", ".utils", ".export", ".export.export_to_awq")
    return library(module, *(f"auto_round{each}" for each in packages))


def modelopt(module):
    inner = ("", ".backends", ".qtensor", ".utils")
    packages = ("modelopt", "modelopt.torch", *(f"modelopt.torch.quantization{each}" for each in inner))
    return library(f"modelopt.torch.quantization.qtensor.{module}", *packages)


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def nibbles(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def fp8_codes(*shape):
    return (torch.randn(shape) * 100).clamp(-448, 448).to(FP8)


def scales_near(size, *shape, dtype=torch.float32):
    return ((torch.rand(shape) + 0.5) * size).to(dtype)


def exponents(middle, *shape):
    return torch.randint(126 + middle, 129 + middle, shape, dtype=torch.uint8)


def groups(size, group):
    return -(-size // group) if group else 1


def block_fp8(rows, width, block=(32, 32), dtype=torch.float32, is_fp4=False):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    grid = groups(rows, block[0]), groups(width, block[1])
    codes = nibbles(rows, width // 2).view(torch.int8) if is_fp4 else fp8_codes(rows, width)
    scales = scales_near(0.002, *grid, dtype=dtype)
    if dtype.itemsize == 1:
        scales = exponents(-4 if is_fp4 else -9, *grid).view(dtype)
    values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, "scale" if is_fp4 else "weight_scale_inv": scales}, values


def fbgemm(rows, width):
    parts, values = block_fp8(rows, width, (1, 0))
    return {"weight": parts["weight"], "weight_scale": parts["weight_scale_inv"]}, values


def modelopt_fp8(rows, width):
    codes, scale = fp8_codes(rows, width), scales_near(0.002)
    values = modelopt("fp8_tensor").FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.ones(())}, values


def modelopt_nvfp4(rows, width):
    codes, scales = nibbles(rows, width // 2), scales_near(200, rows, width // 16, dtype=FP8)
    second = scales_near(0.0003)
    tensor = modelopt("nvfp4_tensor").NVFP4QTensor((rows, width), torch.float32, codes)
    values = tensor.dequantize(scale=scales, double_scale=second, block_sizes={-1: 16})
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": second}, values


def modelopt_other(kind, rows, width):
    codes, scales, blocks = {
        "MXFP4": (nibbles(rows, width // 2), exponents(-4, rows, width // 32), {-1: 32}),
        "MXFP8": (fp8_codes(rows, width), exponents(-9, rows, width // 32), None),
        "INT8": (nibbles(rows, width).view(torch.int8), scales_near(0.002, rows, 1), None),
    }[kind]
    module = modelopt(f"{kind.lower()}_tensor")
    module.reduce_block_padding = lambda codes, block_sizes: codes  # they fill their blocks
    tensor = getattr(module, f"{kind}QTensor")((rows, width), torch.float32, codes)
    values = tensor.dequantize(scale=scales, block_sizes=blocks)
    return {"weight": codes, "weight_scale": scales.squeeze(1)}, values


def modelopt_mixed(rows, width):
    return (modelopt_nvfp4 if rows == width else modelopt_fp8)(rows, width)


def compressed(layout, arguments, rows, width, is_reordered=False):
    """The library packs and unpacks. It is given float32 scales, since it rounds values to their type."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize

    weights = QuantizationArgs(**arguments)
    scheme, compressor = (
        QuantizationScheme(targets=[], weights=weights),
        BaseCompressor.get_value_from_registry(layout),
    )
    block = weights.block_structure or (weights.strategy != "tensor", weights.group_size)
    grid, half = (groups(rows, block[0]), groups(width, block[1])), 1 << weights.num_bits - 1
    if layout == "nvfp4-pack-quantized":
        codes, scales = nibbles(rows, width // 2), scales_near(200, *grid, dtype=FP8)
        whole, levels = scales_near(3000, 1), unpack_fp4_from_uint8(codes, rows, width, torch.float32)
        values = dequantize(levels, scales.float(), args=weights, global_scale=whole)
        parts = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": whole}
        return parts | {"input_global_scale": torch.ones(1)}, values
    if layout.startswith("mx"):  # bfloat16 holds their values exactly
        parts = {"weight": fp8_codes(rows, width), "weight_scale": exponents(-9, *grid)}
        if weights.num_bits == 4:
            parts = {"weight_packed": nibbles(rows, width // 2), "weight_scale": exponents(-4, *grid)}
        return parts, compressor.decompress(parts, scheme)["weight"].float()
    scales = scales_near(0.002 if weights.type == "float" else 0.3 / half, *grid, dtype=torch.bfloat16)
    parts = {"weight": torch.randn(rows, width) * 0.2, "weight_scale": scales.float()}
    if not weights.symmetric:
        parts["weight_zero_point"] = torch.randint(-half, half, grid, dtype=torch.int8)
    parts = compressor.compress(parts, scheme)
    values = compressor.decompress(parts, scheme)["weight"].float()
    if is_reordered:
        parts, values = _scattered(parts, values, weights)
    return parts | {"weight_scale": scales}, values


def _scattered(parts, values, weights):
    """The library has dropped `weight_g_idx`, so we shuffle the columns of one of its matrices."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    order = torch.randperm(values.shape[1])
    codes = unpack_from_int32(parts["weight_packed"], weights.num_bits, values.shape)[:, order]
    shuffled = {"weight_packed": pack_to_int32(codes, weights.num_bits)}
    return parts | shuffled | {"weight_g_idx": (order // weights.group_size).int()}, values[:, order]


def awq(rows, width):
    parts = {"qweight": words(width, rows // 8), "qzeros": words(width // 32, rows // 8)}
    scales = scales_near(0.03, width // 32, rows, dtype=torch.float16)
    utils = auto_round("auto_round.export.export_to_awq.utils")
    return parts | {"scales": scales}, utils.dequantize_gemm(*parts.values(), scales.float(), 4, 32).T


def gptq(settings, rows, width):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    bits, group, is_first = settings["bits"], settings["group_size"], "checkpoint_format" not in settings
    module = auto_round(f"auto_round_extension.torch.qlinear_torch{'_zp' * is_first}")
    layer = module.QuantLinear(bits, group, width, 32, bias=False)  # it fails with more rows than columns
    columns = torch.randperm(width) if settings.get("desc_act") else torch.arange(width)
    layer.g_idx, half, slabs = (columns // layer.group_size).int(), 1 << bits - 1, []
    for _ in range(rows // 32):
        scales = scales_near(0.5 / 2**bits, *layer.scales.shape, dtype=torch.float16)
        # Libraries disagree on a zero point of 0 in version 1, which has a test of its own.
        zeros = torch.randint(1 - half, half, scales.shape) * (not settings["sym"])
        layer.qweight, layer.scales = words(*layer.qweight.shape), scales.float()
        layer.qzeros = pack_to_int32((zeros - int(is_first)).to(torch.int8), bits)
        slabs.append((layer.qweight, layer.qzeros, scales, layer(torch.eye(width))))
    codes, zeros, scales, values = (torch.cat(each, 1) for each in zip(*slabs, strict=True))
    return {"qweight": codes, "qzeros": zeros, "scales": scales, "g_idx": layer.g_idx}, values.T


def mxfp4_experts(count, width, rows):
    """gpt-oss holds its experts transposed."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = nibbles(count, rows, width // 32, 16), exponents(-4, count, rows, width // 32)
    return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(
        blocks, scales, dtype=torch.float32
    )


def _compressed(layout, is_reordered=False, **weights):
    settings = {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"0": {"weights": weights}},
    }
    return settings, partial(compressed, layout, weights, is_reordered=is_reordered)


def _gptq(bits, group_size=32, sym=False, **others):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, **others}
    return settings, partial(gptq, settings)


_FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
_FLOAT8, _FLOAT4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}
_LAYERS = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4"}}
# The quantization_config and the maker of each.
FORMATS = {
    "fp8-block": (_FP8, block_fp8),
    "fp8-block-bf16": (_FP8, partial(block_fp8, dtype=torch.bfloat16)),
    "fp8-block-ue8m0": (_FP8, partial(block_fp8, dtype=torch.float8_e8m0fnu)),
    "fp8-tensor": ({"quant_method": "fp8"}, partial(block_fp8, block=(0, 0))),
    "fp8-mx": ({"quant_method": "mxfp8"}, partial(block_fp8, block=(1, 32), dtype=torch.uint8)),
    "fp8-with-fp4": (_FP8, partial(block_fp8, block=(1, 32), dtype=torch.float8_e8m0fnu, is_fp4=True)),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, fbgemm),
    "modelopt-fp8": ({"quant_method": "modelopt", "quant_algo": "FP8"}, modelopt_fp8),
    "modelopt-nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, modelopt_nvfp4),
    "modelopt-mxfp4": ({"quant_algo": "W4A8_MXFP4_FP8"}, partial(modelopt_other, "MXFP4")),
    "modelopt-mxfp8": ({"quant_algo": "MXFP8"}, partial(modelopt_other, "MXFP8")),
    "modelopt-int8": ({"quant_algo": "W8A16"}, partial(modelopt_other, "INT8")),
    "modelopt-mixed": ({"quant_algo": "MIXED_PRECISION", "quantized_layers": _LAYERS}, modelopt_mixed),
    "ct-fp8-tensor": _compressed("float-quantized", **_FLOAT8, strategy="tensor"),
    "ct-fp8-channel": _compressed("float-quantized", **_FLOAT8, strategy="channel"),
    "ct-fp8-short-blocks": _compressed(
        "float-quantized", **_FLOAT8, strategy="block", block_structure=[48, 48]
    ),
    "ct-mxfp8": _compressed("mxfp8-quantized", **_FLOAT8, group_size=32),
    "ct-mxfp4": _compressed("mxfp4-pack-quantized", **_FLOAT4, group_size=32),
    "ct-nvfp4": _compressed("nvfp4-pack-quantized", **_FLOAT4, group_size=16, strategy="tensor_group"),
    "ct-int8": _compressed("int-quantized", strategy="channel"),
    "ct-int8-zeros": _compressed("int-quantized", strategy="channel", symmetric=False),
    "ct-packed8": _compressed("pack-quantized", strategy="channel"),
    "ct-packed4": _compressed("pack-quantized", num_bits=4, group_size=32),
    "ct-packed4-zeros": _compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False),
    "ct-packed5-zeros": _compressed("pack-quantized", num_bits=5, group_size=16, symmetric=False),
    "ct-packed4-act-order": _compressed("pack-quantized", True, num_bits=4, group_size=32),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq),
    **{f"gptq{bits}": _gptq(bits) for bits in (2, 3, 4, 8)},
    "gptq4-symmetric": _gptq(4, sym=True),
    "gptq4-whole-rows": _gptq(4, -1),
    "gptq4-v2": _gptq(4, checkpoint_format="gptq_v2"),
    "gptq4-act-order": _gptq(4, desc_act=True),
    "gptq3-act-order-short-group": _gptq(3, 48, desc_act=True),
}


def quantized_tensors(tensors, name, chosen):
    """Stored tensors with random codes for the `chosen` matrices, and those of their dequantized twin."""
    torch.manual_seed(0)
    stored, twin = {}, {}
    for key, tensor in tensors.items():
        if not chosen(key, tensor):
            stored[key] = tensor.bfloat16() if tensor.is_floating_point() else tensor
            twin[key] = stored[key].float() if tensor.is_floating_point() else tensor
        elif name == "mxfp4":
            parts, twin[key] = mxfp4_experts(*tensor.shape)
            stored |= {key + end: each for end, each in parts.items()}
        elif tensor.ndim == 3:
            parts, values = zip(*(FORMATS[name][1](*each.shape) for each in tensor), strict=True)
            ends = {
                end: end.removeprefix("weight") if end.startswith("weight") else f"_{end}" for end in parts[0]
            }
            stored |= {key + new: torch.stack([each[end] for each in parts]) for end, new in ends.items()}
            twin[key] = torch.stack(values)
        else:
            parts, twin[key] = FORMATS[name][1](*tensor.shape)
            stored |= {key.removesuffix("weight") + end: each for end, each in parts.items()}
    return stored, twin


def is_projection(key, tensor):
    return (
        tensor.ndim > 1
        and "proj" in key
        and "bias" not in key
        and not any(size % 32 for size in tensor.shape[-2:])
    )


def quantize_folder(folder, name, chosen=is_projection):
    """Rewrites a saved checkpoint in that format. Returns the folder of its dequantized twin."""
    config, twin_folder = (
        json.loads((folder / "config.json").read_text()),
        folder.with_name(f"{folder.name}-twin"),
    )
    stored, twin = quantized_tensors(load_file(folder / "model.safetensors"), name, chosen)
    assert stored.keys() != twin.keys()
    settings = {"quant_method": "mxfp4"} if name == "mxfp4" else FORMATS[name][0]
    twin_folder.mkdir()
    for each, tensors, more in ((folder, stored, {"quantization_config": settings}), (twin_folder, twin, {})):
        (each / "model.safetensors").unlink(missing_ok=True)
        save_file({key: x.contiguous().clone() for key, x in tensors.items()}, each / "model.safetensors")
        (each / "config.json").write_text(json.dumps(config | more))
    return twin_folder
