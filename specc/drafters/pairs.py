"""Serial drafting over pairs of a hidden state and the token after it, as EAGLE and MTP heads do."""

from collections.abc import Callable

from torch.fx import Node

from specc.drafters.stage import Stage


def draft_from_pairs(
    stage: Stage,
    drafts: int,
    accepted: Node,
    states: Node,
    decode: Callable[[Node, Node, Node], Node],
    draft: Callable[[Node, Node], Node],
) -> None:
    """Absorbing the `accepted` rows and the first draft are one pass.

    `decode(rows, tokens, states)` runs the drafter's layers. `draft(rows, outputs)` drafts a step from what
    they gave, and returns what the next step takes for the target's states.
    """
    outputs, rows = decode(accepted, stage.tokens(accepted, 1), states), stage.step()
    guesses = draft(rows, stage.at(outputs, accepted, rows, -1))
    for _ in range(drafts - 1):
        last, rows = rows, stage.step()
        pairs = stage.shifted(rows, -1)
        guesses = draft(rows, decode(pairs, stage.tokens(rows), stage.at(guesses, last, pairs)))
