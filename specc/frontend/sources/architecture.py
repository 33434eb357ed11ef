"""Finds the causal language model class that a config describes."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from specc.frontend.sources.layout import CONFIG
from specc.frontend.sources.messages import one_line, refusal, refusing
from specc.frontend.sources.quantized import declared_in, without_quantization

_USE_DECODER = "name a decoder-only language model"
_EXPORT_IT = "save it with torch.export.save and name that file"
_CAUSAL_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
# Keys that would point transformers at other files or at code.
_REDIRECTS = ("auto_map", "configuration_files", "attn_implementation", "_attn_implementation")


def without_redirects(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _REDIRECTS}


def resolve_architecture(config: dict[str, Any], name: str) -> tuple[Any, Any]:
    """The transformers model class and its parsed config."""
    import transformers
    from transformers.models.auto import modeling_auto as auto

    declared_in(config, name)
    model_type = config.get("model_type")
    listed = config.get("architectures")
    declared = one_line(listed[0]) if isinstance(listed, list) and listed else None
    if not isinstance(model_type, str):
        raise refusal(
            name, f"has no model_type in its {CONFIG}", f"add it, or for a model of your own, {_EXPORT_IT}"
        )
    label = declared or one_line(model_type)
    if model_type not in transformers.CONFIG_MAPPING:
        raise refusal(
            name,
            f"is a {label} (model_type {one_line(model_type)}), "
            f"which transformers {transformers.__version__} does not know, and remote code is never run",
            f"upgrade transformers, or {_EXPORT_IT}",
        )

    parsed = _parse(without_quantization(config), name)
    if getattr(parsed, "is_encoder_decoder", False):
        raise refusal(name, f"is a {label}, an encoder-decoder model", _USE_DECODER)
    if model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(parsed, "is_decoder", False):
        raise refusal(name, f"is a {label}, an encoder-only model", _USE_DECODER)
    # A multimodal model with no class for its text alone is built whole, and is given only text.
    is_causal = model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    classes = auto.MODEL_FOR_CAUSAL_LM_MAPPING if is_causal else auto.MODEL_FOR_MULTIMODAL_LM_MAPPING
    names = (
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if is_causal else auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    )
    causal_name = names.get(model_type)
    # A headless class is complete if its head is tied; if not, the head is reported as missing.
    builtin = (causal_name, auto.MODEL_MAPPING_NAMES.get(model_type))
    is_builtin = declared in (None, *builtin, (causal_name or "").replace("_", ""))
    if not is_builtin and config.get("auto_map"):
        raise refusal(name, f"is a {label}, which needs remote code, and that is never run", _EXPORT_IT)
    if causal_name is None or not (is_builtin or label.endswith(_CAUSAL_SUFFIXES)):
        raise refusal(name, f"is a {label}, not a causal language model", _USE_DECODER)

    with refusing(name, f"is a {label}, which transformers cannot import", "install what it names"):
        model_class: Any = classes[type(parsed)]
    if model_class.config_class is parsed.sub_configs.get("text_config"):
        parsed = parsed.get_text_config()
    return model_class, parsed


def _parse(config: dict[str, Any], name: str) -> Any:
    from transformers import AutoConfig

    # AutoConfig repairs old spellings only when it reads a file, and it cannot read a byte order mark.
    with TemporaryDirectory() as folder, refusing(name, f"has an invalid {CONFIG}", "correct that setting"):
        (Path(folder) / CONFIG).write_text(json.dumps(without_redirects(config)))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
