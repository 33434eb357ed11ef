"""Working on one row of logits. Nothing is sorted: top-k and top-p bisect for their threshold."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from specc.codegen.plan.layout import round_up
from specc.codegen.tvm import maths
from specc.codegen.tvm.builder import (
    Expr,
    Pointer,
    bits_as,
    cast,
    div,
    equal,
    first_lanes,
    lane_count,
    lane_numbers,
    larger,
    like,
    select,
    smaller,
    splat,
)
from specc.codegen.tvm.kernel import Kernel
from specc.codegen.tvm.kernels.noise import LEAST_NOISE, NOISE_RANGE, gumbel, gumbel_ceiling, uniforms
from specc.codegen.tvm.kernels.rowwise import largest
from specc.runtime.artifact.tables import Sampling

_INFINITY_BITS = 0x7F800000


class RowScores:
    """A thread's copy of one row of logits, padded with -inf to whole vectors."""

    def __init__(self, k: Kernel, logits: Pointer, vocabulary: int) -> None:
        self._k, self._vocabulary, self._padded = k, vocabulary, round_up(vocabulary, lane_count())
        self.values, self._first, self._second = (k.private(self._padded) for _ in range(3))
        for token, lanes in k.spans(vocabulary):
            self.values.set_vector(token, first_lanes(logits.vector(token), lanes, -math.inf))

    @contextmanager
    def _vectors(self) -> Iterator[tuple[Expr, Expr]]:
        with self._k.loop(0, self._padded, lane_count()) as token:
            yield token, self.values.vector(token)

    def update(self, change: Callable[[Expr, Expr], Expr]) -> None:
        with self._vectors() as (token, scores):
            self.values.set_vector(token, change(token, scores))

    def add(self, token: Expr, amount: Expr) -> None:
        with self._k.when(token < self._vocabulary):
            score = self.values[token]
            self.values[token] = score + like(score, amount)

    def peak(self) -> Expr:
        return largest(self._k, self.values, self._padded)

    def is_finite(self) -> Expr:
        """Whether none is NaN, and the largest is finite."""
        best = self._k.cell(splat(-math.inf))
        with self._vectors() as (_, scores):
            best.set(larger(maths.nan_as_infinity(scores), best.peek()))
        return maths.is_finite(maths.across_lanes(self._k, best.get(), larger))

    def total(self, peak: Expr) -> Expr:
        """Of exp(score - peak)."""
        total = self._k.cell(splat(0.0))
        with self._vectors() as (_, scores):
            total.add(maths.exp(self._k, scores - splat(peak)))
        return maths.lane_sum(self._k, total.get())

    def add_noise(self, keys: Sequence[Expr]) -> None:
        """The peak must be 0."""
        k = self._k
        with self._vectors() as (token, scores), k.when(maths.across_lanes(k, scores, larger) > -NOISE_RANGE):
            self.values.set_vector(token, scores + gumbel(k, uniforms(k, keys, token)))

    def add_noise_to_contenders(self, keys: Sequence[Expr]) -> None:
        """Leaves the same best token as `add_noise`. Most of the others lose without a logarithm."""
        k, best = self._k, self._k.cell(maths.number(LEAST_NOISE))
        with self._vectors() as (token, scores), k.when(maths.across_lanes(k, scores, larger) > -NOISE_RANGE):
            scores, drawn = k.let(scores), uniforms(k, keys, token)
            self.values.set_vector(token, splat(-math.inf))
            with k.when(maths.across_lanes(k, scores + gumbel_ceiling(drawn), larger) >= best.get()):
                self.values.set_vector(token, noisy := k.let(scores + gumbel(k, drawn)))
                best.set(larger(maths.across_lanes(k, noisy, larger), best.peek()))

    def best(self) -> Expr:
        """The lowest of the best tokens."""
        k = self._k
        best, where = k.cell(splat(-math.inf)), k.cell(splat(0, "int32"))
        with self._vectors() as (token, scores):
            where.set(select(scores > best.peek(), lane_numbers(token), where.peek()))
            best.set(select(scores > best.peek(), scores, best.peek()))
        peak = maths.across_lanes(k, best.get(), larger)
        tied = select(equal(best.get(), peak), where.get(), self._vocabulary - 1)
        return k.let(cast(maths.across_lanes(k, tied, smaller), "int64"))

    @contextmanager
    def ranking(self, count: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loops over the ranks and tokens of the best. It uses the scores up."""
        # A token that is ruled out still ranks above those already listed.
        self.update(
            lambda token, each: select(lane_numbers(token) < self._vocabulary, larger(each, -3e38), each)
        )
        with self._k.loop(0, count) as rank:
            token = self.best()
            yield rank, token
            self.values[token] = -math.inf

    def penalise(self, text: Pointer, length: Expr, prompt_length: Expr, options: Pointer) -> None:
        k, seen, generated = self._k, self._first, self._second
        with k.loop(0, self._padded, lane_count()) as token:
            seen.set_vector(token, splat(0.0))
            generated.set_vector(token, splat(0.0))
        with k.loop(0, length) as position:
            token = text[position]
            with k.when(token < self._vocabulary):
                seen[token] = 1.0
                with k.when(position >= prompt_length):
                    generated[token] = generated[token] + 1.0
        penalties = (Sampling.REPETITION_PENALTY, Sampling.FREQUENCY_PENALTY, Sampling.PRESENCE_PENALTY)
        repetition, frequency, presence = (splat(options[each]) for each in penalties)

        def penalised(token: Expr, scores: Expr) -> Expr:
            zero, times = splat(0.0), generated.vector(token)
            repeated = select(scores < zero, scores * repetition, scores / repetition)
            scores = select(seen.vector(token) > zero, repeated, scores) - times * frequency
            return scores - select(times > zero, presence, 0.0)

        self.update(penalised)

    def keep_likeliest(self, weight: Callable[[Expr], Expr], budget: Callable[[Expr], Expr]) -> None:
        """Keeps each token whose betters weigh less than `budget(total weight)`. The peak must be 0."""
        k, weights, total = self._k, self._first, self._k.cell(splat(0.0))
        with self._vectors() as (token, scores):
            weights.set_vector(token, weight(scores))
            total.add(weights.vector(token))
        allowed = k.let(budget(maths.lane_sum(k, total.get())))

        def depth(scores: Expr) -> Expr:
            bits = bits_as(scores, "int32")
            return k.let(bits & like(bits, 0x7FFFFFFF))

        low, high, spent = k.cell(0), k.cell(_INFINITY_BITS + 1), k.cell(like(allowed, 0.0))
        with k.repeat_while(high.peek() - low.peek() > 1):
            middle, above = k.let(div(low.get() + high.get(), 2)), k.cell(splat(0.0))
            with self._vectors() as (token, scores):
                above.add(select((bits := depth(scores)) < like(bits, middle), weights.vector(token), 0.0))
            mass = maths.lane_sum(k, above.get())
            low.set(select(mass < allowed, middle, low.peek()))
            high.set(select(mass < allowed, high.peek(), middle))
            spent.set(select(mass < allowed, mass, spent.peek()))
        edge = low.get()
        self.update(lambda _, scores: select((bits := depth(scores)) > like(bits, edge), -math.inf, scores))
        with self._vectors() as (first, scores):
            has_tie = maths.across_lanes(k, select(equal(depth(scores), edge), splat(1.0), 0.0), larger) > 0.0
            with k.when(has_tie), k.loop(first, smaller(first + lane_count(), self._vocabulary)) as token:  # noqa: SIM117
                with k.when(equal(depth(self.values[token]), edge)):
                    with k.when(spent.get() >= allowed):
                        self.values[token] = -math.inf
                    spent.add(weights[token])

    def truncate(self, top_k: Expr, options: Pointer) -> None:
        k, top_p, min_p = self._k, options[Sampling.TOP_P], options[Sampling.MIN_P]
        with k.when(top_k > 0):
            self.keep_likeliest(lambda _: splat(1.0), lambda _: cast(top_k, "float32"))
        with k.when(top_p < 1.0):
            self.keep_likeliest(
                lambda scores: maths.exp(k, scores), lambda total: larger(total * top_p, 1e-30)
            )
        with k.when(min_p > 0.0):
            self.update(lambda _, scores: select(maths.exp(k, scores) < splat(min_p), -math.inf, scores))
