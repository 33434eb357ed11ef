"""Reads a checkpoint's tensors by name."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from specc.frontend.sources.files import FETCH_AGAIN, read_shard_index
from specc.frontend.sources.layout import INDEX_SUFFIX, choose_weights
from specc.frontend.sources.messages import refusal, refusing, some_of
from specc.frontend.sources.saved import read_saved

_NESTING_KEYS = ("state_dict", "model_state_dict", "model", "module")


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """A folder's weights, safetensors or .bin, sharded or not. Runs no code from them."""
    entry = find_weights(folder)
    if not entry.name.endswith(INDEX_SUFFIX):
        return read_tensor_file(entry)
    shard_of = read_shard_index(entry)
    tensors: dict[str, Tensor] = {}
    for shard in sorted(set(shard_of.values())):
        found = read_tensor_file(folder / shard)
        if repeated := found.keys() & tensors.keys():
            raise refusal(folder / shard, f"repeats {some_of(repeated)} from another shard", FETCH_AGAIN)
        tensors |= found
    return tensors


def list_folder(folder: Path) -> list[str]:
    with refusing(folder, "cannot be listed", "name a readable model folder"):
        return [path.name for path in folder.iterdir()]


def find_weights(folder: Path) -> Path:
    return folder / choose_weights(list_folder(folder), folder)


def read_tensor_file(path: Path) -> dict[str, Tensor]:
    return as_state_dict(read_saved(path, way_out="save the weights alone, as safetensors"), path)


def as_state_dict(saved: object, path: Path) -> dict[str, Tensor]:
    """The state dict in a saved object, freed of what training loops and wrappers put around it."""
    for _ in _NESTING_KEYS:
        if isinstance(saved, Mapping):
            saved = next((saved[key] for key in _NESTING_KEYS if isinstance(saved.get(key), Mapping)), saved)
    entries = saved.items() if isinstance(saved, Mapping) else ()
    tensors = {name: value for name, value in entries if isinstance(name, str) and isinstance(value, Tensor)}
    if not tensors:
        raise refusal(
            path,
            f"holds a {type(saved).__name__} with no named tensors, not a state dict",
            "save model.state_dict(), or use torch.export.save",
        )
    if empty := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise refusal(
            path, f"has no data for {some_of(empty)}", "save a model that is not on the meta device"
        )
    # torch.compile may wrap any submodule; DataParallel wraps the whole.
    tensors = {name.replace("_orig_mod.", ""): tensor for name, tensor in tensors.items()}
    while all(name.startswith("module.") for name in tensors):
        tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    return tensors
