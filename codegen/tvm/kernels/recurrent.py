"""Short convolutions and linear recurrences. References: ops.recurrent.

A slot holds a recurrence as `[head][tile][key channel][column]`. Columns of values never interact, so a
thread takes one tile through all of a sequence's rows while it stays in L1.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from specc.codegen.tvm.builder import (
    LANES,
    Expr,
    Pointer,
    both,
    div,
    equal,
    index,
    larger,
    mod,
    select,
    splat,
)
from specc.codegen.tvm.kernel import Kernel, Matrix, kernel
from specc.codegen.tvm.kernels.rowwise import copy
from specc.codegen.tvm.maths import exp, multiply_add
from specc.ir import ops
from specc.ir.recurrence import Recurrence, log_offsets, padded
from specc.runtime.artifact.tables import Row, SlotField

_FLOAT_BYTES = 4
_ByChannel = Callable[[Expr], list[Expr]]  # a tile's vectors for one key channel


class _SlotRow:
    """One sequence's row of the table. A new sequence reads its own slot, which must first be cleared."""

    def __init__(self, k: Kernel, fields: Pointer) -> None:
        source, self.destination, self.first_row, kept, self.drafts, self.accepted = (
            fields[each] for each in SlotField
        )
        self.is_new, self.source = source < 0, k.let(select(source < 0, self.destination, source))
        self.first_draft, self.path = k.let(self.first_row + kept), fields + len(SlotField)


@dataclass(frozen=True)
class _AddressSpace:
    """Pointers as offsets from one base, so that a kernel can choose among them, and LLVM sees them alias."""

    base: Pointer

    def offset(self, pointer: Pointer) -> Expr:
        return div(index(pointer.address()) - index(self.base.address()), _FLOAT_BYTES)

    def of(self, pointer: Pointer) -> Pointer:
        return self.base + self.base.function.let(self.offset(pointer))

    def choose(self, condition: Expr, chosen: Pointer, other: Pointer) -> Pointer:
        return self.base + self.base.function.let(select(condition, self.offset(chosen), self.offset(other)))


@kernel(ops.convolve)
def convolve(
    k: Kernel,
    out: Matrix,
    tail: Matrix,
    log: Matrix,
    x: Matrix,
    weights: Matrix,
    rows: Matrix,
    slot_table: Matrix,
    dilation: int,
) -> None:
    """Each thread has its own columns of every row, so none reads what another overwrites."""
    pitch, space = padded(x.width), _AddressSpace(tail.data)
    reach, columns = tail.width // pitch, [each * LANES for each in k.share_of(index(pitch // LANES))]

    def fill(destination: Pointer, value: Callable[[Expr], Expr]) -> None:
        with k.loop(columns[0], columns[1], LANES) as column:
            destination.set_vector(column, value(column))

    def earlier(own: _SlotRow, row: Expr, back: Expr) -> Pointer:
        """The input that many positions before the row: an ancestor's, a logged one, or in the tail."""
        ancestor, left = k.cell(row), k.cell(back)
        with k.repeat_while(both(left.peek() > 0, ancestor.peek() >= 0)):
            ancestor.set(rows[ancestor.get()][Row.PARENT])
            left.add(-1)
        place = k.let(own.accepted - 1 - left.get())
        logged = log[own.source] + own.path[larger(place, 0)] * pitch
        stored = space.choose(place >= 0, logged, tail[own.source] + (reach + place) * pitch)
        return space.choose(ancestor.get() >= 0, x[ancestor.get()], stored)

    with k.loop(0, slot_table.count) as sequence:
        own = _SlotRow(k, slot_table[sequence])
        with k.when(own.is_new), k.loop(0, reach) as place:
            fill(tail[own.destination] + place * pitch, lambda _: splat(0.0))
        with k.loop(own.first_row, own.first_draft + own.drafts) as row:
            taps = [earlier(own, row, back) for back in range(reach, -1, -dilation)]
            with k.loop(columns[0], columns[1], LANES) as column:
                total = splat(0.0)
                for number, tap in enumerate(taps):
                    total = k.let(
                        multiply_add(k.isa, tap.vector(column), weights[number].vector(column), total)
                    )
                out[row].set_vector(column, total)
        with k.loop(0, reach) as place:  # oldest first, so that each is moved before it is overwritten
            kept = earlier(own, own.first_draft - 1, reach - 1 - place)
            fill(tail[own.destination] + place * pitch, kept.vector)
        with k.loop(0, own.drafts) as draft:
            fill(space.of(log[own.destination] + draft * pitch), x[own.first_draft + draft].vector)


