"""Turns what the user names into a target and its `Drafter`."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from specc.compiler.drafter_names import MTP, NGRAM, keyword_of, resolve_auto
from specc.drafters.formats import checkpoint
from specc.drafters.formats.assistant import is_assistant, read_assistant, stand_in_assistant
from specc.drafters.formats.config import Config
from specc.drafters.formats.gguf import read_gguf_drafter
from specc.drafters.formats.mtp_head import read_head, stand_in_head
from specc.drafters.formats.recognise import named_target, reader_for, skeleton
from specc.drafters.ngram import Ngram
from specc.drafters.protocol import Drafter
from specc.drafters.small_model import SmallModel
from specc.frontend.sources.files import read_optional_json
from specc.frontend.sources.gguf.container import Container, read_container
from specc.frontend.sources.gguf.model import is_mtp_alone, load_head
from specc.frontend.sources.kinds import is_gguf
from specc.frontend.sources.load import load_source
from specc.frontend.sources.location import locate, public_name
from specc.frontend.sources.messages import one_line, refusal
from specc.frontend.sources.source import Source
from specc.frontend.sources.stand_ins import stand_in_source, with_stand_ins
from specc.frontend.sources.vocabulary import check_same_tokenizer
from specc.runtime.errors import SpeccError

_NAME_BOTH = "name both: specc compile TARGET --draft DRAFTER"


def read_pair(model: Any, draft: Any, tokenizer: Any, trust_code: bool) -> tuple[Source, Drafter]:
    """With no `draft`, `model` may be a drafter whose config names its target."""
    config = _config(model)
    if config is None or not (reader_for(config) or is_assistant(config)):
        released = read_released(draft)  # first, since it is the smaller download and the likelier refusal
        target = load_source(model, tokenizer=tokenizer, trust_code=trust_code)
        return target, released or _other_drafter(draft, target, trust_code)
    if draft is not None:
        raise refusal(config.name, "is a drafter, not a target", _NAME_BOTH)
    if (name := named_target(config)) is None:
        raise refusal(config.name, "is a drafter whose config does not name its target", _NAME_BOTH)
    drafter, beside = read_released(model), _folder(locate(model, weights=False)).resolve().parent / name
    assert drafter is not None
    try:
        return load_source(
            beside if _is_folder(beside) else name, tokenizer=tokenizer, trust_code=trust_code
        ), drafter
    except SpeccError as error:
        raise SpeccError(
            f"{config.name} names the target {one_line(name)}, but {error}, or {_NAME_BOTH}"
        ) from error


def _config(name: Any) -> Config | None:
    if not isinstance(name, str | os.PathLike) or is_gguf(path := locate(name, weights=False)):
        return None
    return Config(public_name(name), read_optional_json(_folder(path) / "config.json"))


def _gguf(draft: Any) -> Container | None:
    if keyword_of(draft) or not isinstance(draft, str | os.PathLike):
        return None
    return read_container(path) if is_gguf(path := locate(draft, weights=False)) else None


def read_released(draft: Any) -> Drafter | None:
    """None unless it names a checkpoint in one of the drafters' formats."""
    if file := _gguf(draft):
        return read_gguf_drafter(file, public_name(draft))
    if keyword_of(draft) or (config := _config(draft)) is None:
        return None
    if any(key.startswith("dspark_") for key in config.values):
        raise config.unsupported("a DSpark that is built into its target")
    if is_assistant(config):
        return read_assistant(config, _folder(locate(draft)))
    reader = reader_for(config)
    return checkpoint.load(reader, config, locate(draft)) if reader else None


def read_drafter(draft: Any, target: Source, trust_code: bool) -> Drafter:
    draft = resolve_auto(target.name, draft)
    return read_released(draft) or _other_drafter(draft, target, trust_code)


def stand_in_drafter(draft: Any, target: Source) -> Drafter:
    """From its config alone, with random weights."""
    if keyword_of(draft := resolve_auto(target.name, draft)) == MTP:
        return stand_in_head(target)
    if _gguf(draft):  # its config is not to be had without its weights
        return read_drafter(draft, target, trust_code=False)
    if keyword_of(draft) or (config := _config(draft)) is None:
        return Ngram()
    if is_assistant(config):
        return stand_in_assistant(config)
    if reader := reader_for(config):
        return with_stand_ins(skeleton(reader, config, stored=()))
    return SmallModel(stand_in_source(draft))


def _other_drafter(draft: Any, target: Source, trust_code: bool) -> Drafter:
    if isinstance(draft, Drafter):
        return draft
    if keyword_of(draft) == NGRAM or (draft is None and target.head is None):
        return Ngram()
    if keyword_of(draft) == MTP:
        return read_head(target)
    if draft is None:
        try:
            return read_head(target)
        except SpeccError as error:
            return Ngram.for_failed_head(error)
    if (file := _gguf(draft)) and is_mtp_alone(file):
        return read_head(replace(target, head=load_head(file, public_name(draft))))
    source = load_source(draft, trust_code=trust_code)
    check_same_tokenizer(target, source)
    return SmallModel(source)


def _folder(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _is_folder(path: Path) -> bool:
    with suppress(OSError):  # a config may hold any text
        return path.is_dir()
    return False
