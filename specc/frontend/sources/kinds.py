"""Recognises a model file by its content, whatever its name."""

import os
import zipfile
from enum import Enum, auto
from pathlib import Path

from specc.frontend.sources.files import FETCH_AGAIN, read_head
from specc.frontend.sources.location import is_hub_id, locate
from specc.frontend.sources.messages import refusal, refusing

# The number that the first pickle of an old `torch.save` file holds.
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_ACCEPTED = "name a model folder, a GGUF file, a torch.export.save archive, or a state dict beside its config"


class Kind(Enum):
    EXPORT_ARCHIVE = auto()
    GGUF = auto()
    SAFETENSORS = auto()
    TORCH_ZIP = auto()
    TORCH_LEGACY = auto()
    PICKLE = auto()


def refuse_non_model(model: object) -> None:
    """Refuses a local file that holds no model, without the seconds that importing torch takes."""
    if isinstance(model, str | os.PathLike) and not is_hub_id(model):
        path = locate(model)
        # A drafter may be named by its config.
        if not path.is_dir() and path.suffix != ".json" and recognise(path) is Kind.GGUF:
            from specc.frontend.sources.gguf.header import read_headers  # other commands need no `gguf`

            read_headers(path)


def is_gguf(path: Path) -> bool:
    return path.is_file() and read_head(path).startswith(b"GGUF")


def recognise(path: Path) -> Kind:
    head = read_head(path)
    # First, because the header length that opens the file can look like any other signature.
    if head[4:9] == b"\0\0\0\0{":
        return Kind.SAFETENSORS
    if head.startswith(b"PK"):
        return _recognise_zip(path)
    if head.startswith(b"GGUF"):
        return Kind.GGUF
    if head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        return Kind.TORCH_LEGACY if _TORCH_MAGIC in head else Kind.PICKLE
    if head.lstrip().startswith(b"{"):
        raise refusal(path, "is a JSON file, not a model", "name the model's folder")
    if head.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise refusal(path, "is a web page, not a model", "download the file that the page links to")
    if path.suffix == ".py":
        raise refusal(
            path,
            "is Python code, not a saved model",
            "pass its module to specc.compile in Python, or save that with torch.export.save",
        )
    raise refusal(path, "is not a PyTorch, safetensors or GGUF file", _ACCEPTED)


def _recognise_zip(path: Path) -> Kind:
    with refusing(path, "is truncated or damaged", FETCH_AGAIN), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    inner = {name.partition("/")[2] for name in names}
    if "archive_format" in inner or "serialized_exported_program.json" in names:
        return Kind.EXPORT_ARCHIVE
    if "constants.pkl" in inner:
        raise refusal(
            path,
            "is a TorchScript archive, which is not supported",
            "export the original module with torch.export.export and torch.export.save",
        )
    if "data.pkl" in inner:
        return Kind.TORCH_ZIP
    raise refusal(path, "is a zip file that PyTorch did not write", f"unpack it, or {_ACCEPTED}")
