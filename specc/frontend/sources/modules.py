"""Gives a module the `input_ids -> logits` call, without changing it."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from specc.frontend.sources.messages import refusal
from specc.frontend.sources.quantized import quantization_settings


class Logits(nn.Module):
    """A Hugging Face model, called without its cache."""

    def __init__(self, model: nn.Module, **options: bool) -> None:
        super().__init__()
        self.options = options
        self.model = model
        self.training = model.training

    def forward(self, input_ids: Tensor) -> Tensor:
        with exportable_experts(self.model):
            output = self.model(input_ids=input_ids, **self.options)
        if isinstance(output, Mapping):
            return output["logits"]
        return output if isinstance(output, Tensor) else output[0]


@contextmanager
def exportable_experts(model: nn.Module) -> Iterator[None]:
    """Of the ways to run a mixture of experts, only this one exports to plain ATen."""
    configs = (getattr(each, "config", None) for each in model.modules())
    before = {
        id(each): (each, each._experts_implementation)
        for each in configs
        if each is not None and hasattr(each, "_experts_implementation")
    }
    try:
        for config, _ in before.values():
            config._experts_implementation = "batched_mm"
        yield
    finally:
        for config, implementation in before.values():
            config._experts_implementation = implementation


def _text_model(pretrained: Any) -> nn.Module:
    """The language model inside one that also takes images or sound, sharing its weights."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    config = pretrained.config.get_text_config()
    # The forward pass of a model with no causal class may do more to the logits than its text model's would.
    kinds = type(config), type(pretrained.config)
    if config is pretrained.config or not all(each in MODEL_FOR_CAUSAL_LM_MAPPING for each in kinds):
        return pretrained
    with torch.device("meta"):
        text: Any = AutoModelForCausalLM.from_config(config, attn_implementation=config._attn_implementation)
    if type(text.base_model) is not type(pretrained.get_decoder()):
        return pretrained
    text.training = pretrained.training
    setattr(text, text.base_model_prefix, pretrained.get_decoder())
    text.set_output_embeddings(pretrained.get_output_embeddings())
    return text


def unwrap(module: nn.Module) -> nn.Module:
    """The model inside torch.compile and the data-parallel wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else unwrap(compiled)


def pretrained_inside(module: nn.Module) -> Any | None:
    """The Hugging Face model that `module` is, or that it adapts as a PEFT model."""
    from transformers import PreTrainedModel

    adapted: Any = module
    inner = adapted.get_base_model() if hasattr(module, "get_base_model") else module
    return inner if isinstance(inner, PreTrainedModel) else None


def as_logits_module(module: nn.Module) -> nn.Module:
    """A user's own subclass of PreTrainedModel may have no cache to turn off; it is called as it is."""
    pretrained = pretrained_inside(module)
    if pretrained is None:
        return module
    if _is_builtin(pretrained):
        return Logits(
            _text_model(module) if module is pretrained else module, use_cache=False, return_dict=True
        )
    has_cache = "use_cache" in inspect.signature(pretrained.forward).parameters
    return Logits(module, use_cache=False) if has_cache else module


def _is_builtin(pretrained: Any) -> bool:
    return pretrained.forward.__module__.startswith("transformers.")


def check_module(module: nn.Module, name: str) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise refusal(name, "is a TorchScript module, which is not supported", "pass the original module")
    for key, tensor in chain(module.named_parameters(), module.named_buffers()):
        if tensor.device.type != "cpu":
            raise refusal(
                name, f"has {key} on the {tensor.device.type} device", "load its weights on the CPU"
            )
    if (pretrained := pretrained_inside(module)) is None:
        return
    config = pretrained.config
    if quantization_settings(config.to_dict()):
        raise refusal(name, "was loaded with quantized layers", "name its folder or Hub id instead")
    if getattr(config, "is_encoder_decoder", False) or (
        _is_builtin(pretrained) and not pretrained.can_generate()
    ):
        raise refusal(name, "is not a causal language model", "load a decoder with AutoModelForCausalLM")
    if config._attn_implementation not in (None, "sdpa", "eager"):
        raise refusal(
            name,
            f"uses {config._attn_implementation} attention, which cannot be captured",
            'load it with attn_implementation="sdpa"',
        )
