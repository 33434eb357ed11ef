"""Attention's two products, queries x keys and weights x values: their operands in floats or in integers."""

from collections.abc import Callable
from functools import partial

from specc.codegen.tvm import maths
from specc.codegen.tvm.builder import (
    LANES,
    Expr,
    Function,
    Pointer,
    bits_as,
    both,
    cast,
    first_lanes,
    larger,
    like,
    splat,
)
from specc.codegen.tvm.isa import Isa
from specc.codegen.tvm.kernel import Kernel
from specc.codegen.tvm.kernels.attention_tiles import PageRun, TileOperands, multiply, tile_height, unaligned
from specc.codegen.tvm.kernels.kv_pages import size_bits
from specc.ir.attention import LEAST_SCALE, Attention

_ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, which is then in the low bits


class FloatProducts:
    """`scores` has a row for each query of a tile, and a column for each slot of the run."""

    def __init__(self, k: Kernel, spec: Attention, dtype: str, queries: int, slots: int) -> None:
        self._k, self._spec, self._dtype = k, spec, dtype
        self.pitch, self._width = slots + LANES, spec.heads.code_widths[0]
        self.scores, self._queries = (
            k.private(tile_height(k.isa) * self.pitch),
            k.private(queries * self._width),
        )

    def take_query(self, query: Expr, source: Pointer) -> None:
        for column, lanes in self._k.spans(self._spec.heads.key_width):
            scaled = first_lanes(source.vector(column) * splat(self._spec.scale), lanes, 0.0)
            self._queries.set_vector(query * self._width + column, scaled)

    def score(self, height: Expr, first_query: Expr, run: PageRun) -> None:
        queries = self._queries + first_query * self._width
        self._multiply(
            "score",
            height,
            TileOperands(queries.address(), self._width, self.scores.address(), self.pitch),
            run,
        )

    def take_weights(self, i: Expr, slots: Expr, weights_at: Callable[[Expr], Expr]) -> None:
        with self._k.loop(0, slots, LANES) as slot:
            self.scores.set_vector(i * self.pitch + slot, weights_at(slot))

    def mix(self, height: Expr, run: PageRun, out: Pointer, pitch: int) -> None:
        self._multiply(
            "mix", height, TileOperands(self.scores.address(), self.pitch, out.address(), pitch), run
        )

    def _multiply(self, product: str, height: Expr, tile: TileOperands, run: PageRun) -> None:
        multiply(self._k, product, self._spec.heads, self._dtype, height, tile, run)


class IntegerProducts(FloatProducts):
    """Each query, and each query's weights over a run, are rounded to 16 bits with a scale of their own."""

    def __init__(self, k: Kernel, spec: Attention, dtype: str, queries: int, slots: int) -> None:
        super().__init__(k, spec, dtype, 1, slots)
        height, self._weight_pitch = tile_height(k.isa), slots // 2 + LANES
        self._codes, self._query_scales = k.private(queries * self._width // 2, "int32"), k.private(queries)
        self._weights, self._weight_scales = (
            k.private(height * self._weight_pitch, "int32"),
            k.private(height),
        )
        self._value_scales = k.private(slots)

    def take_query(self, query: Expr, source: Pointer) -> None:
        super().take_query(0, source)
        peak, codes = self._k.cell(splat(0, "int32")), self._codes + query * (self._width // 2)
        with self._k.loop(0, self._width, LANES) as column:
            peak.set(larger(peak.peek(), size_bits(self._queries.vector(column))))
        self._query_scales[query] = self._round(self._queries, self._width, peak.get(), codes, is_query=True)

    def score(self, height: Expr, first_query: Expr, run: PageRun) -> None:
        words = self._width // 2
        queries, scales = self._codes + first_query * words, self._query_scales + first_query
        tile = TileOperands(queries.address(), words, self.scores.address(), self.pitch, scales.address())
        self._multiply("score", height, tile._replace(value_scales=self._value_scales.address()), run)

    def take_weights(self, i: Expr, slots: Expr, weights_at: Callable[[Expr], Expr]) -> None:
        """Each takes in its value's scale."""
        k, scaled, peak = self._k, self.scores + i * self.pitch, self._k.cell(splat(0, "uint32"))
        with k.loop(0, slots, LANES) as slot:
            weights = k.let(weights_at(slot) * self._value_scales.vector(slot))
            scaled.set_vector(slot, weights)
            peak.set(larger(peak.peek(), bits_as(weights, "uint32")))  # NaN is then the largest
        codes = self._weights + i * self._weight_pitch
        self._weight_scales[i] = self._round(scaled, slots, peak.get(), codes, is_query=False)

    def mix(self, height: Expr, run: PageRun, out: Pointer, pitch: int) -> None:
        weights, scales = self._weights.address(), self._weight_scales.address()
        self._multiply(
            "mix", height, TileOperands(weights, self._weight_pitch, out.address(), pitch, scales), run
        )

    def _round(self, source: Pointer, count: Expr, peaks: Expr, codes: Pointer, is_query: bool) -> Expr:
        """Returns the codes' scale, which is not finite unless all of the source is."""
        k, largest = self._k, self._spec.heads.largest_codes[0 if is_query else 1]
        write = partial(_round, k.isa, 2**31 // largest, is_query)
        name = k.library.routine(f"round_{largest}_{is_query:d}", 4, write)
        scale = k.private(1)
        peak = bits_as(maths.across_lanes(k, peaks, larger), "float32")
        scale[0] = peak * maths.number(1 / 32767) + maths.number(LEAST_SCALE)
        k.call(name, source.address(), count, codes.address(), scale.address())
        return scale[0]


def _round(isa: Isa, most: int, is_signed: bool, f: Function, *parameters: Expr) -> None:
    """The scale grows until the codes' sizes add up to under `most`, so that no sum of products overflows."""
    source, count, destination, scale_address = parameters
    floats, codes, scale = (
        f.pointer(source, "float32"),
        unaligned(f, destination, "int16"),
        f.pointer(scale_address, "float32"),
    )
    is_due = f.cell(1)
    with f.repeat_while(is_due.peek() > 0):
        inverse, total = f.let(splat(maths.number(1.0) / scale[0])), f.cell(splat(0, "int32"))
        with f.loop(0, count, LANES) as at:
            shifted = maths.multiply_add(isa, floats.vector(at), inverse, splat(_ROUNDER))
            whole = f.let(bits_as(shifted, "int32") - bits_as(splat(_ROUNDER), "int32"))
            codes.set_vector(at, cast(whole, "int16"))
            total.add(larger(whole, like(whole, 0) - whole) if is_signed else whole)
        excess = f.let(cast(maths.lane_sum(f, total.get()), "float32") * maths.number(1 / most))
        is_due.set(0)
        with f.when(both(excess > 0.999, maths.is_finite(scale[0]))):
            scale[0] = scale[0] * excess * maths.number(1.02)
            is_due.set(1)
