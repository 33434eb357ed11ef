"""Muon for the layers' matrices, and AdamW for the rest."""

from typing import Any

import torch
from torch import nn

_WARM_UP_STEPS = 30
_DECAY_SHARE = 0.6  # of the budget, over which the rate falls to nothing
_WEIGHT_DECAY = 0.05


class _WideMuon(torch.optim.Muon):
    """The same steps in float32. Torch's always multiplies in bfloat16, which crawls where it is emulated."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        (a, b, c), rate, momentum = group["ns_coefficients"], group["lr"], group["momentum"]
        for matrix in (each for each in group["params"] if each.grad is not None):
            average = self.state[matrix].setdefault("momentum_buffer", torch.zeros_like(matrix))
            update = matrix.grad.lerp(average.lerp_(matrix.grad, 1 - momentum), momentum)
            is_tall = update.shape[0] > update.shape[1]
            wide = (update.T if is_tall else update) / update.norm().clamp(min=group["eps"])
            for _ in range(group["ns_steps"]):
                gram = wide @ wide.T
                wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
            matrix.mul_(1 - rate * group["weight_decay"])
            matrix.sub_(wide.T if is_tall else wide, alpha=0.2 * rate * max(matrix.shape) ** 0.5)


class Optimizer:
    def __init__(self, drafter: nn.Module, kind: str, rate: float, has_bfloat16: bool) -> None:
        named = {name: each for name, each in drafter.named_parameters() if each.requires_grad}
        is_matrix = {
            name: each.ndim == 2 and name.startswith(("layers", "fc")) for name, each in named.items()
        }
        matrices, rest = (
            [named[name] for name in named if is_matrix[name] == wanted] for wanted in (True, False)
        )
        self._parameters, self._rate = list(named.values()), rate
        adamw: dict[str, Any] = {"betas": (0.9, 0.98), "fused": True}
        self._parts = [
            (torch.optim.Muon if has_bfloat16 else _WideMuon)(
                matrices, weight_decay=_WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"
            )
            if kind == "muon"
            else torch.optim.AdamW(matrices, weight_decay=_WEIGHT_DECAY, **adamw),
            torch.optim.AdamW(rest, weight_decay=0.0, **adamw),
        ]

    def step(self, number: int, spent: float) -> None:
        """`spent` is the share of the budget that is gone, so that any budget ends on a settled drafter."""
        rate = self._rate * min((number + 1) / _WARM_UP_STEPS, (1 - spent) / _DECAY_SHARE, 1.0)
        nn.utils.clip_grad_norm_(self._parameters, 1.0)
        for part in self._parts:
            part.param_groups[0]["lr"] = rate
            part.step()
            part.zero_grad()

    def state_dict(self) -> list[dict[str, Any]]:
        return [part.state_dict() for part in self._parts]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for part, state in zip(self._parts, states, strict=True):
            part.load_state_dict(state)
