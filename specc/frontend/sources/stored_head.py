"""Sets a checkpoint's multi-token prediction (MTP) head apart from the model that it drafts for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_UNDER_ITS_OWN_NAME = re.compile(r"(^|\.)mtp[._]")
_AS_A_FURTHER_LAYER = re.compile(r"(.*\blayers\.\d+\.)eh_proj\.")
_COUNT_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")


@dataclass(frozen=True, repr=False)
class StoredHead:
    tensors: Mapping[str, Tensor]  # empty if the config declares a head that the files lack
    target_names: tuple[str, ...]  # of the checkpoint's other tensors


def split_head(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], StoredHead | None]:
    """The model's own tensors, and its head if one is stored or declared."""
    layers = tuple(match[1] for name in tensors if (match := _AS_A_FURTHER_LAYER.match(name)))
    head = {
        name: each
        for name, each in tensors.items()
        if name.startswith(layers) or _UNDER_ITS_OWN_NAME.search(name)
    }
    rest = {name: each for name, each in tensors.items() if name not in head}
    return rest, StoredHead(head, tuple(rest)) if head or declares_head(config) else None


def declares_head(config: Mapping[str, Any]) -> bool:
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, Mapping))
    return any(part.get(key) for part in parts for key in _COUNT_KEYS)
