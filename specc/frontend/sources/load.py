"""Chooses the reader for each kind of input and assembles the `Source`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram

from specc.frontend.sources import adapter, layout
from specc.frontend.sources.architecture import resolve_architecture
from specc.frontend.sources.archive import load_archive
from specc.frontend.sources.config import declared_context, declared_end_ids, declared_sampling, read_config
from specc.frontend.sources.files import is_present, read_optional_json
from specc.frontend.sources.gguf.container import read_container
from specc.frontend.sources.gguf.model import load_gguf
from specc.frontend.sources.hub import cached_snapshot
from specc.frontend.sources.kinds import Kind, is_gguf, recognise
from specc.frontend.sources.location import is_hub_id, locate, public_name
from specc.frontend.sources.messages import quiet_libraries, refusal
from specc.frontend.sources.modules import as_logits_module, check_module, pretrained_inside, unwrap
from specc.frontend.sources.pretrained import build_pretrained
from specc.frontend.sources.quantized import join_quantized, read_declared
from specc.frontend.sources.saved import read_saved
from specc.frontend.sources.source import Source, TextAssets
from specc.frontend.sources.stored_head import StoredHead, split_head
from specc.frontend.sources.tensors import as_state_dict, find_weights, read_tensors
from specc.frontend.sources.text import load_named_tokenizer, read_text_assets
from specc.runtime.errors import SpeccError

_Loaded = tuple[nn.Module | ExportedProgram, StoredHead | None]


def load_source(
    model: str | os.PathLike[str] | nn.Module | ExportedProgram | Source,
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
) -> Source:
    """`tokenizer` overrides the model's own. `trust_code` allows files whose loading runs code."""
    if isinstance(model, Source):
        return model
    if not isinstance(model, str | os.PathLike | nn.Module | ExportedProgram):
        raise SpeccError(
            f"a {type(model).__name__} is not a model; "
            "pass a Hub id, a path, a torch.nn.Module or an ExportedProgram"
        )
    with quiet_libraries():
        text = None if tokenizer is None else load_named_tokenizer(tokenizer)
        if isinstance(model, ExportedProgram):
            return _assemble("ExportedProgram", model, [], text)
        if isinstance(model, nn.Module):
            module = unwrap(model)
            return _assemble(type(module).__name__, module, [], text)

        path, name = locate(model, weights=False), public_name(model)
        if is_hub_id(model) and path.is_dir():
            _refuse_before_download(path, name)
            path = locate(model)
        if is_gguf(path):
            return load_gguf(read_container(path), name, text)
        if not path.is_dir():
            loaded, head = _load_file(path, name, trust_code)
            return _noted(_assemble(name, loaded, [path.parent], text, head), path.parent)
        if is_present(path / layout.ADAPTER_CONFIG):
            return _load_adapter(path, name, text)
        loaded, head = _load_folder(path, name, trust_code)
        return _noted(_assemble(name, loaded, [path], text, head), path)


def _noted(source: Source, folder: Path) -> Source:
    declared = read_declared(folder, source.name)
    return replace(source, note=declared.note) if declared else source


def _refuse_before_download(folder: Path, name: str) -> None:
    if is_present(folder / layout.ADAPTER_CONFIG):
        adapter.read_lora_config(folder, name)
    elif "model_type" in (config := read_optional_json(folder / layout.CONFIG)):
        read_declared(folder, name)
        resolve_architecture(config, name)


def _load_folder(folder: Path, name: str, trust_code: bool) -> _Loaded:
    read_declared(folder, name)  # refuses an unknown method, whatever its files are
    weights = find_weights(folder)
    if weights.name.endswith(layout.INDEX_SUFFIX):
        return _build(folder, read_tensors(folder), name)
    return _load_file(weights, name, trust_code)


def _load_file(path: Path, name: str, trust_code: bool) -> _Loaded:
    if recognise(path) is Kind.EXPORT_ARCHIVE:
        return load_archive(path, trust_code=trust_code), None
    saved = read_saved(path, trust_code=trust_code)
    if isinstance(saved, dict) and isinstance(saved.get("model"), nn.Module):
        saved = saved["model"]
    if isinstance(saved, nn.Module):
        return unwrap(saved).eval(), None
    tensors = as_state_dict(saved, path)
    if any(".lora_A." in key for key in tensors) and is_present(path.parent / layout.ADAPTER_CONFIG):
        raise refusal(path, "holds a LoRA adapter's weights", "name its folder")
    if not is_present(path.parent / layout.CONFIG):
        raise refusal(
            path,
            f"holds weights alone, with no {layout.CONFIG} beside it",
            "add the model's Hugging Face config, or save the whole model with torch.export.save",
        )
    return _build(path.parent, tensors, name)


def _build(folder: Path, tensors: dict[str, Tensor], name: str) -> _Loaded:
    config = read_config(folder)
    tensors, head = split_head(config, join_quantized(tensors, folder, name))
    return build_pretrained(config, tensors, name), head


def _load_adapter(folder: Path, name: str, text: TextAssets | None) -> Source:
    settings = adapter.read_lora_config(folder, name)
    tensors = adapter.read_adapter_tensors(folder)
    base_folder = adapter.locate_base(folder, settings, name)
    base, head = _build(base_folder, read_tensors(base_folder), f"the base of {name}")
    merged = adapter.merge_lora(base, settings, tensors, name)
    return _assemble(name, merged, [folder, base_folder], text, head)


def _assemble(
    name: str,
    model: nn.Module | ExportedProgram,
    folders: list[Path],
    text: TextAssets | None,
    head: StoredHead | None = None,
) -> Source:
    """Settings and the tokenizer come from the first of `folders` that has them, else from the model."""
    config = _first_json(folders, layout.CONFIG)
    generation = _first_json(folders, layout.GENERATION_CONFIG)
    if isinstance(model, nn.Module):
        check_module(model, name)
        if not config and (pretrained := pretrained_inside(model)) is not None:
            config = pretrained.config.to_dict()
            if not generation and getattr(pretrained, "generation_config", None) is not None:
                generation = pretrained.generation_config.to_dict()
            folders = [*folders, *_origin(pretrained)]
        model = as_logits_module(model)
    for folder in folders:
        text = text or read_text_assets(folder)
    end_ids = declared_end_ids(generation, config, name)
    # A chat fine-tune often keeps its base's config, and names the end of a turn only in its tokenizer.
    if text is not None and text.eos_id is not None and text.eos_id not in end_ids:
        end_ids = (*end_ids, text.eos_id)
    sampling = declared_sampling(generation)
    return Source(name, model, declared_context(config, name), end_ids, text, head, sampling)


def _first_json(folders: list[Path], file: str) -> dict[str, Any]:
    return next(filter(None, (read_optional_json(folder / file) for folder in folders)), {})


def _origin(pretrained: Any) -> list[Path]:
    """The folder that a model object was loaded from, if it is still on this machine."""
    origin = pretrained.config.name_or_path
    if not origin:
        return []
    folder = cached_snapshot(origin) if is_hub_id(origin) else Path(origin)
    return [folder] if folder is not None and folder.is_dir() else []
