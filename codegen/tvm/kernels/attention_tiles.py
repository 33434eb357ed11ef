"""The inner loops of attention, which all layers with heads of one width share.

Reads   a tile of a few queries, or of their weights, and a run of one head's pages (see `kv_pages`)
Bits    in floats, a score is one chain over columns, and an output one chain over slots, to which a hidden
        slot adds exactly 0. In integers both sums are exact
Why     the tile's sums stay in registers while the pages stream past. Each product prefetches for the next
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from specc.codegen.tvm import maths
from specc.codegen.tvm.builder import (
    LANES,
    Cell,
    Expr,
    Function,
    Pointer,
    cast,
    div,
    equal,
    first_lanes,
    mod,
    smaller,
    splat,
)
from specc.codegen.tvm.isa import Isa
from specc.codegen.tvm.kernel import Kernel, storage_type
from specc.codegen.tvm.kernels.kv_pages import SCALE_BYTES, value_pitch
from specc.codegen.tvm.kernels.panels import LINE
from specc.ir.attention import KvHeads
from specc.ir.types import ITEM_BYTES, PAGE_SIZE

_TALLEST = 8
_PAIR_PRODUCTS = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
Sums = list[list[Cell]]


def tile_height(isa: Isa) -> int:
    return min(_TALLEST, isa.accumulators)


def unaligned(f: Function, address: Expr, dtype: str) -> Pointer:
    past = f.let(mod(address, LINE))
    return f.pointer(address - past, dtype) + div(past, 2 if dtype == "int16" else 4)


class PageRun(NamedTuple):
    """Pages `first:end` of a sequence. Those up to `last` will be read next."""

    table: Expr
    keys: Expr  # the head's addresses in the pool's first page
    values: Expr
    page_bytes: Expr
    first: Expr
    end: Expr
    last: Expr


class TileOperands(NamedTuple):
    """Addresses, and pitches in words. Only integers have scales."""

    factors: Expr
    factor_pitch: Expr
    out: Expr
    out_pitch: Expr
    row_scales: Expr = 0
    value_scales: Expr = 0  # where `score` copies those of the run's slots


def multiply(
    k: Kernel, product: str, heads: KvHeads, dtype: str, height: Expr, tile: TileOperands, run: PageRun
) -> None:
    """The `product` is "score" or "mix". A mix may write up to two vectors past a value's width."""
    isa, kind = k.isa, _IntegerLoops if heads.bits else _FloatLoops

    def write(f: Function, height: Expr, *words: Expr) -> None:
        loops = kind(f, isa, heads, dtype, TileOperands(*words[: len(tile)]), PageRun(*words[len(tile) :]))
        for each in range(1, tile_height(isa) + 1):
            with f.when(equal(height, each)):
                getattr(loops, product)(each)

    name = f"{product}_{heads.bits or dtype}_{heads.key_width}_{heads.value_width}_{heads.values_in_keys:d}"
    k.call(k.library.routine(name, 1 + len(tile) + len(run), write), height, *tile, *run)


