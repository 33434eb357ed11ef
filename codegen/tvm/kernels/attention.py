"""Paged grouped-query attention over chains, trees and windows. Reference: ops.attention.

Split   an item is a block of one sequence's queries that share a KV head. If those are too few for the
        threads, it is one segment of positions for such a block, and the threads meet to fold the segments
Bits    a query's result for each segment is its own, and they are folded in order either way
Why     a segment's keys and values stay in the core's cache while all of a block's tiles pass over them
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from tvm import tirx

from specc.codegen.tvm.builder import (
    Expr,
    Pointer,
    both,
    ceil_div,
    differs,
    div,
    either,
    equal,
    larger,
    mod,
    select,
    smaller,
)
from specc.codegen.tvm.kernel import Kernel, Matrix, kernel
from specc.codegen.tvm.kernels.attention_products import FloatProducts, IntegerProducts
from specc.codegen.tvm.kernels.attention_softmax import SEGMENT, QueryRecord, Softmax, seen_positions
from specc.codegen.tvm.kernels.attention_tiles import PageRun, tile_height
from specc.codegen.tvm.kernels.cache import trunk_length
from specc.codegen.tvm.kernels.kv_pages import pages_of
from specc.ir import ops
from specc.ir.attention import Attention
from specc.ir.types import ITEM_BYTES, PAGE_SIZE
from specc.runtime.artifact.tables import Row

_TILES_IN_A_BLOCK = 8
_ITEMS_A_THREAD = 4  # enough to even out their sizes
_SPLIT_QUERIES = 512  # the shared scratch holds so many queries' segments at the full context


@kernel(ops.attention)
def attention(
    k: Kernel,
    out: Matrix,
    queries: Matrix,
    cache: Matrix,
    rows: Matrix,
    page_table: Matrix,
    spec: Attention,
    per_head: Sequence[Matrix] = (),
) -> None:
    softmax = Softmax(k, rows, page_table.width * PAGE_SIZE, spec, *spec.operands(per_head))
    _Attention(k, out, queries, cache, page_table, softmax).write()


class _Sequence(NamedTuple):
    first_row: Expr
    end_row: Expr
    first_segment: Expr
    segments: Expr


Record = TypeVar("Record", QueryRecord, _Sequence)


class _Table(Generic[Record]):
    """Records of whole numbers in a thread's scratch."""

    def __init__(self, k: Kernel, kind: type[Record], capacity: int) -> None:
        self._kind: type[Record] = kind
        self._width: int = len(kind._fields)
        self._words = k.private(capacity * self._width, "int32")

    def __getitem__(self, at: Expr) -> Record:
        return self._kind(*(self._words[at * self._width + i] for i in range(self._width)))

    def __setitem__(self, at: Expr, record: Record) -> None:
        for i, value in enumerate(record):
            self._words[at * self._width + i] = value


