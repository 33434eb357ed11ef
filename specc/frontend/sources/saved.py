"""Reads whatever object a safetensors, `torch.save` or pickle file holds."""

import pickle
import re
from pathlib import Path

import torch

from specc.frontend.sources.files import FETCH_AGAIN
from specc.frontend.sources.kinds import Kind, recognise
from specc.frontend.sources.mapped import map_safetensors
from specc.frontend.sources.messages import TRUST_CODE, refusal, refusing
from specc.runtime.errors import SpeccError


def read_saved(path: Path, *, trust_code: bool = False, way_out: str = TRUST_CODE) -> object:
    """Tensors are memory-mapped where the format allows. `way_out` is offered if the file holds code."""
    kind = recognise(path)
    if kind in (Kind.EXPORT_ARCHIVE, Kind.GGUF):
        what = "a GGUF file" if kind is Kind.GGUF else "a torch.export archive"
        raise refusal(path, f"is {what}, not a state dict", "name that file as the model")
    with refusing(path, "is truncated or damaged", FETCH_AGAIN):
        if kind is Kind.SAFETENSORS:
            return map_safetensors(path)
        if trust_code:
            return _unpickle(path, kind)
        if kind is Kind.PICKLE:
            raise _holds_code(path, None, way_out)
        try:
            return _torch_load(path, kind, weights_only=True)
        except pickle.UnpicklingError as error:
            if found := re.search(r"GLOBAL (\S+)|Unsupported operand", str(error)):
                raise _holds_code(path, found[1], way_out) from error
            raise refusal(path, "is damaged, or holds more than tensors", FETCH_AGAIN) from error


def _torch_load(path: Path, kind: Kind, *, weights_only: bool) -> object:
    # torch.load goes by this one suffix rather than by content.
    if kind is Kind.TORCH_ZIP and path.suffix != ".safetensors":
        return torch.load(path, map_location="cpu", weights_only=weights_only, mmap=True)
    with path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=weights_only)


def _unpickle(path: Path, kind: Kind) -> object:
    try:
        if kind is not Kind.PICKLE:
            return _torch_load(path, kind, weights_only=False)
        with path.open("rb") as file:
            return pickle.load(file)
    except (ImportError, AttributeError) as error:
        raise refusal(
            path,
            f"needs Python code that cannot be imported ({error})",
            "put the model's module on PYTHONPATH, or save the model with torch.export.save",
        ) from error


def _holds_code(path: Path, example: str | None, way_out: str) -> SpeccError:
    named = f" ({example})" if example else ""
    return refusal(path, f"holds pickled Python objects{named}, and loading them runs code", way_out)
