"""Decides whether a name is a local path or a Hub id, and finds it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from specc.frontend.sources.layout import WEIGHT_SUFFIXES
from specc.frontend.sources.messages import refusal, refusing
from specc.runtime.errors import SpeccError

_HUB_ID = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)((?:[:@]\w[\w./+-]*){0,2})", re.ASCII)
_FILE_SUFFIXES = (*WEIGHT_SUFFIXES, ".json", ".gguf", ".onnx", ".pkl", ".zip", ".specc")


class HubId(NamedTuple):
    """OWNER/REPO, then `:QUANT` and `@REVISION` if it has them, in either order."""

    repo: str
    quantization: str | None
    revision: str | None


def hub_id(name: str | os.PathLike[str]) -> HubId | None:
    """None for whatever looks like a path, so that a mistyped one is never sent to the Hub."""
    if not isinstance(name, str) or len(name) > 200 or not (found := _HUB_ID.fullmatch(name)):
        return None
    repo, marked = found[1], re.findall("([:@])([^:@]+)", found[2])
    parts = dict(marked)
    is_file = repo.endswith(_FILE_SUFFIXES) or parts.get("@", "").endswith(_FILE_SUFFIXES)
    if is_file or len(parts) < len(marked) or Path(name).exists() or Path(name.split("/")[0]).is_dir():
        return None
    return HubId(repo, parts.get(":"), parts.get("@"))


def is_hub_id(name: str | os.PathLike[str]) -> bool:
    return hub_id(name) is not None


def locate(name: str | os.PathLike[str], *, weights: bool = True, revision: str | None = None) -> Path:
    """The local file or folder for a path or Hub id. `weights=False` fetches only configs and tokenizer.

    Those are inside a GGUF file, so OWNER/REPO:QUANT always fetches the model, and gives its first shard.
    """
    if not os.fspath(name).strip():
        raise SpeccError("the name is empty; give a Hub id, a folder or a file")
    if named := hub_id(name):
        from specc.frontend.sources import hub  # an artifact runs without the Hub's client

        revision = named.revision or revision
        if named.quantization:
            return hub.download_gguf(named.repo, named.quantization, revision)
        return hub.download(named.repo, weights=weights, revision=revision)
    with refusing(name, "cannot be read", "check the path and its permissions"):
        path = Path(name).expanduser()
        if not path.exists():
            raise refusal(
                path, "does not exist", "give an existing file or folder, or a Hub id (owner/model)"
            )
    return path


def public_name(name: str | os.PathLike[str]) -> str:
    """The Hub id or base name, which says nothing about this machine."""
    if is_hub_id(name):
        return str(name)
    path = Path(name).expanduser()
    return path.resolve().name if path.name in ("", "..") else path.name


def base_name(name: str | os.PathLike[str]) -> str:
    """The name of the file, folder or repository alone."""
    return named.repo.rpartition("/")[2] if (named := hub_id(name)) else public_name(name)
