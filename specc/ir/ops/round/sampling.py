"""The one rule that turns logits into a token, for the target and for drafters."""

import math

import torch
from torch import Tensor

from specc.ir.op import op
from specc.ir.ops.model.cache import branch_tokens
from specc.ir.ops.round.noise import gumbel
from specc.ir.types import Type
from specc.runtime.artifact.tables import (
    CANDIDATES,
    MAX_TOP_LOGPROBS,
    NO_TOKEN,
    Row,
    Sampling,
    Scored,
    SequenceField,
)

LEAST_PROBABILITY = 1e-4  # of a candidate after the first


def pick_type(logits: Type, *tables: Type | int | None) -> tuple[Type, Type]:
    width = 1 if tables[-1] else CANDIDATES
    return logits.integers(width), logits.floats(width)


@op(pick_type)
def pick(
    logits: Tensor,
    rows: Tensor,
    history: Tensor,
    page_table: Tensor,
    sequences: Tensor,
    sampling: Tensor,
    bias_ids: Tensor,
    bias_values: Tensor,
    end_ids: Tensor,
    scored: Tensor | None,
    masks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`argmax(logits / T + noise)` after bias, penalties, masks and truncation; ties go to the lower id.

    The target passes `scored` and `masks`, and gets `NO_TOKEN` where a logit is NaN or the largest is
    infinite. A drafter passes neither, and has logits for every row. It also gets the softmax of the noisy
    scores at its pick, and for a tree the next best tokens and theirs.
    """
    count, vocabulary = logits.shape
    width = CANDIDATES if scored is None else 1
    tokens, confidences = torch.zeros(count, width, dtype=torch.int32), torch.zeros(count, width)
    for i in range(count):
        if scored is not None and not logits[i].max().isfinite():
            tokens[i, 0] = NO_TOKEN
            continue
        row = i if scored is None else int(scored[i, Scored.ROW])
        sequence, chosen = int(rows[row, Row.SEQUENCE]), int(rows[row, Row.POSITION]) + 1
        fields, options = sequences[sequence].tolist(), sampling[sequence].tolist()
        scores = logits[i].clone()
        for j, token in enumerate(bias_ids[sequence, : fields[SequenceField.BIAS_COUNT]].tolist()):
            scores[token : token + 1] += bias_values[sequence, j]
        earlier = branch_tokens(history, rows, page_table, row)
        scores = _penalised(scores, earlier, fields[SequenceField.PROMPT_LENGTH], options)
        if chosen < fields[SequenceField.MIN_LENGTH]:
            for token in end_ids[sequence, : fields[SequenceField.END_COUNT]].tolist():
                scores[token : token + 1] = -math.inf
        if scored is not None and masks is not None and scored[i, Scored.MASKED]:
            allowed = (masks[i, :, None] >> torch.arange(32)).flatten()[:vocabulary] & 1
            scores[allowed == 0] = -math.inf
        if options[Sampling.TEMPERATURE] > 0:
            scores = (scores - scores.max()) / options[Sampling.TEMPERATURE]
            scores = _truncated(scores, fields[SequenceField.TOP_K], options)
            seed_low, seed_high, choice = fields[SequenceField.SEED_LOW : SequenceField.CHOICE + 1]
            scores += torch.from_numpy(gumbel(seed_low, seed_high, choice, chosen, vocabulary))
        tokens[i, 0] = scores.argmax()
        if scored is None:
            probabilities = scores.softmax(0).nan_to_num(0.0)
            confidences[i, 0] = probabilities[int(tokens[i, 0])]
            rivals: Tensor | list[Tensor] = (
                scores.argsort(descending=True, stable=True)[1:width]
                if fields[SequenceField.TREE_SIZE]
                else []
            )
            for rank, token in enumerate(rivals, 1):
                if probabilities[token] > LEAST_PROBABILITY:
                    tokens[i, rank], confidences[i, rank] = token, probabilities[token]
    return tokens, confidences


def _penalised(scores: Tensor, earlier: Tensor, prompt_length: int, options: list[float]) -> Tensor:
    """The repetition penalty sees the prompt too; the other two see only generated tokens."""
    seen, generated = (
        torch.bincount(tokens, minlength=len(scores))[: len(scores)]
        for tokens in (earlier, earlier[prompt_length:])
    )
    repetition = options[Sampling.REPETITION_PENALTY]
    scores = torch.where(seen > 0, torch.where(scores < 0, scores * repetition, scores / repetition), scores)
    scores = scores - generated * options[Sampling.FREQUENCY_PENALTY]
    return scores - (generated > 0) * options[Sampling.PRESENCE_PENALTY]


def _truncated(scores: Tensor, top_k: int, options: list[float]) -> Tensor:
    """Top-k, then top-p of what is left, then min-p. The best token always stays."""
    ranked, order = scores.sort(descending=True, stable=True)
    if top_k:
        ranked[top_k:] = -math.inf
    if options[Sampling.TOP_P] < 1:
        probabilities = ranked.double().softmax(0)
        ranked[1:][probabilities.cumsum(0)[:-1] >= options[Sampling.TOP_P]] = -math.inf
    ranked[ranked.exp() < options[Sampling.MIN_P]] = -math.inf
    return scores.scatter(0, order, ranked)


@op(lambda logits, *_: (logits.floats(1 + MAX_TOP_LOGPROBS), logits.integers(MAX_TOP_LOGPROBS)))
def logprobs(
    logits: Tensor, picks: Tensor, scored: Tensor, rows: Tensor, sequences: Tensor
) -> tuple[Tensor, Tensor]:
    """For sequences that ask: the pick's log-probability, then the best tokens', and those tokens."""
    values = torch.zeros(len(logits), 1 + MAX_TOP_LOGPROBS)
    ids = torch.zeros(len(logits), MAX_TOP_LOGPROBS, dtype=torch.int32)
    for i, row in enumerate(scored[:, Scored.ROW].tolist()):
        wanted = min(
            int(sequences[int(rows[row, Row.SEQUENCE]), SequenceField.TOP_LOGPROBS]), logits.shape[1]
        )
        if wanted >= 0:
            best = logits[i].argsort(descending=True, stable=True)[:wanted]
            ids[i, :wanted] = best
            values[i, : 1 + wanted] = logits[i].log_softmax(0)[torch.cat([picks[i].long(), best])]
    return values, ids