class _Attention:
    """Query `i` of a sequence and KV head is in its row `i // group`."""

    def __init__(
        self, k: Kernel, out: Matrix, queries: Matrix, cache: Matrix, page_table: Matrix, softmax: Softmax
    ) -> None:
        self._k, self._out, self._queries, self._cache, self._page_table = k, out, queries, cache, page_table
        self._softmax, self._rows, self._heads = softmax, softmax.rows, softmax.spec.heads
        self._page_bytes = cache.shape.pitch * ITEM_BYTES[cache.shape.dtype]
        self._query_heads = queries.width // self._heads.key_width
        self._group = self._query_heads // self._heads.count
        self._height = tile_height(k.isa)
        tallest, pitch = self._height * _TILES_IN_A_BLOCK, softmax.partial_pitch
        kind = IntegerProducts if self._heads.bits else FloatProducts
        self._products = kind(k, softmax.spec, cache.shape.dtype, tallest, softmax.slots)
        self._block, self._sequences = (
            _Table(k, QueryRecord, tallest),
            _Table(k, _Sequence, out.shape.capacity),
        )
        self._results, self._own_partials = k.private(tallest * pitch), k.private(self._height * pitch)
        split_queries = min(_SPLIT_QUERIES, out.shape.capacity * self._query_heads)
        self._room = split_queries * -(-softmax.slots // SEGMENT)
        self._shared_partials = k.pointer(k.shared(4 * self._room * pitch), "float32")
        self._all_queries, self._sequence_count = k.let(self._rows.count * self._query_heads), k.cell(0)

    def write(self) -> None:
        k = self._k
        self._list_sequences()
        is_split, size = self._choose_split()

        def counts(sequence: _Sequence) -> tuple[Expr, Expr]:
            """Its blocks for each head, and each block's items."""
            return k.let(ceil_div(self._length(sequence), size)), k.let(
                select(is_split, sequence.segments, 1)
            )

        ends, total = k.private(self._out.shape.capacity + 1, "int32"), k.cell(0)
        ends[0] = 0
        with k.loop(0, self._sequence_count.get()) as number:
            blocks, parts = counts(self._sequences[number])
            total.add(self._heads.count * blocks * parts)
            ends[number + 1] = total.get()
        loaded = k.cell(-1)
        with k.balance(total.get()) as item:
            found = k.cell(0)
            with k.loop(1, self._sequence_count.get()) as number:
                found.add(select(ends[number] <= item, 1, 0))
            sequence, own = self._sequences[found.get()], k.let(item - ends[found.get()])
            (blocks, parts), length = counts(sequence), self._length(sequence)
            head, block, part = map(
                k.let, (div(own, blocks * parts), mod(div(own, parts), blocks), mod(own, parts))
            )
            first, end = (k.let(div((block + i) * length, blocks)) for i in (0, 1))
            with k.when(differs(loaded.peek(), item - part)):
                loaded.set(item - part)
                with k.loop(first, end) as i:
                    self._load(i - first, sequence, head, i)
            self._attend(sequence, head, first, k.let(end - first), is_split, part)
        with k.when(is_split):
            k.barrier()
            self._fold_shared()

    def _length(self, sequence: _Sequence) -> Expr:
        return self._k.let((sequence.end_row - sequence.first_row) * self._group)

    def _seen(self, first_row: Expr, end_row: Expr, row: Expr) -> tuple[Expr, Expr]:
        own, first, last = (self._rows[each][Row.POSITION] for each in (row, first_row, end_row - 1))
        low, high = seen_positions(own, first, last, self._softmax.spec.reach)
        return self._k.let(low), self._k.let(high)

    def _list_sequences(self) -> None:
        k, rows, count, first = self._k, self._rows, self._rows.count, self._k.cell(0)
        with k.loop(1, count + 1) as end:
            following = rows[smaller(end, count - 1)][Row.SEQUENCE]
            with k.when(either(equal(end, count), differs(following, rows[end - 1][Row.SEQUENCE]))):
                low, high = k.cell(1 << 40), k.cell(0)
                with k.loop(first.get(), end) as row:
                    start, stop = self._seen(first.get(), end, row)
                    low.set(smaller(low.peek(), div(start, SEGMENT)))
                    high.set(larger(high.peek(), ceil_div(stop, SEGMENT)))
                record = _Sequence(first.get(), end, low.get(), high.get() - low.get())
                self._sequences[self._sequence_count.get()] = record
                self._sequence_count.add(1)
                first.set(end)

    def _choose_split(self) -> tuple[Expr, Expr]:
        """Whether an item is one segment, and the most queries in a block."""
        k, tallest = self._k, self._height * _TILES_IN_A_BLOCK
        longest, work, wanted = k.cell(0), k.cell(0), k.let(_ITEMS_A_THREAD * k.threads)
        with k.loop(0, self._sequence_count.get()) as number:
            sequence = self._sequences[number]
            longest.set(larger(longest.peek(), sequence.segments))
            work.add(self._heads.count * ceil_div(self._length(sequence), tallest) * sequence.segments)
        most = longest.get()
        fits = most * self._all_queries <= self._room
        is_split = k.let(both(k.threads > 1, most > 1, most * wanted > work.get(), fits))
        tiles = smaller(larger(div(self._all_queries, wanted * self._height), 1), _TILES_IN_A_BLOCK)
        share = ceil_div(self._all_queries * select(is_split, most, 1), k.threads)  # so that none is idle
        return is_split, k.let(smaller(select(is_split, tallest, tiles * self._height), share))

    def _locate(self, sequence: _Sequence, head: Expr, i: Expr) -> tuple[Expr, Expr]:
        """A query's row and query head."""
        k = self._k
        return k.let(sequence.first_row + div(i, self._group)), k.let(
            head * self._group + mod(i, self._group)
        )

    def _load(self, place: Expr, sequence: _Sequence, head: Expr, i: Expr) -> None:
        row, query_head = self._locate(sequence, head, i)
        tip = row if self._softmax.spec.reach.causal else sequence.end_row - 1
        seen = self._seen(sequence.first_row, sequence.end_row, row)
        self._block[place] = QueryRecord(row, query_head, tip, trunk_length(self._k, self._rows, tip), *seen)
        self._products.take_query(place, self._queries[row] + query_head * self._heads.key_width)
        self._softmax.begin(self._results + place * self._softmax.partial_pitch, row, query_head)

    def _shared(self, sequence: _Sequence, head: Expr, i: Expr, segment: Expr) -> Pointer:
        query = sequence.first_row * self._query_heads + head * self._length(sequence) + i
        place = (segment - sequence.first_segment) * self._all_queries + query
        return self._shared_partials + place * self._softmax.partial_pitch

    def _attend(
        self, sequence: _Sequence, head: Expr, first: Expr, count: Expr, is_split: Expr, part: Expr
    ) -> None:
        k, pitch, tiles = self._k, self._softmax.partial_pitch, self._k.let(ceil_div(count, self._height))
        table = self._page_table[self._rows[sequence.first_row][Row.SEQUENCE]]
        pages, last = pages_of(k, self._cache, table, self._heads, head), k.cell(0)
        keys, values = (k.let(part(self._cache.data).address()) for part in (pages.keys, pages.values))
        run_of = partial(PageRun, table.address(), keys, values, self._page_bytes)
        with k.loop(0, count) as place:
            last.set(larger(last.peek(), div(self._block[place].high - 1, PAGE_SIZE)))
        start = k.let(sequence.first_segment + part)
        with (
            k.loop(start, start + select(is_split, 1, sequence.segments)) as segment,
            k.loop(0, tiles) as tile,
        ):
            top, bottom = (k.let(div((tile + i) * count, tiles)) for i in (0, 1))
            shared = self._shared(sequence, head, first + top, segment)
            partials = k.pointer(select(is_split, shared.address(), self._own_partials.address()), "float32")
            low, high = k.cell(1 << 40), k.cell(0)
            with self._seeing(top, bottom, segment) as (_, query):
                low.set(smaller(low.peek(), div(query.low, PAGE_SIZE)))
                high.set(larger(high.peek(), ceil_div(self._softmax.end_slot(query), PAGE_SIZE)))
            with k.when(low.peek() < high.peek()):
                self._tile(top, bottom, segment, run_of(low.get(), high.get(), last.get()), partials)
            with k.when(tirx.Not(is_split)), self._seeing(top, bottom, segment) as (place, _):
                self._softmax.fold(self._results + place * pitch, partials + (place - top) * pitch)
        with k.when(tirx.Not(is_split)), k.loop(0, count) as place:
            query = self._block[place]
            self._finish(self._results + place * pitch, query.row, query.head)

    @contextmanager
    def _seeing(self, top: Expr, bottom: Expr, segment: Expr) -> Iterator[tuple[Expr, QueryRecord]]:
        """Loops over those of a tile's queries that see some of the segment."""
        with self._k.loop(top, bottom) as place:
            query = self._block[place].within(self._k, segment)
            with self._k.when(query.low < query.high):
                yield place, query

    def _tile(self, top: Expr, bottom: Expr, segment: Expr, run: PageRun, partials: Pointer) -> None:
        """The partial result of a query that sees none of the segment is arbitrary."""
        k, products, pitch = self._k, self._products, self._softmax.partial_pitch
        start, stop = k.let(run.first * PAGE_SIZE), k.let(run.end * PAGE_SIZE)
        products.score(bottom - top, top, run)
        with self._seeing(top, bottom, segment) as (place, query):
            i = k.let(place - top)
            take = partial(products.take_weights, i, stop - start)
            self._softmax.weigh(
                products.scores + i * products.pitch, query, start, stop, take, partials + i * pitch
            )
        products.mix(bottom - top, run, partials, pitch)

    def _fold_shared(self) -> None:
        k, softmax = self._k, self._softmax
        first, end = k.share_of(self._all_queries)
        with k.loop(0, self._sequence_count.get()) as number:
            sequence = self._sequences[number]
            base, length = k.let(sequence.first_row * self._query_heads), self._length(sequence)
            with k.loop(larger(first - base, 0), smaller(end - base, self._heads.count * length)) as query:
                head, i = k.let(div(query, length)), k.let(mod(query, length))
                row, query_head = self._locate(sequence, head, i)
                low, high = self._seen(sequence.first_row, sequence.end_row, row)
                softmax.begin(self._results, row, query_head)
                with k.loop(div(low, SEGMENT), ceil_div(high, SEGMENT)) as segment:
                    softmax.fold(self._results, self._shared(sequence, head, i, segment))
                self._finish(self._results, row, query_head)

    def _finish(self, result: Pointer, row: Expr, query_head: Expr) -> None:
        self._softmax.finish(result, self._out[row] + query_head * self._heads.value_width)
