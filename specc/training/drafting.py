"""What each kind would draft from many anchors, if all its earlier drafts were the text's own tokens.

These call the methods that `absorb` and `propose` hand to the compiler.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from specc.drafters.dflash import DFlash
from specc.drafters.dspark import DSpark
from specc.drafters.eagle3 import Eagle3
from specc.drafters.peagle import PEagle
from specc.training.lookback import Lookback


@dataclass(frozen=True)
class TrainingDrafts:
    logits: Tensor  # [B, A, K, columns]
    confidences: Tensor | None = None  # [B, A, K]
    firsts: Tensor | None = None  # the first draft's logits at `every` anchor, which EAGLE gets for nothing


@dataclass(frozen=True)
class Texts:
    tokens: Tensor  # [B, T]
    taps: tuple[Tensor, ...]  # each [B, T, hidden]
    anchors: Tensor  # [B, A]
    embedding: Tensor  # the target's, for a drafter that borrows them
    head: Tensor
    columns: Tensor | None = None  # of the logits, if only some are wanted
    every: Tensor | None = None  # more anchors, as places in the flattened texts

    def tokens_from(self, first: int, count: int) -> Tensor:
        """`[B, A, count]`, starting `first` positions after each anchor."""
        positions = self.anchors[..., None] + torch.arange(first, first + count, device=self.anchors.device)
        return self.tokens.gather(1, positions.flatten(1).clamp(max=self.tokens.shape[1] - 1)).view_as(
            positions
        )

    @property
    def positions(self) -> Tensor:
        return torch.arange(self.tokens.shape[1], device=self.tokens.device)[None]


def draft(drafter: DFlash | Eagle3, texts: Texts) -> TrainingDrafts:
    lookback = Lookback(texts.anchors, texts.tokens.shape[1])
    table = texts.embedding if drafter.embed_tokens is None else drafter.embed_tokens.weight

    def embed(tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, table).float()

    rows = drafter.lm_head.weight.float() if drafter.lm_head else texts.head
    rows = rows if texts.columns is None else rows[texts.columns]

    def head(states: Tensor) -> Tensor:
        return functional.linear(states.to(rows.dtype), rows)

    with lookback.serving(drafter):
        if isinstance(drafter, Eagle3):
            features = drafter.features(None, *texts.taps).float()
            outputs = drafter.decode(texts.positions, embed(texts.tokens.roll(-1, 1)), features)
            firsts = (
                None if texts.every is None else head(drafter.norm(outputs.flatten(0, 1)[texts.every - 1]))
            )
            return TrainingDrafts(head(_eagle(drafter, texts, outputs, lookback, embed)), firsts=firsts)
        block = _block(drafter, texts, lookback, embed)
    logits = head(block[:, :, drafter.idle_slots :])
    return (
        _corrected(drafter, texts, block, logits) if isinstance(drafter, DSpark) else TrainingDrafts(logits)
    )


def _block(drafter: DFlash, texts: Texts, lookback: Lookback, embed: Callable[[Tensor], Tensor]) -> Tensor:
    entries = [
        each.unflatten(-1, (drafter.sizes.kv_heads, -1))
        for each in drafter.context(texts.positions, *texts.taps)
    ]
    for layer in range(len(drafter.layers)):
        lookback.remember(layer, entries[2 * layer], entries[2 * layer + 1])
    size = drafter.block.size
    tokens = functional.pad(texts.tokens_from(0, 1), (0, size - 1), value=drafter.block.mask_token)
    return drafter.denoise(lookback.next_rows(0, size), embed(tokens.flatten(1))).unflatten(1, (-1, size))


def _corrected(drafter: DSpark, texts: Texts, block: Tensor, logits: Tensor) -> TrainingDrafts:
    states, count = block[:, :, drafter.idle_slots :], logits.shape[2]
    before = texts.tokens_from(0, count)
    if not drafter.is_recurrent:
        logits, *confidences = drafter.correct(None, before, states, logits)
    else:
        memory = drafter.first_memory(None, before[:, :, 0], block[:, :, 0]) if drafter.idle_slots else None
        steps = []
        for inputs in zip(before.unbind(2), states.unbind(2), logits.unbind(2), strict=True):
            corrected, memory, *confidence = drafter.correct(None, *inputs, memory)
            steps.append((corrected, *confidence))
        logits, *confidences = (torch.stack(parts, 2) for parts in zip(*steps, strict=True))
    return TrainingDrafts(logits, confidences[0][..., 0].float() if confidences else None)


def _eagle(
    drafter: Eagle3, texts: Texts, outputs: Tensor, lookback: Lookback, embed: Callable[[Tensor], Tensor]
) -> Tensor:
    """The normed state of each draft. The row before the anchor holds the anchor, and makes the first."""
    count = drafter.draft_counts()[0]
    output = outputs.gather(1, (texts.anchors - 1)[..., None].expand(-1, -1, outputs.shape[-1]))
    normed = [drafter.norm(output)]
    if isinstance(drafter, PEagle) and count > 1:
        positions = lookback.next_rows(0, count - 1)
        embeddings = embed(torch.full_like(positions, drafter.mask_token))
        masked = drafter.decode(positions, embeddings, drafter.mask_state().float().expand_as(embeddings))
        return torch.cat([normed[0][:, :, None], drafter.norm(masked).unflatten(1, (-1, count - 1))], 2)
    for step, tokens in enumerate(texts.tokens_from(1, count - 1).unbind(2)):
        state = normed[-1] if drafter.options.feeds_back_normed else output
        output = drafter.decode(lookback.next_rows(step, 1), embed(tokens), state)
        normed.append(drafter.norm(output))
    return torch.stack(normed, 2)
