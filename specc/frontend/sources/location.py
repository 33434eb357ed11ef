"""Decides whether a name is a local path or a Hub id, and finds it."""

import os
import re
from pathlib import Path

from specc.frontend.sources.layout import WEIGHT_SUFFIXES
from specc.frontend.sources.messages import refusal, refusing
from specc.runtime.errors import SpeccError

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (*WEIGHT_SUFFIXES, ".json", ".gguf", ".onnx", ".pkl", ".zip", ".specc")


def is_hub_id(name: str | os.PathLike[str]) -> bool:
    """False for whatever looks like a path, so that a mistyped one is never sent to the Hub."""
    if not isinstance(name, str) or len(name) > 200 or not _HUB_ID.fullmatch(name):
        return False
    return not (name.endswith(_FILE_SUFFIXES) or Path(name).exists() or Path(name.split("/")[0]).is_dir())


def locate(name: str | os.PathLike[str], *, weights: bool = True, revision: str | None = None) -> Path:
    """The local file or folder for a path or Hub id. `weights=False` fetches only configs and tokenizer."""
    if not os.fspath(name).strip():
        raise SpeccError("the name is empty; give a Hub id, a folder or a file")
    if is_hub_id(name):
        from specc.frontend.sources.hub import download  # an artifact runs without the Hub's client

        return download(str(name), weights=weights, revision=revision)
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
