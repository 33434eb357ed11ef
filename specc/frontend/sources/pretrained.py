"""Builds a Hugging Face model from a config and tensors that must match it exactly."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from specc.frontend.sources.architecture import resolve_architecture
from specc.frontend.sources.messages import refusal, refusing, some_of
from specc.frontend.sources.quantized import refuse_quantized_tensors

# Buffers that older releases saved and that the model computes for itself.
_DERIVED = re.compile(
    r"\.(inv_freq|masked_bias|causal_mask|cos_cached|sin_cached)$|\.(attn|attention)\.bias$"
)
_SAME_MODEL = "check that config.json and the weights come from the same model"


def build_pretrained(config: dict[str, Any], tensors: dict[str, Tensor], name: str) -> Any:
    """The parameters share memory with `tensors`, so there is one copy of the weights."""
    model_class, parsed = resolve_architecture(config, name)
    refuse_quantized_tensors(tensors, name)
    with refusing(name, f"cannot be loaded as a {model_class.__name__}", _SAME_MODEL):
        model, report = model_class.from_pretrained(
            None,
            config=parsed,
            state_dict=tensors,
            dtype=_main_dtype(tensors),
            attn_implementation="sdpa" if model_class._supports_sdpa else "eager",
            use_kernels=False,
            # A mismatch then comes back in the report, with its name.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    check_tensors_fit(
        name,
        missing=report["missing_keys"],
        unused=[key for key in report["unexpected_keys"] if not _DERIVED.search(key)],
        misshapen=report["mismatched_keys"],
        way_out=_SAME_MODEL,
    )
    return model.eval()


def check_tensors_fit(
    name: str,
    *,
    missing: Iterable[str],
    unused: Iterable[str],
    misshapen: Iterable[tuple[str, Sequence[int], Sequence[int]]] = (),
    way_out: str,
) -> None:
    shapes = [f"{key} ({list(found)}, expected {list(wanted)})" for key, found, wanted in misshapen]
    faults = {"lacks": list(missing), "has the wrong shape for": shapes, "has no use for": list(unused)}
    if found_faults := [f"{fault} {some_of(keys)}" for fault, keys in faults.items() if keys]:
        raise refusal(name, ", and ".join(found_faults), way_out)


def _main_dtype(tensors: dict[str, Tensor]) -> torch.dtype:
    """The dtype of most weights. The config's is often stale, and following it could round them."""
    elements: Counter[torch.dtype] = Counter()
    for key, tensor in tensors.items():
        if tensor.is_floating_point() and not _DERIVED.search(key):
            elements[tensor.dtype] += tensor.numel()
    return max(elements, key=elements.__getitem__, default=torch.float32)
