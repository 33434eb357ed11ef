"""From logits to a token. References: ops.sampling.

Why     for a plainly greedy row, the head stores only the best of each tile, and the logits
        only if it teaches the draft table
"""

import triton
import triton.language as tl

from specc.codegen.plan.layout import PANEL, round_up
from specc.codegen.triton.kernels import scores
from specc.codegen.triton.kernels.common import (
    HIDDEN,
    POSITION,
    SEQUENCE,
    branch_tokens,
    field,
    nan_as_infinity,
)
from specc.codegen.triton.kernels.rowwise import largest
from specc.ir.ops.round.sampling import LEAST_PROBABILITY
from specc.runtime.artifact import tables
from specc.runtime.artifact.tables import Sampling, SequenceField

_FIELDS, _OPTIONS = tl.constexpr(len(SequenceField)), tl.constexpr(round_up(len(Sampling), PANEL))
_BIASES, _ENDS = tl.constexpr(tables.MAX_BIASED_TOKENS), tl.constexpr(tables.MAX_END_IDS)
_PROMPT_LENGTH, _MIN_LENGTH = (
    tl.constexpr(SequenceField.PROMPT_LENGTH.value),
    tl.constexpr(SequenceField.MIN_LENGTH.value),
)
_END_COUNT, _BIAS_COUNT = (
    tl.constexpr(SequenceField.END_COUNT.value),
    tl.constexpr(SequenceField.BIAS_COUNT.value),
)
_SEED, _TOP_K = tl.constexpr(SequenceField.SEED_LOW.value), tl.constexpr(SequenceField.TOP_K.value)
_TOP_LOGPROBS, _TREE_SIZE = (
    tl.constexpr(SequenceField.TOP_LOGPROBS.value),
    tl.constexpr(SequenceField.TREE_SIZE.value),
)
_TEACHES = tl.constexpr(SequenceField.TEACHES.value)
_CANDIDATES, _LEAST_PROBABILITY = tl.constexpr(tables.CANDIDATES), tl.constexpr(LEAST_PROBABILITY)
_TEMPERATURE, _TOP_P, _MIN_P, _REPETITION, _FREQUENCY, _PRESENCE, *_ = (
    tl.constexpr(int(each)) for each in Sampling
)


@triton.jit
def is_penalised(options: tl.tensor) -> tl.tensor:
    is_repetition = tl.load(options + _REPETITION) != 1
    return is_repetition | (tl.load(options + _FREQUENCY) != 0) | (tl.load(options + _PRESENCE) != 0)


@triton.jit
def needs_logits(
    i: tl.tensor, scored: tl.tensor, rows: tl.tensor, sequences: tl.tensor, sampling: tl.tensor
) -> tl.tensor:
    teaches = tl.load(sequences + field(rows, tl.load(scored + 2 * i), SEQUENCE) * _FIELDS + _TEACHES) > 0
    return teaches | is_adjusted(i, scored, rows, sequences, sampling)


@triton.jit
def is_adjusted(
    i: tl.tensor, scored: tl.tensor, rows: tl.tensor, sequences: tl.tensor, sampling: tl.tensor
) -> tl.tensor:
    row = tl.load(scored + 2 * i)
    sequence = field(rows, row, SEQUENCE)
    own, options = sequences + sequence * _FIELDS, sampling + sequence * _OPTIONS
    is_changed = (tl.load(own + _BIAS_COUNT) > 0) | (tl.load(scored + 2 * i + 1) != 0) | is_penalised(options)
    is_changed |= field(rows, row, POSITION) + 1 < tl.load(own + _MIN_LENGTH)
    return is_changed | (tl.load(options + _TEMPERATURE) > 0) | (tl.load(own + _TOP_LOGPROBS) >= 0)


