"""How far a precision moves the model's predictions, on the answers that the most precise one gives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specc.tools.compare.trials import Trial
from specc.tools.compare.variants import Loaded, Variant

_MOST_TOKENS = 256  # of an answer, since its logits are held in memory


def kl_divergences(trial: Trial) -> dict[Variant, dict[str, Any]]:
    """For each plain variant whose precision is not that of the one with the largest weights."""
    plains = [each for each in trial.variants if each.plain is None]
    exact = max(plains, key=lambda each: each.program.model.artifact.metadata.memory.weights)
    rounded = [each for each in plains if each.program.options.weights != exact.program.options.weights]
    if not rounded:
        return {}
    answers = zip(trial.prompts, trial.records[exact].results, strict=True)
    rows: dict[Variant, list[Tensor]] = {each: [] for each in rounded}
    for prompt, answer in {tuple(prompt): result.token_ids for prompt, result in answers}.items():
        expected = _predictions(exact.program, prompt, answer)
        for each in rounded:
            rows[each].append(compared(expected, _predictions(each.program, prompt, answer)))
    figures = {}
    for variant, parts in rows.items():
        nats, same = (whole := torch.cat(parts)).mean(0).tolist()
        figures[variant] = {"from": exact.name, "nats": nats, "same_top_token": same, "tokens": len(whole)}
    return figures


def compared(expected: Tensor, found: Tensor) -> Tensor:
    """For each row of logits: KL(expected || found), and whether the two have the same likeliest token."""
    p, q = (each.double().log_softmax(1) for each in (expected, found))
    nats = torch.where(p.exp() > 0, p.exp() * (p - q), 0.0).sum(1)
    return torch.stack([nats, (p.argmax(1) == q.argmax(1)).double()], 1)


def _predictions(program: Loaded, prompt: Sequence[int], answer: Sequence[int]) -> Tensor:
    """The logits from which each token of the answer would be picked."""
    program.meter.answer_start, program.meter.answer_logits = len(prompt), []
    program.model.score([*prompt, *answer[:_MOST_TOKENS]][: program.options.context - 1])
    return torch.cat(list(map(torch.from_numpy, program.meter.answer_logits)))
