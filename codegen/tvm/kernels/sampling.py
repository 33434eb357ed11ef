"""From logits to a token, split among threads by row. An option not in use costs one branch.

References: ops.sampling.
"""

import math

from specc.codegen.tvm import maths
from specc.codegen.tvm.builder import (
    Expr,
    Pointer,
    cast,
    differs,
    div,
    either,
    equal,
    lane_numbers,
    like,
    own_lane,
    select,
    smaller,
    splat,
)
from specc.codegen.tvm.kernel import Kernel, Matrix, kernel
from specc.codegen.tvm.kernels.cache import branch_tokens
from specc.codegen.tvm.kernels.noise import gumbel, noise_keys
from specc.codegen.tvm.kernels.scores import Scores
from specc.ir import ops
from specc.ir.fields import Row, Sampling, Scored, Sequence


@kernel(ops.pick)
def pick(
    k: Kernel,
    tokens: Matrix,
    confidences: Matrix,
    logits: Matrix,
    rows: Matrix,
    history: Matrix,
    page_table: Matrix,
    sequences: Matrix,
    sampling: Matrix,
    bias_ids: Matrix,
    bias_values: Matrix,
    end_ids: Matrix,
    scored: Matrix | None,
    masks: Matrix | None,
) -> None:
    with k.split(logits.count) as i:
        row = i if scored is None else scored[i][Scored.ROW]
        sequence, chosen = rows[row][Row.SEQUENCE], rows[row][Row.POSITION] + 1
        fields, options = sequences[sequence], sampling[sequence]
        scores = Scores(k, logits[i], logits.width)
        with k.loop(0, fields[Sequence.BIAS_COUNT]) as j:
            scores.add(bias_ids[sequence][j], bias_values[sequence][j])
        is_penalised = either(
            differs(options[Sampling.REPETITION_PENALTY], 1.0),
            differs(options[Sampling.FREQUENCY_PENALTY], 0.0),
            differs(options[Sampling.PRESENCE_PENALTY], 0.0),
        )
        with k.when(is_penalised):
            text = branch_tokens(k, history, rows, page_table, row)
            scores.penalise(text, chosen, fields[Sequence.PROMPT_LENGTH], options)
        with k.when(chosen < fields[Sequence.MIN_LENGTH]), k.loop(0, fields[Sequence.END_COUNT]) as j:
            scores.add(end_ids[sequence][j], -math.inf)
        if scored is not None and masks is not None:
            with k.when(differs(scored[i][Scored.MASKED], 0)):
                scores.update(lambda token, values: _masked(masks[i], token, values))

        temperature = options[Sampling.TEMPERATURE]
        with k.when(temperature <= 0.0):
            tokens[i][0] = scores.best()
        with k.when(temperature > 0.0):
            peak = scores.peak()
            scores.update(lambda _, values: (values - splat(peak)) / splat(temperature))
            scores.truncate(fields[Sequence.TOP_K], options)
            seed = [fields[each] for each in (Sequence.SEED_LOW, Sequence.SEED_HIGH, Sequence.CHOICE)]
            keys = noise_keys(k, [*seed, chosen])
            tokens[i][0] = scores.best(lambda token: gumbel(k, keys, token))
        confidences[i][0] = 0.0
        if scored is None:
            total = scores.total(scores.values[tokens[i][0]])
            confidences[i][0] = select(total >= 1.0, like(total, 1.0) / total, 0.0)


def _masked(mask: Pointer, token: Expr, scores: Expr) -> Expr:
    word, places = (
        splat(cast(mask[div(token + own_lane(), 32)], "int32")),
        lane_numbers(token) & splat(31, "int32"),
    )
    return select(equal((word >> places) & splat(1, "int32"), 0), -math.inf, scores)


@kernel(ops.logprobs)
def logprobs(
    k: Kernel,
    values: Matrix,
    ids: Matrix,
    logits: Matrix,
    picks: Matrix,
    scored: Matrix,
    rows: Matrix,
    sequences: Matrix,
) -> None:
    with k.split(logits.count) as i:
        wanted = sequences[rows[scored[i][Scored.ROW]][Row.SEQUENCE]][Sequence.TOP_LOGPROBS]
        with k.when(wanted >= 0):
            scores = Scores(k, logits[i], logits.width)
            peak = scores.peak()
            log_total = maths.log(k, scores.total(peak))
            values[i][0] = k.let(logits[i][picks[i][0]] - peak) - log_total
            with scores.ranking(smaller(wanted, logits.width)) as (rank, token):
                ids[i][rank] = token
                values[i][rank + 1] = k.let(logits[i][token] - peak) - log_total
