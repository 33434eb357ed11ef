"""Builds a Hugging Face model from a config and tensors that must match it exactly."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from specc.frontend.sources.architecture import resolve_architecture
from specc.frontend.sources.messages import refusal, refusing, some_of
from specc.frontend.sources.quantized import refuse_quantized_tensors
from specc.ir.lazy import LazyTensor, lazy, read, simplified

# Buffers that older releases saved and that the model computes for itself.
_DERIVED = re.compile(
    r"\.(inv_freq|masked_bias|causal_mask|cos_cached|sin_cached)$|\.(attn|attention)\.bias$"
)
_SAME_MODEL = "check that config.json and the weights come from the same model"


def build_pretrained(
    config: dict[str, Any], tensors: dict[str, Tensor], name: str, model_class: Any = None
) -> Any:
    """No weight is copied: each is a view of `tensors`, or lazy if transformers stacks or casts it."""
    if model_class is None:
        model_class, parsed = resolve_architecture(config, name)
    else:
        parsed = model_class.config_class.from_dict(config)
    refuse_quantized_tensors(tensors, name)
    with refusing(name, f"cannot be loaded as a {model_class.__name__}", _SAME_MODEL):
        model, report = model_class.from_pretrained(
            None,
            config=parsed,
            state_dict={key: lazy(each) if each.ndim > 1 else each for key, each in tensors.items()},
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
        unused=_meaningful(report["unexpected_keys"], tensors),
        misshapen=report["mismatched_keys"],
        way_out=_SAME_MODEL,
    )
    _replace_lazy_tensors(model, simplified)
    return model.eval()


def _meaningful(unused: Iterable[str], tensors: dict[str, Tensor]) -> list[str]:
    """AutoGPTQ gives every layer a bias of zeros. transformers may have renamed all but a name's end."""

    @functools.cache
    def are_zeros(end: str) -> bool:
        same = [each for key, each in tensors.items() if key.endswith(end) and key.endswith(".bias")]
        return bool(same) and not any(each.any() for each in same)

    return [
        key for key in unused if not _DERIVED.search(key) and not are_zeros(".".join(key.split(".")[-2:]))
    ]


def read_weights(model: nn.Module) -> None:
    """Reads the lazy ones into memory, for a model that is to be changed, or run many times."""
    _replace_lazy_tensors(model, read)


def _replace_lazy_tensors(model: nn.Module, replacement: Callable[[Tensor], Tensor]) -> None:
    made: dict[int, Tensor] = {}  # so that tied weights stay tied
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, LazyTensor):
            if id(tensor) not in made:
                values, is_parameter = replacement(tensor.detach()), isinstance(tensor, nn.Parameter)
                made[id(tensor)] = nn.Parameter(values, tensor.requires_grad) if is_parameter else values
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, made[id(tensor)])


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
