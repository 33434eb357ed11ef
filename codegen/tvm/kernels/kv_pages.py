"""How the CPU lays out a page of a KV cache, in floats and in integer codes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from specc.codegen.tvm.builder import (
    LANES,
    Expr,
    Pointer,
    bits_as,
    cast,
    div,
    first_lanes,
    larger,
    like,
    mod,
    select,
    splat,
)
from specc.codegen.tvm.kernel import Kernel, Matrix
from specc.codegen.tvm.maths import across_lanes, intrinsic, lane_sum, narrowed, number, rounded
from specc.ir.attention import LEAST_SCALE, KvHeads
from specc.ir.types import LARGEST_CACHED, PAGE_SIZE

SCALE_BYTES = 2 * 4 * PAGE_SIZE  # of a head in a page of integers


def pages_of(
    k: Kernel, cache: Matrix, table: Pointer, heads: KvHeads, head: Expr
) -> "FloatPages | IntegerPages":
    return (IntegerPages if heads.bits else FloatPages)(k, cache, table, heads, head)


def value_pitch(heads: KvHeads) -> int:
    return heads.key_width if heads.values_in_keys else heads.value_width


@dataclass(frozen=True)
class _Pages:
    """One head's part of one sequence's pages."""

    k: Kernel
    cache: Matrix
    table: Pointer
    heads: KvHeads
    head: Expr

    def _page(self, slot: Expr) -> Pointer:
        return self.cache[self.table[div(slot, PAGE_SIZE)]]


class FloatPages(_Pages):
    """A page holds keys as `[head][column][slot]`, so that a vector is one column of 16 keys, and then values
    as `[head][slot][column]`. Keys that hold their values are laid out as values are.
    """

    def keys(self, page: Pointer) -> Pointer:
        return page + self.head * self.heads.key_width * PAGE_SIZE

    def values(self, page: Pointer) -> Pointer:
        if self.heads.values_in_keys:
            return self.keys(page)
        before = self.head * self.heads.value_width + self.heads.count * self.heads.key_width
        return page + before * PAGE_SIZE

    def write(self, slot: Expr, new_key: Pointer, new_value: Pointer) -> None:
        k, storage, (key, value) = self.k, self.cache.data.dtype, self._entry(slot)
        if self.heads.values_in_keys:
            key = value + (self.heads.key_width - 1)  # a column that is in no value
        else:
            with k.loop(0, self.heads.key_width) as column:
                key[column * PAGE_SIZE] = narrowed(k, new_key[column], storage)
        spoiled = k.cell(splat(0.0))
        for column, lanes in k.spans(value_pitch(self.heads)):
            given = new_value.vector(column)
            is_finite = intrinsic("fabs", given) < like(given, LARGEST_CACHED)
            value.set_vector(column, narrowed(k, select(is_finite, given, 0.0), storage), lanes)
            spoiled.add(first_lanes(select(is_finite, splat(0.0), 1.0), lanes, 0.0))
        with k.when(lane_sum(k, spoiled.get()) > 0.0):
            key[0] = narrowed(k, number(math.nan), storage)

    def move(self, source: Expr, destination: Expr) -> None:
        (old_key, old_value), (key, value) = self._entry(source), self._entry(destination)
        if not self.heads.values_in_keys:
            with self.k.loop(0, self.heads.key_width) as column:
                key[column * PAGE_SIZE] = old_key[column * PAGE_SIZE]
        with self.k.loop(0, value_pitch(self.heads)) as column:
            value[column] = old_value[column]

    def _entry(self, slot: Expr) -> tuple[Pointer, Pointer]:
        """The first column of a slot's key, and of its value."""
        page, within = self._page(slot), mod(slot, PAGE_SIZE)
        return self.keys(page) + within, self.values(page) + within * value_pitch(self.heads)


