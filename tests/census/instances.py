"""The decoder types, and a tiny instance of each."""

import dataclasses

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from census.sizes import LAYER_COUNTS, NEEDED, OWN, SMALL


def decoder_types():
    """Those with a causal-LM class, less encoders, halves of encoder-decoders and drafters.

    A multimodal type is left to its text model, if that is a type of its own.
    """
    causal, found = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, []
    for name in sorted(causal):
        if name in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or name.endswith("_assistant"):
            continue
        if (default := transformers.CONFIG_MAPPING[name]()).is_encoder_decoder:
            continue
        text = default.get_text_config().model_type
        if text == name or text not in causal:
            found.append(name)
    return found


def shrunk(default, **overrides):
    values = default.to_dict()
    fields = {field.name: values.get(field.name) for field in dataclasses.fields(default)}
    fields |= {key: values.get(alias) for key, alias in default.attribute_map.items() if key in fields}
    settings = {
        key: SMALL[key]
        for key, value in fields.items()
        if key in SMALL and (value is not None or key in NEEDED)
    }
    settings |= {key: 0 for key, value in fields.items() if key.endswith("_token_id") and value}
    if "kv_lora_rank" in settings:  # every head has keys of its own, and `head_dim` is the rotary part
        settings |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in settings else {})
    return type(default)(**settings | _layers(default, fields) | overrides)


def _layers(default, fields):
    """One layer of each kind, and at least two."""
    count = getattr(default, "num_hidden_layers", None)
    lists = {
        key: value
        for key, value in fields.items()
        if isinstance(value, list) and len(value) == count and isinstance(value[0], str)
    }
    kinds = list(dict.fromkeys(zip(*lists.values(), strict=True)))
    kinds *= 2 if len(kinds) == 1 else 1
    counts = {key: len(kinds) or 2 for key in LAYER_COUNTS if key in fields}
    return counts | {key: [kind[place] for kind in kinds] for place, key in enumerate(lists)}


def tiny_instance(name, **overrides):
    torch.manual_seed(0)
    model_class = getattr(transformers, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name])
    default = transformers.CONFIG_MAPPING[name]().get_text_config()
    return enlivened(model_class(shrunk(default, **OWN.get(name, {}) | overrides)).eval())


def tiny_multimodal(name):
    """With its vision tower."""
    torch.manual_seed(0)
    default = transformers.CONFIG_MAPPING[name]()
    parts = {key: part for key in default.sub_configs if (part := getattr(default, key)) is not None}
    parts = {key: shrunk(part, **OWN.get(part.model_type, {})) for key, part in parts.items()}
    model_class = getattr(transformers, auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES[name])
    return enlivened(model_class(type(default)(**parts)).eval())


@torch.no_grad()
def enlivened(model):
    """Makes every weight matter: no bias or sink is zero, attention is sharp, and states decay slowly."""
    tensors = {id(each): (name, each) for name, each in model.state_dict(keep_vars=True).items()}
    for name, tensor in tensors.values():
        if name.endswith("A_log"):
            tensor.uniform_(-4.0, -2.0)
        elif name.endswith("dt_bias"):
            tensor.normal_(-1.0, 0.3)
        elif tensor.is_floating_point() and (tensor.requires_grad or name.endswith("bias")):
            tensor += torch.randn_like(tensor) * (0.4 if "conv" in name and tensor.ndim == 3 else 0.15)
    return model
