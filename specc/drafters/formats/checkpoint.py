"""Fills a drafter with a checkpoint's tensors, which must fit exactly."""

import re
from pathlib import Path

import torch
from torch import Tensor

from specc.drafters.formats.config import Config
from specc.drafters.formats.recognise import Reader, skeleton
from specc.drafters.protocol import Drafter
from specc.frontend.sources.files import FETCH_AGAIN, is_present
from specc.frontend.sources.layout import MASK_EMBEDDING
from specc.frontend.sources.messages import refusal
from specc.frontend.sources.pretrained import check_tensors_fit
from specc.frontend.sources.quantized import join_quantized, refuse_quantized_tensors
from specc.frontend.sources.saved import read_saved
from specc.frontend.sources.tensors import read_tensor_file, read_tensors

_RESPELLINGS = (
    (r"^(model|logit_head)\.", ""),
    (r"^midlayer\.", "layers.0."),
    (r"_codebook\.weight$", "_codebook"),
)
_WAY_OUT = "it may be a variant that is not supported, or its config may be another model's"


def load(reader: Reader, config: Config, path: Path) -> Drafter:
    """`path` is its folder, or its file of weights."""
    folder, subject = path if path.is_dir() else path.parent, f"the drafter {config.name}"
    is_folder = path.is_dir() or path.suffix == ".json"
    stored = read_tensors(folder) if is_folder else read_tensor_file(path)
    tensors = _respelled(join_quantized(stored, folder, subject))
    tensors.pop("t2d", None)  # it says which tokens `d2t` reaches, and nothing more
    for key in [key for key in tensors if key.endswith("_version")]:  # DSpine's, of its own arithmetic
        if tensors.pop(key).flatten().tolist() != [1]:
            raise config.unsupported(f"another {key} than 1")
    if is_present(folder / MASK_EMBEDDING):
        tensors["mask_embedding"] = _read_mask_embedding(folder / MASK_EMBEDDING)
    return filled(reader, config, tensors)


def filled(reader: Reader, config: Config, tensors: dict[str, Tensor]) -> Drafter:
    subject = f"the drafter {config.name}"
    refuse_quantized_tensors({key: value for key, value in tensors.items() if key != "d2t"}, config.name)
    drafter = skeleton(reader, config, tensors)
    wanted = drafter.state_dict()
    shapes = ((key, tensors[key].shape, wanted[key].shape) for key in wanted if key in tensors)
    check_tensors_fit(
        subject,
        missing=wanted.keys() - tensors.keys(),
        unused=tensors.keys() - wanted.keys(),
        misshapen=[each for each in shapes if each[1] != each[2]],
        way_out=_WAY_OUT,
    )
    if odd := [key for key in wanted if tensors[key].is_floating_point() != wanted[key].is_floating_point()]:
        raise refusal(subject, f"stores {odd[0]} as {tensors[odd[0]].dtype}", _WAY_OUT)
    if "d2t" in tensors:
        ids = torch.arange(len(tensors["d2t"])) + tensors["d2t"]
        if ids.min() < 0 or ids.max() >= (drafter.target_vocabulary or 0) or len(ids.unique()) < len(ids):
            raise refusal(subject, "has a d2t whose offsets do not lead to distinct tokens", _WAY_OUT)
    drafter.load_state_dict(tensors, assign=True)
    return drafter


def _read_mask_embedding(path: Path) -> Tensor:
    saved = read_saved(path, way_out="save the embedding alone")
    embedding = saved.get("embedding") if isinstance(saved, dict) else saved
    if not isinstance(embedding, Tensor):
        raise refusal(path, "holds no embedding", FETCH_AGAIN)
    return embedding.flatten()


def _respelled(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A tensor that is there under both spellings keeps both, and is then refused as unused."""
    for pattern, replacement in _RESPELLINGS:
        names = {key: re.sub(pattern, replacement, key) for key in tensors}
        tensors = {key if names[key] in tensors else names[key]: value for key, value in tensors.items()}
    return tensors