@triton.jit
def store_best(
    peaks: tl.tensor,
    ids: tl.tensor,
    logits: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """For each `RUN` columns of a tile."""
    OWN: tl.constexpr = logits.shape[1] // RUN
    logits = tl.where((columns < WIDTH)[None, :], nan_as_infinity(logits), HIDDEN)
    logits = tl.reshape(logits, (logits.shape[0], OWN, RUN))
    peak, runs = tl.max(logits, 2), tl.program_id(1) * OWN + tl.arange(0, OWN)[None, :]
    within = tl.min(tl.where(logits == peak[:, :, None], tl.arange(0, RUN)[None, None, :], RUN - 1), 2)
    at, mask = rows[:, None] * tl.cdiv(WIDTH, RUN) + runs, is_row[:, None] & (runs * RUN < WIDTH)
    tl.store(peaks + at, peak, mask)
    tl.store(ids + at, tl.minimum(runs * RUN + within, WIDTH - 1), mask)


@triton.jit
def _penalise(
    work: tl.tensor,
    uses: tl.tensor,
    history: tl.tensor,
    pages: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    own: tl.tensor,
    options: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A token's `uses` is twice the times that it was generated, plus 1 if the prompt has it."""
    lanes, length = tl.arange(0, BLOCK), field(rows, row, POSITION) + 1
    for start in range(0, WIDTH, BLOCK):
        tl.store(uses + start + lanes, 0, start + lanes < WIDTH)
    tl.debug_barrier()
    for start in range(0, length, BLOCK):
        tokens = branch_tokens(history, pages, rows, row, start + lanes, start + lanes < length)
        is_token, is_prompt = (tokens >= 0) & (tokens < WIDTH), start + lanes < tl.load(own + _PROMPT_LENGTH)
        tl.atomic_or(uses + tokens, 1, is_token & is_prompt)
        tl.atomic_add(uses + tokens, 2, is_token & ~is_prompt)
    tl.debug_barrier()
    repetition = tl.load(options + _REPETITION)
    for start in range(0, WIDTH, BLOCK):
        mask = start + lanes < WIDTH
        values, used = tl.load(work + start + lanes, mask, 0.0), tl.load(uses + start + lanes, mask, 0)
        values = tl.where(used > 0, tl.where(values < 0, values * repetition, values / repetition), values)
        values -= (used >> 1) * tl.load(options + _FREQUENCY)
        tl.store(work + start + lanes, values - tl.where(used > 1, tl.load(options + _PRESENCE), 0.0), mask)
    tl.debug_barrier()


@triton.jit
def _add_noise(
    work: tl.tensor,
    own: tl.tensor,
    options: tl.tensor,
    chosen: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lanes, peak = tl.arange(0, BLOCK), largest(work, WIDTH, BLOCK)
    for start in range(0, WIDTH, BLOCK):
        values = tl.load(work + start + lanes, start + lanes < WIDTH, 0.0)
        tl.store(
            work + start + lanes, (values - peak) / tl.load(options + _TEMPERATURE), start + lanes < WIDTH
        )
    tl.debug_barrier()
    top_k, top_p = tl.load(own + _TOP_K), tl.load(options + _TOP_P)
    if top_k > 0:
        scores.keep_likeliest(work, top_k.to(tl.float32), True, WIDTH, BLOCK)
    if top_p < 1:
        scores.keep_likeliest(
            work, tl.maximum(scores.total(work, 0.0, WIDTH, BLOCK) * top_p, 1e-30), False, WIDTH, BLOCK
        )
    for start in range(0, WIDTH, BLOCK):
        mask = start + lanes < WIDTH
        values = tl.load(work + start + lanes, mask, 0.0)
        values = tl.where(tl.exp(values) < tl.load(options + _MIN_P), HIDDEN, values)
        tl.store(work + start + lanes, values + scores.gumbel(own + _SEED, chosen, start + lanes), mask)
    tl.debug_barrier()


@triton.jit
def adjust(
    work: tl.tensor,
    logits: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    history: tl.tensor,
    page_table: tl.tensor,
    sequences: tl.tensor,
    sampling: tl.tensor,
    bias_ids: tl.tensor,
    bias_values: tl.tensor,
    end_ids: tl.tensor,
    allowed: tl.tensor,
    is_masked: tl.tensor,
    PAGES: tl.constexpr,
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`work` has room for two rows, and is left holding the scores whose argmax is the token."""
    sequence, chosen, lanes = field(rows, row, SEQUENCE), field(rows, row, POSITION) + 1, tl.arange(0, BLOCK)
    own, options = sequences + sequence * _FIELDS, sampling + sequence * _OPTIONS
    tl.debug_barrier()
    for start in tl.range(0, WIDTH, BLOCK, num_stages=scores.STAGES):
        tokens = start + lanes
        words = tl.load(allowed + tokens // 32, tokens < tl.where(is_masked, WIDTH, 0), -1)
        values = tl.where(
            (words >> (tokens % 32)) & 1 == 1, tl.load(logits + tokens, tokens < WIDTH, 0.0), HIDDEN
        )
        tl.store(work + tokens, values, tokens < WIDTH)
    tl.debug_barrier()
    biases, ends = sequence * _BIASES + tl.arange(0, _BIASES), tl.arange(0, _ENDS)
    biased = tl.load(bias_ids + biases, tl.arange(0, _BIASES) < tl.load(own + _BIAS_COUNT), WIDTH)
    tl.atomic_add(work + biased, tl.load(bias_values + biases, biased < WIDTH, 0.0), biased < WIDTH)
    tl.debug_barrier()
    is_barred = ends < tl.where(chosen < tl.load(own + _MIN_LENGTH), tl.load(own + _END_COUNT), 0)
    barred = tl.load(end_ids + sequence * _ENDS + ends, is_barred, WIDTH)
    tl.store(work + barred, HIDDEN, barred < WIDTH)
    tl.debug_barrier()
    if is_penalised(options):
        uses = (work + PITCH).to(tl.pointer_type(tl.int32))
        _penalise(work, uses, history, page_table + sequence * PAGES, rows, row, own, options, WIDTH, BLOCK)
    if tl.load(options + _TEMPERATURE) > 0:
        _add_noise(work, own, options, chosen, WIDTH, BLOCK)


@triton.jit
def draft(
    tokens: tl.tensor,
    probabilities: tl.tensor,
    work: tl.tensor,
    own: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Stores a drafter's candidates, from its first choice on."""
    best, where = scores.best_by_lane(work, WIDTH, BLOCK)
    peak, token = scores.winner(best, where, WIDTH)
    total, is_open, score = scores.total(work, peak, WIDTH, BLOCK), tl.load(own + _TREE_SIZE) > 0, peak + 0.0
    tl.store(tokens, token)
    tl.store(probabilities, tl.where(total >= 1, 1 / total, 0.0))
    for rank in range(1, _CANDIDATES):
        if is_open:
            best, where = scores.without(work, best, where, score, token, WIDTH)
            score, token = scores.winner(best, where, WIDTH)
        probability = tl.exp(score - peak) / total
        is_open &= (probability > _LEAST_PROBABILITY) & (rank < WIDTH)
        tl.store(tokens + rank, tl.where(is_open, token, 0))
        tl.store(probabilities + rank, tl.where(is_open, probability, 0.0))


@triton.jit
def logprobs(
    values: tl.tensor,
    ids: tl.tensor,
    logits: tl.tensor,
    token: tl.tensor,
    own_row: tl.tensor,
    rows: tl.tensor,
    sequences: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wanted = tl.load(sequences + field(rows, tl.load(own_row), SEQUENCE) * _FIELDS + _TOP_LOGPROBS)
    if wanted >= 0:
        peak = largest(logits, WIDTH, BLOCK)
        shift = peak + tl.log(scores.total(logits, peak, WIDTH, BLOCK))
        tl.store(values, tl.load(logits + tl.maximum(tl.load(token), 0)) - shift)
        scores.rank(values + 1, ids, logits, tl.minimum(wanted, WIDTH), shift, WIDTH, BLOCK)
