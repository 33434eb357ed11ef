"""Writing and moving paged state. References: ops.cache.

A page of a cache holds keys as `[head][column][slot]`, so that a vector is one column of 16 keys, and
then values as `[head][slot][column]`. Keys that hold their values are laid out as values are.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from specc.codegen.tvm.builder import (
    Expr,
    Pointer,
    differs,
    div,
    first_lanes,
    larger,
    like,
    mod,
    select,
    splat,
)
from specc.codegen.tvm.kernel import Kernel, Matrix, kernel
from specc.codegen.tvm.maths import intrinsic, lane_sum, narrowed, number
from specc.ir import ops
from specc.ir.attention import KvHeads
from specc.ir.types import LARGEST_CACHED, PAGE_SIZE
from specc.runtime.artifact.tables import Move, Row


@dataclass(frozen=True)
class CacheView:
    """One sequence's part of a cache."""

    cache: Matrix
    pages: Pointer
    heads: KvHeads

    def keys(self, head: Expr, page: Expr) -> Pointer:
        return self.cache[self.pages[page]] + head * self.heads.key_width * PAGE_SIZE

    def values(self, head: Expr, page: Expr) -> Pointer:
        if self.heads.values_in_keys:
            return self.keys(head, page)
        before = head * self.heads.value_width + self.heads.count * self.heads.key_width
        return self.cache[self.pages[page]] + before * PAGE_SIZE

    @property
    def value_pitch(self) -> int:
        return self.heads.key_width if self.heads.values_in_keys else self.heads.value_width

    def entry(self, head: Expr, slot: Expr) -> tuple[Pointer, Pointer]:
        """The first column of a slot's key, and of its value."""
        page, within = div(slot, PAGE_SIZE), mod(slot, PAGE_SIZE)
        return self.keys(head, page) + within, self.values(head, page) + within * self.value_pitch


@contextmanager
def _own_heads(k: Kernel, heads: int) -> Iterator[Expr]:
    """In turn, as attention shares them out, so that the core that reads a new entry wrote it."""
    with k.loop(0, div(heads + k.threads - 1 - k.thread, k.threads)) as turn:
        yield k.let(turn * k.threads + k.thread)


@kernel(ops.write_cache)
def write_cache(
    k: Kernel,
    cache: Matrix,
    keys: Matrix,
    values: Matrix | None,
    rows: Matrix,
    page_table: Matrix,
    heads: KvHeads,
) -> None:
    storage = cache.data.dtype
    with _own_heads(k, heads.count) as head, k.loop(0, rows.count) as row:
        view = CacheView(cache, page_table[rows[row][Row.SEQUENCE]], heads)
        key, value = view.entry(head, rows[row][Row.SLOT])
        if values is None:
            key = value + (heads.key_width - 1)  # a column that is in no value
        else:
            with k.loop(0, heads.key_width) as column:
                key[column * PAGE_SIZE] = narrowed(k, keys[row][head * heads.key_width + column], storage)
        spoiled = k.cell(splat(0.0))
        for column, lanes in k.spans(view.value_pitch):
            given = (values or keys)[row].vector(head * view.value_pitch + column)
            is_finite = intrinsic("fabs", given) < like(given, LARGEST_CACHED)
            value.set_vector(column, narrowed(k, select(is_finite, given, 0.0), storage), lanes)
            spoiled.add(first_lanes(select(is_finite, splat(0.0), 1.0), lanes, 0.0))
        with k.when(lane_sum(k, spoiled.get()) > 0.0):
            key[0] = narrowed(k, number(math.nan), storage)


@kernel(ops.move_entries)
def move_entries(k: Kernel, cache: Matrix, moves: Matrix, page_table: Matrix, heads: KvHeads) -> None:
    with _own_heads(k, heads.count) as head, k.loop(0, moves.count) as move:
        view = CacheView(cache, page_table[moves[move][Move.SEQUENCE]], heads)
        old_key, old_value = view.entry(head, moves[move][Move.SOURCE])
        key, value = view.entry(head, moves[move][Move.DESTINATION])
        if not heads.values_in_keys:
            with k.loop(0, heads.key_width) as column:
                key[column * PAGE_SIZE] = old_key[column * PAGE_SIZE]
        with k.loop(0, view.value_pitch) as column:
            value[column] = old_value[column]


def token_at(history: Matrix, pages: Pointer, slot: Expr) -> Pointer:
    return history[pages[div(slot, PAGE_SIZE)]] + mod(slot, PAGE_SIZE)


def _row_token(history: Matrix, row: Pointer, page_table: Matrix, offset: int) -> Pointer:
    return token_at(history, page_table[row[Row.SEQUENCE]], row[Row.SLOT] + offset)


def branch_tokens(k: Kernel, history: Matrix, rows: Matrix, page_table: Matrix, row: Expr) -> Pointer:
    """Scratch that holds the token at each position up to the row's own, along its branch."""
    text, pages = k.private(page_table.width * PAGE_SIZE, "int32"), page_table[rows[row][Row.SEQUENCE]]
    with off_the_trunk(k, rows, row) as ancestor:
        text[rows[ancestor][Row.POSITION]] = token_at(history, pages, rows[ancestor][Row.SLOT])[0]
    with k.each(trunk_length(k, rows, row)) as position:
        text[position] = token_at(history, pages, position)[0]
    return text


@contextmanager
def off_the_trunk(k: Kernel, rows: Matrix, row: Expr) -> Iterator[Expr]:
    """The row and its ancestors, newest first, for as long as their slots are not their positions."""
    current, is_off = k.cell(row), k.cell(rows[row][Row.SLOT] - rows[row][Row.POSITION])
    with k.repeat_while(differs(is_off.peek(), 0)):
        yield current.get()
        parent = rows[current.get()][Row.PARENT]
        current.set(parent)
        above = rows[k.let(larger(parent, 0))]
        is_off.set(select(parent < 0, 0, above[Row.SLOT] - above[Row.POSITION]))


def trunk_length(k: Kernel, rows: Matrix, row: Expr) -> Expr:
    """How many positions of the row's branch lie in their own slots."""
    length = k.cell(rows[row][Row.POSITION] + 1)
    with off_the_trunk(k, rows, row):
        length.add(-1)
    return length.get()


@kernel(ops.record, serial=True)
def record(k: Kernel, history: Matrix, tokens: Matrix, rows: Matrix, page_table: Matrix, offset: int) -> None:
    with k.loop(0, rows.count) as row:
        _row_token(history, rows[row], page_table, offset)[0] = tokens[row][0]


@kernel(ops.read_history, serial=True)
def read_history(
    k: Kernel, out: Matrix, history: Matrix, rows: Matrix, page_table: Matrix, offset: int
) -> None:
    with k.loop(0, rows.count) as row:
        out[row][0] = _row_token(history, rows[row], page_table, offset)[0]
