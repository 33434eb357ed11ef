"""The losses. Tensors are `[B, A, K, ...]`: texts, anchors, and the drafts from each."""

import torch
from torch import Tensor
from torch.nn import functional

_DECAY = 4.0  # drafts over which the weight falls by e, as in DFlash and DSpark
_LEAST_CHANCE = 0.1  # so that late drafts are trained before the early ones are good
_HARD_SHARES = {"kl": 0.0, "ce": 1.0, "mixed": 0.5, "tv": 0.0}


def labels(logits: Tensor, loss: str, shifts: Tensor | None = None) -> Tensor:
    """The distribution to learn: the target's, its greedy pick, or a blend."""
    hard = _HARD_SHARES[loss]
    blend = (logits if shifts is None else logits + shifts).softmax(-1).mul_(1 - hard)
    return blend.scatter_add_(-1, logits.argmax(-1, keepdim=True), blend.new_full((len(blend), 1), hard))


def log_chances(logits: Tensor, shifts: Tensor | None) -> Tensor:
    return (logits if shifts is None else logits + shifts).log_softmax(-1, torch.float32)


def distances(log_chances: Tensor, wanted: Tensor, loss: str) -> Tensor:
    cross_entropy = -(log_chances * wanted).sum(-1)
    if loss != "tv":
        return cross_entropy
    return 0.1 * cross_entropy + 0.9 * (log_chances.exp() - wanted).abs().sum(-1)


def position_weights(is_right: Tensor, is_judged: Tensor, rule: str) -> Tensor:
    """They add up to 1. With `survival`, a draft counts for the tokens that its being right would earn.

    So a late draft learns what follows if the earlier ones are right, which is the only case that counts.
    """
    if rule == "decay":
        weights = torch.exp(-torch.arange(is_right.shape[-1], device=is_right.device) / _DECAY) * is_judged
    else:
        chances = torch.where(is_right, 1.0, _LEAST_CHANCE)
        weights = (chances * is_judged).cumprod(-1).flip(-1).cumsum(-1).flip(-1) / chances
    return weights / weights.sum()


def confidence_loss(confidences: Tensor, is_right: Tensor, is_reached: Tensor) -> Tensor:
    """A confidence is the chance of a draft given that those before it were accepted."""
    errors = functional.binary_cross_entropy(
        confidences.clamp(1e-4, 1 - 1e-4), is_right.float(), reduction="none"
    )
    return (errors * is_reached).sum() / is_reached.sum()
