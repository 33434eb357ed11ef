"""The key of a compile's inputs, by which an artifact is known to be up to date. Imports no torch."""

import os
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from specc.cache import generator_key, key_of
from specc.compiler.drafter_names import keyword_of
from specc.compiler.settings import Settings
from specc.frontend.sources import layout
from specc.frontend.sources.files import read_optional_json
from specc.frontend.sources.gguf.file_names import SUFFIX, shards
from specc.frontend.sources.location import is_hub_id, locate, public_name
from specc.runtime.errors import SpeccError
from specc.runtime.executors.gpu.driver import Device, NoGpuError
from specc.runtime.executors.machine import cpu_features

_LIBRARIES = (
    "apache-tvm gguf numpy onnxscript peft safetensors tokenizers torch torch-mlir transformers triton"
)
# Where a folder names another model that is read with it: an adapter's base, and a drafter's target.
_REFERENCES = (
    (layout.ADAPTER_CONFIG, ("base_model_name_or_path",)),
    (layout.CONFIG, ("speculators_config", "verifier", "name_or_path")),
    (layout.CONFIG, ("target_model_name_or_path",)),
)
_MOST_REFERENCES = 2  # in a chain: a drafter names an adapter, which names its base


def inputs_key(model: Any, draft: Any, settings: Settings) -> str | None:
    """None if the result depends on objects or code of the user's, or if the compile itself is the point.

    It also refuses a name that leads nowhere.
    """
    names: list[Any] = [model, None if keyword_of(draft) else draft, settings.tokenizer]
    stamps = [
        _stamp(each, _MOST_REFERENCES, follows_target=place == 0 and draft is None)
        if _is_name(each)
        else None
        for place, each in enumerate(names)
    ]
    has_objects = not all(each is None or _is_name(each) for each in names)
    runs_code = settings.trust_code or settings.passes is not None
    if has_objects or runs_code or settings.check_passes or settings.dump_ir:
        return None
    options = repr(asdict(replace(settings, tokenizer=None)))
    generator = generator_key(*_LIBRARIES.split())
    return key_of(generator, _hardware(settings), options, stamps, draft is None, keyword_of(draft))


def _is_name(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _hardware(settings: Settings) -> object:
    if settings.device == "cuda":
        with suppress(NoGpuError), closing(Device()) as device:
            return device.major, device.minor
        return None
    return sorted(cpu_features()), os.environ.get("CC")


def _stamp(
    name: str | os.PathLike[str], depth: int, follows_target: bool = False, revision: str | None = None
) -> object:
    """A Hub folder is known by its commit, and a file by its size and times, as `make` and git do."""
    path = locate(name, weights=False, revision=revision)
    folder = path if path.is_dir() else path.parent
    if path.suffix == SUFFIX and not path.is_dir():  # nothing beside a GGUF model is read
        return public_name(name), [_file_stamp(folder / each) for each in shards(path.name)]
    own: object = folder.name
    if not is_hub_id(name):
        files = [
            *(_model_files(folder) if path.is_dir() else [path]),
            *(folder / x for x in layout.SMALL_FILES),
        ]
        own = {each.name: _file_stamp(each) for each in files}
    others = []
    for file, keys in _REFERENCES if depth else ():
        if file == layout.ADAPTER_CONFIG or follows_target:
            with suppress(SpeccError, OSError, LookupError, TypeError):  # its reader will say what is wrong
                others.append(_referenced(folder, file, keys, depth))
    return public_name(name), own, others


def _referenced(folder: Path, file: str, keys: tuple[str, ...], depth: int) -> object:
    config = read_optional_json(folder / file)
    name: Any = config
    for key in keys:
        name = name[key]
    is_adapter = file == layout.ADAPTER_CONFIG
    beside = (folder if is_adapter else folder.resolve().parent) / name
    revision = config.get("revision") if is_adapter else None
    return _stamp(beside if name and beside.is_dir() else name, depth - 1, revision=revision)


def _model_files(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(each for each in folder.iterdir() if each.name[0] != "." and not each.is_dir())
    return []


def _file_stamp(path: Path) -> object:
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    return None
