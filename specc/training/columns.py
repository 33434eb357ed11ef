"""A few thousand tokens that stand for a large vocabulary in one step's softmax.

The head is frozen, so a token that is left out of a step keeps its place among the others.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

COMMON, DRAWN = 1536, 1024
WORTH_SAMPLING = 8192  # tokens in a head


class CorpusColumns(NamedTuple):
    numbers: Tensor  # among the head's, in order
    shifts: Tensor  # of their logits: a drawn token counts for all those that were not drawn


def sample(popularity: Tensor, ids: Tensor, needed: Tensor, seed: int) -> CorpusColumns:
    """The commonest columns, those whose `ids` are `needed`, and a random few of the rest."""
    is_kept = torch.isin(ids, needed).index_fill_(0, popularity.topk(COMMON).indices, True)
    rest = (~is_kept).nonzero()[:, 0]
    drawn = rest[torch.randperm(len(rest), generator=torch.Generator().manual_seed(seed))[:DRAWN]]
    shifts = torch.zeros(len(ids)).index_fill_(0, drawn, math.log(max(len(rest) / DRAWN, 1)))
    numbers = is_kept.index_fill_(0, drawn, True).nonzero()[:, 0]
    return CorpusColumns(numbers, shifts[numbers])
