"""Log-probabilities of a prompt's own tokens, read as prefill passes them.

A chunk's `watched` rows join the table of scored rows, so the program computes their logits and ranks them.
No sequence names them as its anchor or its drafts, so the rest of the round is that of any prefill.
"""

import math

import numpy as np

from specc.runtime.engine.blocks import Block
from specc.runtime.engine.request import TokenLogprobs
from specc.runtime.executors.memory import Memory


def ranked_tokens(block: Block) -> int:
    """How many of the best tokens the program lists for each scored row. -1 asks for no log-probabilities."""
    request = block.request
    own = -1 if request.top_logprobs is None else request.top_logprobs
    return max(own, request.prompt_top_logprobs or 0, 1) if block.watched else own


def read_prompt_logprobs(memory: Memory, block: Block, first_scored: int) -> list[TokenLogprobs]:
    """One for each watched row, stopping short of any whose logits are not finite."""
    entries, top, count = [], block.request.prompt_top_logprobs, ranked_tokens(block)
    for source, row in enumerate(block.watched, first_scored):
        token, ids = block.request.prompt[block.start + row + 1], memory.get("top_ids", source, count)
        _, *best = memory.get("logprobs", source, 1 + count)
        if not math.isfinite(best[0]):
            break
        # The best token's log-probability carries the softmax's sum. Rounded as the kernels round.
        behind = np.float32(
            memory.element("logits", source, token) - memory.element("logits", source, ids[0])
        )
        if math.isnan(logprob := float(behind + np.float32(best[0]))):
            break
        entries.append(TokenLogprobs(token, logprob, list(zip(ids, best, strict=True))[:top]))
    return entries
