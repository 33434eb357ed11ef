"""The target's own modules, for a drafter that shares some of them."""

from typing import Any

from torch import nn

from specc.frontend.sources.messages import refusal
from specc.frontend.sources.modules import Logits, pretrained_inside
from specc.frontend.sources.source import Source


def transformers_model(target: Source, drafter: str) -> Any:
    """Its base model ends in a module called `norm`."""
    model = pretrained_inside(target.model.model) if isinstance(target.model, Logits) else None
    if model is None or not isinstance(getattr(model.base_model, "norm", None), nn.Module):
        raise refusal(
            target.name,
            f"is not a transformers model with a final `norm`, which {drafter} shares",
            "choose another drafter, such as --draft ngram",
        )
    return model