@dataclass(frozen=True)
class _Loops:
    f: Function
    isa: Isa
    heads: KvHeads
    dtype: str
    tile: TileOperands
    run: PageRun

    def _vectors(self, height: int) -> int:
        return 2 if 2 * height < self.isa.accumulators else 1

    def _address(self, start: Expr, page: Expr, ahead: Expr = None) -> Expr:
        page = page if ahead is None else smaller(page + ahead, self.run.last)
        return self.f.let(start + unaligned(self.f, self.run.table, "int32")[page] * self.run.page_bytes)

    def _next_keys(self, page: Expr) -> Expr:
        """Those at the same place in the next run."""
        return self._address(self.run.keys, page, self.run.end - self.run.first)

    def _after_scores(self, height: int, page: Expr) -> list[Expr]:
        """A short tile is too quick to leave the first run's keys to the hardware."""
        values, keys = self._address(self.run.values, page), self._address(self.run.keys, page, 1)
        return [values, keys] if 2 * height <= tile_height(self.isa) else [values]

    def _prefetch(self, addresses: Sequence[Expr], step: Expr, steps: int) -> None:
        """A step's share of a page's keys, or as many bytes, at each address."""
        item_bytes = self.heads.bits // 8 or ITEM_BYTES[self.dtype]
        share = -(-PAGE_SIZE * self.heads.key_width * item_bytes // steps)
        for address in addresses:
            for line in range(0, share, LINE):
                self.f.prefetch(address + step * share + line)

    def _store(self, sums: Sums, column: Expr, lanes: int, scaled: Callable[[int, int, Expr], Expr]) -> None:
        out = self.f.pointer(self.tile.out, "float32") + column
        for i, totals in enumerate(sums):
            for j, total in enumerate(totals):
                out.set_vector(i * self.tile.out_pitch + j * lanes, scaled(i, j, total.peek()))


class _FloatLoops(_Loops):
    def score(self, height: int) -> None:
        if self.heads.values_in_keys:
            self._score_by_slot(height)
            return
        f, run, vectors, width = self.f, self.run, self._vectors(height), self.heads.key_width
        sweeps = PAGE_SIZE // (vectors * LANES)
        with f.loop(run.first, run.end) as page, f.loop(0, sweeps) as sweep:
            keys, upcoming = self._stored(run.keys, page) + sweep * LANES, self._after_scores(height, page)
            sums = self._zeros(height, vectors)
            with f.loop(0, width) as column:
                self._prefetch(upcoming, sweep * width + column, sweeps * width)
                self._accumulate(sums, column, keys + column * PAGE_SIZE)
            self._store(sums, (page - run.first) * PAGE_SIZE + sweep * LANES, LANES, lambda i, j, x: x)

    def _score_by_slot(self, height: int) -> None:
        """For keys that are laid out as values are. A vector is 16 columns of one key."""
        f, run, tile, width, together = (
            self.f,
            self.run,
            self.tile,
            self.heads.key_width,
            self._vectors(height),
        )
        queries, scores = f.pointer(tile.factors, "float32"), f.pointer(tile.out, "float32")
        with f.loop(run.first, run.end) as page, f.loop(0, PAGE_SIZE, together) as slot:
            keys, sums = self._stored(run.keys, page) + slot * width, self._zeros(height, together)
            for column, lanes in f.spans(width):
                loaded = [
                    f.let(first_lanes(maths.floats(keys, i * width + column), lanes, 0.0))
                    for i in range(together)
                ]
                for i, totals in enumerate(sums):
                    query = queries.vector(i * tile.factor_pitch + column)
                    for total, key in zip(totals, loaded, strict=True):
                        total.set(maths.multiply_add(self.isa, query, key, total.peek()))
            for i, totals in enumerate(sums):
                for j, total in enumerate(totals):
                    at = i * tile.out_pitch + (page - run.first) * PAGE_SIZE + slot + j
                    scores[at] = maths.lane_sum(f, total.get())

    def mix(self, height: int) -> None:
        f, run, vectors = self.f, self.run, self._vectors(height)
        sweeps = -(-self.heads.value_width // (vectors * LANES))
        with f.loop(0, sweeps) as sweep:
            column, sums = f.let(sweep * (vectors * LANES)), self._zeros(height, vectors)
            with f.loop(run.first, run.end) as page:
                values, upcoming = self._stored(run.values, page) + column, [self._next_keys(page)]
                with f.loop(0, PAGE_SIZE) as slot:
                    self._prefetch(upcoming, sweep * PAGE_SIZE + slot, sweeps * PAGE_SIZE)
                    at = (page - run.first) * PAGE_SIZE + slot
                    self._accumulate(sums, at, values + slot * value_pitch(self.heads))
            self._store(sums, column, LANES, lambda i, j, x: x)

    def _stored(self, start: Expr, page: Expr) -> Pointer:
        return self.f.pointer(self._address(start, page), storage_type(self.dtype))

    def _zeros(self, height: int, vectors: int) -> Sums:
        return [[self.f.cell(splat(0.0)) for _ in range(vectors)] for _ in range(height)]

    def _accumulate(self, sums: Sums, at: Expr, source: Pointer) -> None:
        factors = self.f.pointer(self.tile.factors, "float32") + at
        loaded = [maths.floats(source, i * LANES) for i in range(len(sums[0]))]
        for i, totals in enumerate(sums):
            factor = splat(factors[i * self.tile.factor_pitch])
            for total, vector in zip(totals, loaded, strict=True):
                total.set(maths.multiply_add(self.isa, factor, vector, total.peek()))


class _IntegerLoops(_Loops):
    """A word of factors is two 16-bit codes, and a lane adds their two products at once."""

    def score(self, height: int) -> None:
        f, run, pairs, vectors = self.f, self.run, self.heads.code_widths[0] // 2, self._vectors(height)
        sweeps, value_scales = PAGE_SIZE // (vectors * LANES), f.pointer(self.tile.value_scales, "float32")
        with f.loop(run.first, run.end) as page:
            keys, offset = self._address(run.keys, page), f.let((page - run.first) * PAGE_SIZE)
            scales, upcoming = f.pointer(keys - SCALE_BYTES, "float32"), self._after_scores(height, page)
            for line in range(0, SCALE_BYTES, LINE):
                f.prefetch(self._next_keys(page) - SCALE_BYTES + line)
            with f.loop(0, sweeps) as sweep:
                sums, slot = self._zeros(height, vectors), f.let(sweep * LANES)
                self._sweep(sums, 0, self._codes(keys) + slot * (2 * pairs), pairs, upcoming, sweep, sweeps)
                self._store_scaled(sums, offset + slot, scales + slot)
            for at in range(0, PAGE_SIZE, LANES):
                value_scales.set_vector(offset + at, scales.vector(PAGE_SIZE + at))

    def mix(self, height: int) -> None:
        f, run, width, pairs = self.f, self.run, self.heads.code_widths[1], PAGE_SIZE // 2
        vectors = 1 if width % (2 * LANES) else self._vectors(height)
        sweeps = width // (vectors * LANES)
        with f.loop(0, sweeps) as sweep:
            column, sums = f.let(sweep * (vectors * LANES)), self._zeros(height, vectors)
            with f.loop(run.first, run.end) as page:
                values = self._codes(self._address(run.values, page)) + column * PAGE_SIZE
                upcoming = [self._next_keys(page)]
                self._sweep(sums, (page - run.first) * pairs, values, pairs, upcoming, sweep, sweeps)
            self._store_scaled(sums, column)

    def _codes(self, address: Expr) -> Pointer:
        return self.f.pointer(address, f"int{self.heads.bits}")

    def _zeros(self, height: int, vectors: int) -> Sums:
        lanes = self.isa.register_words
        zero = tirx.Broadcast(tirx.const(0, "int32"), lanes)
        return [[self.f.cell(zero) for _ in range(vectors * LANES // lanes)] for _ in range(height)]

    def _sweep(
        self,
        sums: Sums,
        at: Expr,
        source: Pointer,
        pairs: int,
        upcoming: list[Expr],
        sweep: Expr,
        sweeps: int,
    ) -> None:
        f, lanes, factors = (
            self.f,
            self.isa.register_words,
            unaligned(self.f, self.tile.factors, "int32") + at,
        )
        firsts = range(0, len(sums[0]) * lanes, lanes)
        starts = [source + 2 * (each // LANES * pairs * LANES + each % LANES) for each in firsts]
        with f.loop(0, pairs) as pair:
            self._prefetch(upcoming, sweep * pairs + pair, sweeps * pairs)
            loaded = [f.let(cast(each.vector(pair * 2 * LANES, 2 * lanes), "int16")) for each in starts]
            for i, totals in enumerate(sums):
                word = tirx.Broadcast(cast(factors[i * self.tile.factor_pitch + pair], "int32"), lanes)
                factor = f.let(tirx.reinterpret(f"int16x{2 * lanes}", word))
                for total, codes in zip(totals, loaded, strict=True):
                    total.add(_pair_products(factor, codes, lanes))

    def _store_scaled(self, sums: Sums, column: Expr, column_scales: Pointer | None = None) -> None:
        lanes, row_scales = self.isa.register_words, unaligned(self.f, self.tile.row_scales, "float32")
        rows = [tirx.Broadcast(row_scales[i], lanes) for i in range(len(sums))]
        columns = [column_scales.vector(j * lanes, lanes) for j in range(len(sums[0])) if column_scales]

        def scaled(i: int, j: int, total: Expr) -> Expr:
            value = cast(total, "float32") * rows[i]
            return value * columns[j] if columns else value

        self._store(sums, column, lanes, scaled)


def _pair_products(left: Expr, right: Expr, lanes: int) -> Expr:
    """Multiplies 16-bit halves, and adds each lane's two. With VNNI, LLVM fuses the sum that follows."""
    if lanes in _PAIR_PRODUCTS:
        return tirx.call_llvm_pure_intrin(f"int32x{lanes}", _PAIR_PRODUCTS[lanes], left, right)
    products = cast(left, "int32") * cast(right, "int32")
    even, odd = (tirx.Shuffle([products], list(range(first, 2 * lanes, 2))) for first in (0, 1))
    return even + odd