@kernel(ops.scan)
def scan(
    k: Kernel,
    out: Matrix,
    state: Matrix,
    log: Matrix,
    queries: Matrix,
    keys: Matrix,
    values: Matrix,
    decays: Matrix,
    rates: Matrix | None,
    exponents: Matrix | None,
    rows: Matrix,
    slot_table: Matrix,
    spec: Recurrence,
) -> None:
    """Logged rows, kept rows and drafts go through one loop, so they cannot round differently."""
    inputs = [each for each in (keys, values, decays, rates) if each is not None]
    *starts, entry_width = log_offsets(each.width for each in inputs)
    tile = _StateTile(k, spec)
    space, branches = _AddressSpace(state.data), _Branches(k, rows, log.width // entry_width, tile.size)
    tiles = padded(spec.value_width) // tile.columns

    with k.split(slot_table.count * (spec.heads * tiles)) as item:
        own = _SlotRow(k, slot_table[div(item, spec.heads * tiles)])
        number = k.let(mod(item, spec.heads * tiles))
        head, column = k.let(div(number, tiles)), k.let(mod(number, tiles) * tile.columns)
        key_at = k.let(div(head, spec.heads // spec.key_heads) * spec.key_width)
        value_at = k.let(head * spec.value_width + column)
        places = key_at, value_at, value_at if exponents else head * (decays.width // spec.heads), head
        source, kept = (state[slot] + number * tile.size for slot in (own.source, own.destination))
        with k.when(own.is_new), k.loop(0, tile.size, LANES) as at:
            kept.set_vector(at, splat(0.0))
        branches.begin(own)

        with k.loop(-own.accepted, own.first_draft + own.drafts - own.first_row) as step:
            is_logged, row = step < 0, k.let(own.first_row + larger(step, 0))
            entry = log[own.source] + own.path[select(is_logged, own.accepted + step, 0)] * entry_width
            given = [
                space.choose(is_logged, entry + start, each[row]) + place
                for each, start, place in zip(inputs, starts, places, strict=False)
            ]
            before = k.cell(space.offset(space.choose(equal(step, -own.accepted), source, kept)))
            after = k.cell(space.offset(kept))
            with k.when(row >= own.first_draft):
                has_parent, parent, child = branches.tiles(own, row)
                before.set(space.offset(space.choose(has_parent, parent, kept)))
                after.set(space.offset(child))
            ends = space.base + before.get(), space.base + after.get(), source + tile.size
            key, value, decay, *rate = given
            if exponents:
                factors = tile.decay_by_element(decay, exponents, value_at)
            else:
                factors = tile.decay(decay, by_channel=decays.width > spec.heads)
            read = tile.step(*ends, queries[row] + key_at, key, value, factors, *rate)
            with k.when(step >= 0):
                tile.store(out[row] + value_at, read, spec.value_width - column)

    k.barrier()  # every tile has replayed the old log
    with k.split(rows.count) as row:
        own = _SlotRow(k, slot_table[rows[row][Row.SEQUENCE]])
        with k.when(row >= own.first_draft):
            entry = log[own.destination] + (row - own.first_draft) * entry_width
            for each, start in zip(inputs, starts, strict=True):
                copy(k, entry + start, each[row], padded(each.width))


class _Branches:
    """Scratch tiles for drafts. A draft's last child steps in its parent's, so a chain needs only one."""

    def __init__(self, k: Kernel, rows: Matrix, most: int, size: int) -> None:
        self._k, self._rows, self._size, self._scratch = k, rows, size, k.private(most * size)
        # By a row's distance from the anchor.
        self._last_child, self._place = k.private(most + 1, "int32"), k.private(most + 1, "int32")

    def begin(self, own: _SlotRow) -> None:
        with self._k.loop(own.first_draft, own.first_draft + own.drafts) as row:
            self._last_child[self._rows[row][Row.PARENT] - own.first_draft + 1] = row

    def tiles(self, own: _SlotRow, row: Expr) -> tuple[Expr, Pointer, Pointer]:
        """Whether its parent is a draft too, that parent's tile, and its own."""
        draft = row - own.first_draft
        parent = self._k.let(self._rows[row][Row.PARENT] - own.first_draft + 1)
        above = self._place[parent]
        place = self._k.let(select(both(parent > 0, equal(self._last_child[parent], row)), above, draft))
        self._place[draft + 1] = place
        return parent > 0, self._scratch + above * self._size, self._scratch + place * self._size


class _StateTile:
    """Some columns of one head's matrix."""

    def __init__(self, k: Kernel, spec: Recurrence) -> None:
        self._k, self._spec = k, spec
        self.columns = LANES if spec.value_width % (2 * LANES) else 2 * LANES
        self.size, self._vectors = spec.key_width * self.columns, range(0, self.columns, LANES)

    def decay(self, factors: Pointer, by_channel: bool) -> _ByChannel:
        whole = splat(factors[0])
        return lambda channel: [splat(factors[channel]) if by_channel else whole] * len(self._vectors)

    def decay_by_element(self, time_steps: Pointer, exponents: Matrix, column: Expr) -> _ByChannel:
        steps = {at: time_steps.vector(at) for at in self._vectors}
        return lambda channel: [
            exp(self._k, exponents[channel].vector(column + at) * step) for at, step in steps.items()
        ]

    def step(
        self,
        before: Pointer,
        after: Pointer,
        upcoming: Pointer,
        query: Pointer,
        key: Pointer,
        value: Pointer,
        decay: _ByChannel,
        rate: Pointer | None = None,
    ) -> list[Expr]:
        """Returns what the query reads. The `upcoming` tile is fetched meanwhile."""
        k = self._k
        written = [value.vector(at) for at in self._vectors]

        def decayed(channel: Expr) -> list[Expr]:
            pairs = zip(self._vectors, decay(channel), strict=True)
            return [before.vector(channel * self.columns + at) * factor for at, factor in pairs]

        if rate is not None:
            predicted = self._weighted_sum(decayed, key)
            written = [k.let((x - y) * splat(rate[0])) for x, y in zip(written, predicted, strict=True)]

        def updated(channel: Expr) -> list[Expr]:
            weight = splat(key[channel])
            new = [
                k.let(multiply_add(k.isa, weight, gain, old))
                for old, gain in zip(decayed(channel), written, strict=True)
            ]
            for at, each in zip(self._vectors, new, strict=True):
                after.set_vector(channel * self.columns + at, each)
                k.prefetch((upcoming + channel * self.columns + at).address())
            return new

        return self._weighted_sum(updated, query)

    def store(self, destination: Pointer, vectors: Sequence[Expr], room: Expr) -> None:
        """`room` columns of the head are left."""
        k, rest = self._k, self._spec.value_width % LANES
        with k.when(room >= self.columns):
            for at, each in zip(self._vectors, vectors, strict=True):
                destination.set_vector(at, each)
        if rest:
            with k.when(room < self.columns):
                destination.set_vector(0, vectors[0], rest)

    def _weighted_sum(self, terms: _ByChannel, weights: Pointer) -> list[Expr]:
        """Over key channels. Even and odd ones have sums of their own, to hide an addition's latency."""
        k, ways = self._k, 2 - self._spec.key_width % 2
        sums = [[k.cell(splat(0.0)) for _ in self._vectors] for _ in range(ways)]
        with k.loop(0, self._spec.key_width, ways) as first:
            for way, own in enumerate(sums):
                vectors, factor = terms(first + way), splat(weights[first + way])
                for total, each in zip(own, vectors, strict=True):
                    total.set(multiply_add(k.isa, each, factor, total.peek()))
        return [k.let(sum((x.get() for x in rest), even.get())) for even, *rest in zip(*sums, strict=True)]
