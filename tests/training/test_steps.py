"""The weights of a step's drafts, and its update."""

import torch

from specc.training import objective
from specc.training.optimizer import _WideMuon


def test_a_draft_counts_for_the_tokens_that_it_would_earn():
    is_right = torch.tensor([[True, True, True], [True, False, True], [True, True, True]])
    is_judged = torch.tensor([[True] * 3, [True] * 3, [True, False, False]])
    earned = torch.tensor([[3, 2, 1], [1.2, 2, 0.1], [1, 0, 0]])
    weights = objective.position_weights(is_right, is_judged, "survival")
    torch.testing.assert_close(weights, earned / earned.sum())
    decay = objective.position_weights(is_right, is_judged, "decay")
    torch.testing.assert_close(
        decay / decay[0, 0], torch.tensor([1, 0.7788, 0.6065]) * is_judged, atol=1e-4, rtol=0
    )


def test_muon_in_float32_takes_torch_s_steps():
    generator, moved = torch.Generator().manual_seed(0), []
    gradients = [
        [torch.randn(shape, generator=generator) for shape in ((24, 40), (40, 16))] for _ in range(3)
    ]
    for kind in (_WideMuon, torch.optim.Muon):
        matrices = [torch.nn.Parameter(torch.ones_like(each)) for each in gradients[0]]
        optimizer = kind(matrices, lr=1.0, weight_decay=0.05, adjust_lr_fn="match_rms_adamw")
        for step in gradients:
            for matrix, gradient in zip(matrices, step, strict=True):
                matrix.grad = gradient.clone()
            optimizer.step()
        moved.append(matrices)
    torch.testing.assert_close(*moved, atol=0.04, rtol=0)
