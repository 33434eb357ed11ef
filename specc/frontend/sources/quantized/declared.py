"""What a checkpoint's config says of its quantization."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specc.frontend.sources.files import read_optional_json
from specc.frontend.sources.layout import CONFIG, MODELOPT_CONFIG, USE_UNQUANTIZED
from specc.frontend.sources.messages import one_line, refusal, refusing

Values = Mapping[str, Any]
ALL = 0
_KEYS = ("quantization_config", "compression_config")
_COMPRESSED_FORMATS = (
    *("dense", "mixed-precision", "naive-quantized", "int-quantized", "float-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_MODELOPT_WEIGHTS_ONLY = ("W8A16", "W4A16_NVFP4", "FP8_PB_WO", "MIXED_PRECISION")
_MODELOPT_WITH_ACTIVATIONS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "NVFP4", "MXFP4", "W4A8_MXFP4_FP8")


@dataclass(frozen=True)
class Grouping:
    """So many `rows` and `columns` share a scale. The rest is for integer codes."""

    rows: int
    columns: int
    bits: int = 8
    has_zeros: bool = False


@dataclass(frozen=True)
class Declared:
    """Layers may differ. Each matrix's shapes say which of the `groupings` it has."""

    method: str
    groupings: tuple[Grouping, ...] = ()
    quantizes_activations: bool = False
    quantizes_cache: bool = False
    zeros_are_one_less: bool = False

    @property
    def note(self) -> str | None:
        parts = ["activations"] * self.quantizes_activations + ["the KV cache"] * self.quantizes_cache
        return (
            f"only the checkpoint's weights are used, not its quantization of {' or '.join(parts)}"
            if parts
            else None
        )


class _UnsupportedSetting(Exception):
    pass


def read_declared(folder: Path, name: str) -> Declared | None:
    config = read_optional_json(folder / CONFIG)
    if quantization_settings(config) is None and (own := read_optional_json(folder / MODELOPT_CONFIG)):
        settings = own["quantization"] if isinstance(own.get("quantization"), dict) else own
        config = {_KEYS[0]: settings | {"quant_method": "modelopt"}}
    return declared_in(config, name)


def declared_in(config: Values, name: str) -> Declared | None:
    """Refuses what cannot be read exactly."""
    if (settings := quantization_settings(config)) is None:
        return None
    method = _method(settings)
    if method not in _METHODS:
        raise refusal(name, f"is quantized with {method}, which is not supported", USE_UNQUANTIZED)
    with refusing(name, "has an invalid quantization_config", "restore its published config"):
        try:
            return _METHODS[method](settings)
        except _UnsupportedSetting as what:
            cause = f"is quantized with {method}, whose {one_line(what)} is not supported"
            raise refusal(name, cause, USE_UNQUANTIZED) from None


def quantization_settings(config: Values) -> Values | None:
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, Mapping))
    return next(
        (part[key] for part in parts for key in _KEYS if part.get(key) and isinstance(part[key], dict)), None
    )


def without_quantization(config: Values) -> dict[str, Any]:
    """For transformers, which would otherwise swap the model's layers for its own quantized ones."""
    return {
        key: without_quantization(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _KEYS
    }


def _method(settings: Values) -> str:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    method = settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else "an unnamed method")
    return one_line(getattr(method, "value", method)).lower()


def _require(what: str, value: object, *allowed: object) -> None:
    if value is not None and value not in allowed:
        raise _UnsupportedSetting(f"{what} {value}")


def _grouping(rows: Any, columns: Any, bits: Any = 8, has_zeros: bool = False) -> Grouping:
    columns = ALL if columns in (None, -1) else columns
    if any(type(each) is not int or each < 0 for each in (rows, columns, bits)):
        raise ValueError(f"{bits} bits in groups of {rows} x {columns}")
    if columns % 16:
        raise _UnsupportedSetting(f"group size {columns}")
    return Grouping(rows, columns, bits, has_zeros)


def _fp8(settings: Values) -> Declared:
    rows, columns = settings.get("weight_block_size") or (128, 128)
    return Declared("fp8", (_grouping(rows, columns),), True, bool(settings.get("kv_cache_scheme")))


def _awq(settings: Values) -> Declared:
    for key in ("version", "format", "checkpoint_format"):
        _require(key, settings.get(key) and settings[key].lower(), "gemm")
    if settings.get("backend") == "llm-awq":
        raise _UnsupportedSetting("backend llm-awq")
    _require("bit count", settings.get("bits", settings.get("w_bit")), 4)
    group = settings.get("group_size", settings.get("q_group_size", 128))
    return Declared("awq", (_grouping(1, group, 4, has_zeros=True),))


def _gptq(settings: Values) -> Declared:
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    _require("format", "marlin" if settings.get("is_marlin_format") else layout, "gptq", "gptq_v2")
    _require("rotation", settings.get("rotation"))
    _require("pack_dtype", settings.get("pack_dtype"), "int32")
    overrides = (each for each in (settings.get("dynamic") or {}).values() if isinstance(each, dict))
    groupings = []
    for each in (settings, *({**settings, **override} for override in overrides)):
        _require("bit count", each["bits"], 2, 3, 4, 8)
        groupings.append(_grouping(1, each.get("group_size", 128), each["bits"], not each.get("sym", True)))
    return Declared("gptq", tuple(groupings), zeros_are_one_less=layout == "gptq")


def _compressed_tensors(settings: Values) -> Declared:
    groups = (settings.get("config_groups") or {}).values()
    for each in (settings, *groups):
        _require("format", each.get("format"), *_COMPRESSED_FORMATS)
    _require("sparse format", (settings.get("sparsity_config") or {}).get("format"), "dense")
    # A rotation that is folded into the weights needs nothing of us.
    for transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        for use in transform["apply"]:
            _require("transform of the", use["location"], "weight_input", "weight_output")
    groupings = []
    for weights in (each["weights"] for each in groups if each.get("weights")):
        kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
        _require("type", f"{kind}{bits}", "float4", "float8", *(f"int{each}" for each in range(1, 9)))
        rows, columns = weights.get("block_structure") or (1, weights.get("group_size"))
        rows = ALL if weights.get("strategy") == "tensor" else rows
        groupings.append(_grouping(rows, columns, bits, not weights.get("symmetric", True)))
    activations = any(each.get("input_activations") or each.get("output_activations") for each in groups)
    return Declared(
        "compressed-tensors", tuple(groupings), activations, bool(settings.get("kv_cache_scheme"))
    )


def _modelopt(settings: Values) -> Declared:
    layers = (settings, *(settings.get("quantized_layers") or {}).values())
    algorithms = {each["quant_algo"].upper() for each in layers if each.get("quant_algo")}
    for algorithm in sorted(algorithms):
        _require("algorithm", algorithm, *_MODELOPT_WEIGHTS_ONLY, *_MODELOPT_WITH_ACTIVATIONS)
    activations = not algorithms.isdisjoint(_MODELOPT_WITH_ACTIVATIONS)
    cache = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    return Declared("modelopt", (Grouping(128, 128),), activations, bool(cache))


_METHODS: dict[str, Callable[[Values], Declared]] = {
    "fp8": _fp8,
    "mxfp8": _fp8,
    "fbgemm_fp8": lambda _: Declared("fbgemm_fp8", quantizes_activations=True),
    "mxfp4": lambda _: Declared("mxfp4"),
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}
