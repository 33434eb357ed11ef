"""Reduces a tokenizer's files to what the runtime needs."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer

from specc.frontend.sources import layout
from specc.frontend.sources.architecture import without_redirects
from specc.frontend.sources.files import (
    is_present,
    read_head,
    read_json_object,
    read_optional_json,
    read_text,
)
from specc.frontend.sources.gguf.container import read_container
from specc.frontend.sources.gguf.vocabulary import text_assets
from specc.frontend.sources.kinds import is_gguf
from specc.frontend.sources.location import locate, public_name
from specc.frontend.sources.messages import refusal, refusing
from specc.frontend.sources.source import TextAssets
from specc.frontend.sources.templates import read_chat_template

_NAME_ONE = "give --tokenizer a Hub id, a folder or a tokenizer.json file"


def load_named_tokenizer(name: str | os.PathLike[str]) -> TextAssets:
    if not isinstance(name, str | os.PathLike):
        raise refusal(type(name).__name__, "is not a tokenizer's name", "save it, and give its folder")
    path = locate(name, weights=False)
    if is_gguf(path):
        text = text_assets(read_container(path).metadata, public_name(name))
    elif path.is_dir() or path.name in (layout.TOKENIZER, layout.SENTENCEPIECE):
        text = read_text_assets(path if path.is_dir() else path.parent)
    else:
        text = _assets(_parse(path), None, {})
    if text is None:
        raise refusal(name, "has no tokenizer", _NAME_ONE)
    return text


def read_text_assets(folder: Path) -> TextAssets | None:
    """None if the folder has no vocabulary."""
    present = [name for name in layout.TOKENIZER_FILES if is_present(folder / name)]
    if not layout.first_of(layout.VOCABULARIES, present):
        return None
    template = read_chat_template(folder)
    if layout.TOKENIZER in present:
        backend = _parse(folder / layout.TOKENIZER)
        # With no settings, AutoTokenizer would guess a class from the model and rebuild the pipeline.
        if not layout.first_of(layout.TOKENIZER_SETTINGS, present):
            return _assets(backend, template, {})

    loaded = _auto_tokenizer(folder, present)
    if not isinstance(getattr(loaded, "backend_tokenizer", None), Tokenizer):
        raise refusal(folder, f"has a {type(loaded).__name__}, which has no tokenizer.json form", _NAME_ONE)
    special = {key: token for key, token in loaded.special_tokens_map.items() if isinstance(token, str)}
    described = read_optional_json(folder / "tokenizer_config.json").get("response_template")
    assets = _assets(loaded.backend_tokenizer, template, special)
    return replace(assets, response_template=described) if isinstance(described, dict) else assets


def _parse(path: Path) -> Tokenizer:
    with refusing(path, "is not a valid tokenizer.json", f"download it again, or {_NAME_ONE}"):
        return Tokenizer.from_str(read_text(path))


def _auto_tokenizer(folder: Path, present: list[str]) -> Any:
    """Loads checked copies, so that a bad file is named and no setting leads to remote code."""
    from transformers import AutoTokenizer

    if is_present(folder / layout.CONFIG):
        present = [*present, layout.CONFIG]
    with TemporaryDirectory() as staging, refusing(folder, "has a tokenizer that does not load", _NAME_ONE):
        for name in present:
            original, copy = folder / name, Path(staging) / name
            if name in (layout.CONFIG, "tokenizer_config.json"):
                copy.write_text(json.dumps(without_redirects(read_json_object(original))))
            elif name.endswith(".json"):
                copy.write_text(json.dumps(read_json_object(original)))
            else:
                read_head(original)
                shutil.copyfile(original, copy)
        return AutoTokenizer.from_pretrained(staging, trust_remote_code=False)


def _assets(backend: Tokenizer, template: str | None, special: dict[str, str]) -> TextAssets:
    # Training leaves these in many files; AutoTokenizer turns them off on each call.
    backend.no_truncation()
    backend.no_padding()
    eos_id = backend.token_to_id(special["eos_token"]) if "eos_token" in special else None
    return TextAssets(backend.to_str(), template, special, eos_id)
