"""Models of real sizes without their weights, for studying memory and cost. What they generate is noise."""

import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from specc.frontend.sources.architecture import resolve_architecture
from specc.frontend.sources.config import read_config
from specc.frontend.sources.kinds import is_gguf
from specc.frontend.sources.load import load_source
from specc.frontend.sources.location import locate, public_name
from specc.frontend.sources.source import Source

Module = TypeVar("Module", bound=nn.Module)
_LARGEST_BUFFER = 1 << 26  # elements


def stand_in_source(name: str, tokenizer: str | None = None) -> Source:
    """A Hub id or a folder, of which only the config and any tokenizer are read."""
    path = locate(name, weights=False)
    if is_gguf(path):  # its config is not to be had without its weights
        return load_source(name, tokenizer=tokenizer)
    folder = path if path.is_dir() else path.parent
    own = folder if (folder / "tokenizer.json").exists() else None
    return replace(load_source(stand_in_model(folder), tokenizer=tokenizer or own), name=public_name(name))


def stand_in_model(folder: Path) -> nn.Module:
    """From a folder that has only a config."""
    return stand_in(*resolve_architecture(read_config(folder), folder.name))


def stand_in(model_class: Any, config: Any) -> nn.Module:
    # Parameters alone go to the meta device: buffers such as RoPE's frequencies must be real.
    with register_module_parameter_registration_hook(_on_meta), _HugeTensorsOnMeta():
        model = model_class(config).eval()
    return with_stand_ins(model)


class _HugeTensorsOnMeta(TorchFunctionMode):
    """One layer's experts may be more than the system will allocate, even untouched."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros):
            on_meta = function(*args, **kwargs | {"device": "meta"})
            if on_meta.numel() > _LARGEST_BUFFER:
                return on_meta
        return function(*args, **kwargs)


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"))


def with_stand_ins(module: Module) -> Module:
    """Gives it random bfloat16 weights, seeded by name. A matrix is a sliding view of one short vector."""
    made: dict[int, nn.Parameter] = {}
    for name, parameter in list(module.named_parameters(remove_duplicate=False)):
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(sum(parameter.shape), generator=generator) * 0.02 + name.endswith("norm.weight")
        view = values.bfloat16().as_strided(parameter.shape, [1] * parameter.ndim)
        owner, _, attribute = name.rpartition(".")
        setattr(
            module.get_submodule(owner), attribute, made.setdefault(id(parameter), nn.Parameter(view, False))
        )
    for owner_module in module.modules():
        for name, buffer in list(owner_module.named_buffers(recurse=False)):
            if buffer.is_meta:  # offsets into a vocabulary
                setattr(owner_module, name, torch.arange(len(buffer), dtype=buffer.dtype))
    return module