class IntegerPages(_Pages):
    """A head's part of a page is its keys' scales, its values' scales, its keys and its values.

    The two codes that one lane multiplies and adds are neighbours. So keys are
    `[16 slots][pair of columns][slot][2]`, and values are `[16 columns][pair of slots][column][2]`.
    """

    def scales(self, page: Pointer) -> Pointer:
        words = self.head * (self.heads.slot_width // self.heads.count * PAGE_SIZE)
        return self.k.pointer((page + words).address(), "float32")

    def keys(self, page: Pointer) -> Pointer:
        return self.k.pointer(self.scales(page).address() + SCALE_BYTES, f"int{self.heads.bits}")

    def values(self, page: Pointer) -> Pointer:
        return self.keys(page) + self.heads.code_widths[0] * PAGE_SIZE

    def write(self, slot: Expr, new_key: Pointer, new_value: Pointer) -> None:
        k, heads, (scales, key, value) = self.k, self.heads, self._entry(slot)
        key_scale = self._scale(new_key, heads.key_width, heads.largest_codes[0])
        value_scale = self._scale(new_value, heads.value_width, heads.largest_codes[1])
        is_finite = k.let(key_scale + value_scale < number(math.inf))
        scales[0], scales[PAGE_SIZE] = (
            select(is_finite, key_scale, math.nan),
            select(is_finite, value_scale, 0.0),
        )
        for column, codes in self._codes(new_key, heads.key_width, key_scale):
            for lane in range(0, LANES, 2):
                key.set_vector((column + lane) * LANES, tirx.Shuffle([codes], [lane, lane + 1]))
        for column, codes in self._codes(new_value, heads.value_width, value_scale):
            for lane in range(LANES):
                value[column * PAGE_SIZE + 2 * lane] = tirx.Shuffle([codes], [lane])

    def move(self, source: Expr, destination: Expr) -> None:
        k, (key_width, value_width) = self.k, self.heads.code_widths
        (old_scales, old_key, old_value), (scales, key, value) = self._entry(source), self._entry(destination)
        scales[0], scales[PAGE_SIZE] = old_scales[0], old_scales[PAGE_SIZE]
        with k.loop(0, key_width * LANES, 2 * LANES) as at:
            key.set_vector(at, old_key.vector(at, 2))
        with k.loop(0, value_width * PAGE_SIZE, LANES * PAGE_SIZE) as run, k.loop(0, LANES) as lane:
            value[run + 2 * lane] = old_value[run + 2 * lane]

    def _entry(self, slot: Expr) -> tuple[Pointer, Pointer, Pointer]:
        """A slot's first scale, and the first codes of its key and its value."""
        page, within = self._page(slot), self.k.let(mod(slot, PAGE_SIZE))
        key = div(within, LANES) * (LANES * self.heads.code_widths[0]) + mod(within, LANES) * 2
        value = div(within, 2) * (2 * LANES) + mod(within, 2)
        return self.scales(page) + within, self.keys(page) + key, self.values(page) + value

    def _scale(self, source: Pointer, width: int, largest_code: int) -> Expr:
        """Infinite unless all of the source is finite."""
        k, peak = self.k, self.k.cell(splat(0, "int32"))
        for column, lanes in k.spans(width):
            peak.set(larger(peak.peek(), size_bits(first_lanes(source.vector(column), lanes, 0.0))))
        size = k.let(bits_as(across_lanes(k, peak.get(), larger), "float32"))
        scale = larger(size * number(1 / largest_code), LEAST_SCALE)
        return k.let(select(size < number(LARGEST_CACHED), scale, math.inf))

    def _codes(self, source: Pointer, width: int, scale: Expr) -> Iterator[tuple[Expr, Expr]]:
        k, inverse = self.k, self.k.let(splat(number(1.0) / scale))
        for column, lanes in k.spans(width):
            _, codes = rounded(k, first_lanes(source.vector(column), lanes, 0.0) * inverse)
            yield column, k.let(cast(codes, f"int{self.heads.bits}"))


def size_bits(x: Expr) -> Expr:
    """Integers in the order of the floats' sizes, with NaN above all, so that a maximum keeps it."""
    bits = bits_as(x, "int32")
    return bits & like(bits, 0x7FFFFFFF)
