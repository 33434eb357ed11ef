"""From logits to a token, split among threads by row. An option not in use costs one branch.

References: ops.sampling.
"""

import math
from dataclasses import dataclass
from typing import Any

from specc.codegen.tvm import maths
from specc.codegen.tvm.builder import (
    Expr,
    Pointer,
    both,
    cast,
    differs,
    div,
    either,
    equal,
    lane_numbers,
    larger,
    own_lane,
    select,
    smaller,
    splat,
)
from specc.codegen.tvm.kernel import Kernel, Matrix, kernel
from specc.codegen.tvm.kernels.cache import branch_tokens
from specc.codegen.tvm.kernels.noise import noise_keys
from specc.codegen.tvm.kernels.scores import RowScores
from specc.ir import ops
from specc.ir.ops.round.sampling import LEAST_PROBABILITY
from specc.runtime.artifact.tables import CANDIDATES, NO_TOKEN, Row, Sampling, Scored, SequenceField


@dataclass(frozen=True)
class Picker:
    """The tables that `pick` reads. `i` numbers a row of logits."""

    k: Kernel
    rows: Matrix
    history: Matrix
    page_table: Matrix
    sequences: Matrix
    sampling: Matrix
    bias_ids: Matrix
    bias_values: Matrix
    end_ids: Matrix
    scored: Matrix | None
    masks: Matrix | None

    def needs_logits(self, i: Expr) -> Expr:
        """Whether more of them matters than which is the largest."""
        _, sequence, chosen = self._place(i)
        fields, options = self.sequences[sequence], self.sampling[sequence]
        reasons = [options[Sampling.TEMPERATURE] > 0.0, _is_penalised(options)]
        reasons += [fields[SequenceField.BIAS_COUNT] > 0]
        reasons += [both(chosen < fields[SequenceField.MIN_LENGTH], fields[SequenceField.END_COUNT] > 0)]
        if self.scored is not None:
            reasons += [differs(self.scored[i][Scored.MASKED], 0), fields[SequenceField.TOP_LOGPROBS] >= 0]
        return either(*reasons)

    def choose(self, i: Expr, scores: RowScores) -> Expr:
        """The token. For a drafter, it leaves in `scores` those that it was drawn from."""
        k, (row, sequence, chosen), masks = self.k, self._place(i), self.masks
        fields, options = self.sequences[sequence], self.sampling[sequence]
        with k.loop(0, fields[SequenceField.BIAS_COUNT]) as j:
            scores.add(self.bias_ids[sequence][j], self.bias_values[sequence][j])
        with k.when(_is_penalised(options)):
            text = branch_tokens(k, self.history, self.rows, self.page_table, row)
            scores.penalise(text, chosen, fields[SequenceField.PROMPT_LENGTH], options)
        with (
            k.when(chosen < fields[SequenceField.MIN_LENGTH]),
            k.loop(0, fields[SequenceField.END_COUNT]) as j,
        ):
            scores.add(self.end_ids[sequence][j], -math.inf)
        if self.scored is not None and masks is not None:
            with k.when(differs(self.scored[i][Scored.MASKED], 0)):
                scores.update(lambda token, values: _masked(masks[i], token, values))

        temperature = options[Sampling.TEMPERATURE]
        with k.when(temperature > 0.0):
            peak = scores.peak()
            scores.update(lambda _, values: (values - splat(peak)) / splat(temperature))
            scores.truncate(fields[SequenceField.TOP_K], options)
            seed = [
                fields[each]
                for each in (SequenceField.SEED_LOW, SequenceField.SEED_HIGH, SequenceField.CHOICE)
            ]
            add_noise = scores.add_noise if self.scored is None else scores.add_noise_to_contenders
            add_noise(noise_keys(k, [*seed, chosen]))
        return scores.best()

    def verify(self, i: Expr, scores: RowScores) -> Expr:
        """The target's token, or `NO_TOKEN`."""
        token = self.k.cell(NO_TOKEN)
        with self.k.when(scores.is_finite()):
            token.set(self.choose(i, scores))
        return token.get()

    def draft(
        self,
        i: Expr,
        scores: RowScores,
        first: Expr,
        results: tuple[Matrix, Matrix],
        ids: Pointer | None = None,
    ) -> None:
        """Writes a drafter's candidates, from its `first` choice on. `ids` gives each column's token."""
        k, (tokens, probabilities), column = self.k, (each[i] for each in results), self.k.cell(first)
        total = scores.total(peak := scores.values[first])
        tokens[0] = ids[first] if ids else first
        probabilities[0] = share = k.let(select(total >= 1.0, maths.number(1.0) / total, 0.0))
        is_open = k.cell(self.sequences[self._place(i)[1]][SequenceField.TREE_SIZE])
        with k.loop(1, CANDIDATES) as rank:
            tokens[rank], probabilities[rank] = 0, 0.0
            with k.when(is_open.get() > 0):
                scores.values[column.get()] = -math.inf
                column.set(best := scores.best())
                probability = k.let(maths.exp(k, scores.values[best] - peak) * share)
                is_open.set(select(probability > LEAST_PROBABILITY, 1, 0))
                with k.when(is_open.get() > 0):
                    tokens[rank], probabilities[rank] = ids[best] if ids else best, probability

    def _place(self, i: Expr) -> tuple[Expr, Expr, Expr]:
        """Its row, its sequence, and the position being chosen."""
        row = i if self.scored is None else self.scored[i][Scored.ROW]
        return row, self.rows[row][Row.SEQUENCE], self.rows[row][Row.POSITION] + 1


@kernel(ops.pick)
def pick(k: Kernel, tokens: Matrix, confidences: Matrix, logits: Matrix, *tables: Any) -> None:
    picker = Picker(k, *tables)
    with k.split(logits.count) as i:
        scores = RowScores(k, logits[i], logits.width)
        if picker.scored is None:
            picker.draft(i, scores, picker.choose(i, scores), (tokens, confidences))
        else:
            tokens[i][0], confidences[i][0] = picker.verify(i, scores), 0.0


def _is_penalised(options: Pointer) -> Expr:
    return either(
        differs(options[Sampling.REPETITION_PENALTY], 1.0),
        differs(options[Sampling.FREQUENCY_PENALTY], 0.0),
        differs(options[Sampling.PRESENCE_PENALTY], 0.0),
    )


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
        wanted = sequences[rows[scored[i][Scored.ROW]][Row.SEQUENCE]][SequenceField.TOP_LOGPROBS]
        with k.when(wanted >= 0):
            scores = RowScores(k, logits[i], logits.width)
            peak = scores.peak()
            log_total = maths.log(k, scores.total(peak))
            values[i][0] = k.let(logits[i][larger(picks[i][0], 0)] - peak) - log_total
            with scores.ranking(smaller(wanted, logits.width)) as (rank, token):
                ids[i][rank] = token
                values[i][rank + 1] = k.let(logits[i][token] - peak) - log_total
