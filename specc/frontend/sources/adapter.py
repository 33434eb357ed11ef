"""Merges a PEFT LoRA adapter into its base model."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from specc.frontend.sources import layout
from specc.frontend.sources.files import FETCH_AGAIN, read_json_object
from specc.frontend.sources.location import locate
from specc.frontend.sources.messages import one_line, refusal, refusing
from specc.frontend.sources.pretrained import check_tensors_fit, read_weights
from specc.frontend.sources.quantized import read_declared
from specc.frontend.sources.tensors import list_folder, read_tensor_file
from specc.runtime.errors import SpeccError

_MERGE_IT = "merge it into its base yourself and name the saved result"
_CHECK_BASE = f"check base_model_name_or_path and the targets in {layout.ADAPTER_CONFIG}"
_PREFIX = "base_model.model."


def read_lora_config(folder: Path, name: str) -> dict[str, Any]:
    settings = read_json_object(folder / layout.ADAPTER_CONFIG)
    if (kind := settings.get("peft_type")) != "LORA":
        raise refusal(name, f"is a PEFT adapter of type {one_line(kind)}, and only LORA is merged", _MERGE_IT)
    if (task := settings.get("task_type")) not in (None, "CAUSAL_LM"):
        raise refusal(name, f"is an adapter for the task {one_line(task)}", "name one trained for CAUSAL_LM")
    if settings.get("alora_invocation_tokens"):
        raise refusal(name, "is an activated LoRA, which cannot be merged", "name an ordinary LoRA adapter")
    # With this set, peft imports whichever module the config names.
    if settings.get("megatron_config"):
        raise refusal(name, "is a Megatron LoRA adapter, which is not supported", _MERGE_IT)
    return settings


def locate_base(folder: Path, settings: dict[str, Any], name: str) -> Path:
    base = _named_base(folder, settings, name)
    if declared := read_declared(base, f"the base of {name}"):
        raise refusal(
            name,
            f"is a LoRA adapter over a base that is quantized with {declared.method}",
            f"name the unquantized base as base_model_name_or_path in {layout.ADAPTER_CONFIG}",
        )
    return base


def _named_base(folder: Path, settings: dict[str, Any], name: str) -> Path:
    if layout.first_of(layout.MODEL_WEIGHTS, list_folder(folder)):
        return folder
    base = settings.get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        raise refusal(
            name, "does not name its base model", f"set base_model_name_or_path in {layout.ADAPTER_CONFIG}"
        )
    try:
        beside = folder / base
        return beside if beside.is_dir() else locate(base, revision=settings.get("revision"))
    except (SpeccError, OSError) as error:
        raise SpeccError(
            one_line(
                f"{name} needs the base_model_name_or_path of its {layout.ADAPTER_CONFIG}: {error}", 2000
            )
        ) from error


def read_adapter_tensors(folder: Path) -> dict[str, Tensor]:
    file = layout.first_of(layout.ADAPTER_WEIGHTS, list_folder(folder))
    if file is None:
        raise refusal(folder, f"has no {layout.ADAPTER_WEIGHTS[0]}", FETCH_AGAIN)
    return read_tensor_file(folder / file)


def merge_lora(base: Any, settings: dict[str, Any], tensors: dict[str, Tensor], name: str) -> Any:
    try:
        import peft
    except ImportError as error:
        raise refusal(
            name, "is a LoRA adapter, and merging it needs peft", "run `pip install peft`"
        ) from error

    read_weights(base)
    # peft draws initial values that the checkpoint replaces; the caller's generator should not move.
    with torch.random.fork_rng(devices=[]), refusing(name, "does not fit its base model", _CHECK_BASE):
        _prepare_vocabulary(base, tensors)
        model = peft.get_peft_model(base, peft.PeftConfig.from_peft_type(**settings))
        expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        misshapen = [
            (key, tensors[key].shape, tensor.shape)
            for key, tensor in expected.items()
            if key in tensors and tensors[key].shape != tensor.shape
        ]
        missing = expected.keys() - tensors.keys()
        check_tensors_fit(name, missing=missing, unused=(), misshapen=misshapen, way_out=_CHECK_BASE)
        report: Any = peft.set_peft_model_state_dict(model, tensors)
        check_tensors_fit(name, missing=(), unused=report.unexpected_keys, way_out=_CHECK_BASE)
        return model.merge_and_unload().eval()


def _prepare_vocabulary(base: Any, tensors: dict[str, Tensor]) -> None:
    """Makes room for tokens that the adapter added, and unties a head that it adapts separately."""
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    prefixes = tuple(
        f"{_PREFIX}{path}." for path, module in base.named_modules() if module in (embedding, head)
    )
    whole = [prefix + suffix for prefix in prefixes for suffix in ("weight", "base_layer.weight")]
    rows = max((len(tensors[key]) for key in whole if key in tensors), default=0)
    if rows and rows != len(embedding.weight):
        is_saved = [any(key in tensors for key in whole if key.startswith(prefix)) for prefix in prefixes]
        if head.weight is not embedding.weight and not all(is_saved):
            raise ValueError(f"it has {rows} tokens in only one of the embedding and the head")
        base.resize_token_embeddings(rows, mean_resizing=False)
        embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    # Merging into a shared matrix would change both of its uses.
    if head.weight is embedding.weight and any(
        key.startswith(prefixes) and ".lora_" in key for key in tensors
    ):
        for key in whole:
            if key in tensors and key.endswith(".base_layer.weight"):
                embedding.weight.data.copy_(tensors[key])
        head.weight = nn.Parameter(head.weight.detach().clone())
