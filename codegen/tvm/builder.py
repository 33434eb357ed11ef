"""Builds one TVM function statement by statement, with Python loops as the unroller.

Scalars that index memory are int64 throughout. TVM takes every buffer's base to be 64-byte
aligned, so a `Pointer` keeps its offset apart from its base.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

Expr = Any
LANES = 16
_UNBOUNDED = 1 << 60


@dataclass(frozen=True)
class ThreadBlock:
    lane: Expr
    size: int


THREAD_BLOCK: ContextVar[ThreadBlock | None] = ContextVar("thread_block", default=None)


@contextmanager
def lanes_as_threads(block: ThreadBlock) -> Iterator[None]:
    """The GPU schedule: a vector has one element in each thread of a block, and all compute every scalar."""
    token = THREAD_BLOCK.set(block)
    try:
        yield
    finally:
        THREAD_BLOCK.reset(token)


def lane_count() -> int:
    return block.size if (block := THREAD_BLOCK.get()) else LANES


def own_lane() -> Expr:
    """Where in a vector the running thread's share begins."""
    return index(block.lane if (block := THREAD_BLOCK.get()) else 0)


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype)


def index(value: Expr) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else cast(value, "int64")


def cast(value: Expr, scalar_type: str) -> Expr:
    wanted = _with_lanes_of(value, scalar_type)
    return value if dtype_of(value) == wanted else tirx.Cast(wanted, value)


def bits_as(value: Expr, scalar_type: str) -> Expr:
    return tirx.reinterpret(_with_lanes_of(value, scalar_type), value)


def _with_lanes_of(value: Expr, scalar_type: str) -> str:
    _, separator, lanes = dtype_of(value).partition("x")
    return scalar_type + separator + lanes


def splat(value: Expr, dtype: str = "float32") -> Expr:
    value = tirx.const(value, dtype) if isinstance(value, int | float) else value
    return value if THREAD_BLOCK.get() else tirx.Broadcast(value, LANES)


def like(other: Expr, value: Expr) -> Expr:
    """`value` with the type and lanes of `other`."""
    scalar_type, _, lanes = dtype_of(other).partition("x")
    if isinstance(value, int | float):
        value = tirx.const(value, scalar_type)
    value = cast(value, scalar_type)
    return tirx.Broadcast(value, int(lanes)) if lanes and "x" not in dtype_of(value) else value


def select(condition: Expr, chosen: Expr, other: Expr) -> Expr:
    if isinstance(chosen, int | float):
        chosen = index(chosen) if isinstance(other, int) else like(other, chosen)
    return tirx.Select(condition, chosen, like(chosen, other))


def lane_numbers(first: Expr) -> Expr:
    if block := THREAD_BLOCK.get():
        return cast(index(first), "int32") + block.lane
    return tirx.Ramp(cast(index(first), "int32"), tirx.const(1, "int32"), LANES)


def lanes_below(first: Expr, limit: Expr) -> Expr:
    return lane_numbers(first) < splat(cast(index(limit), "int32"))


def first_lanes(value: Expr, lanes: int, filler: float) -> Expr:
    return value if lanes == lane_count() else select(lanes_below(0, lanes), value, filler)


def equal(left: Expr, right: Expr) -> Expr:
    return tirx.EQ(left, like(left, right))


def differs(left: Expr, right: Expr) -> Expr:
    return tirx.NE(left, like(left, right))


def smaller(left: Expr, right: Expr) -> Expr:
    return tirx.Min(left, like(left, right))


def larger(left: Expr, right: Expr) -> Expr:
    return tirx.Max(left, like(left, right))


def div(left: Expr, right: Expr) -> Expr:
    """Integer division of values that are not negative."""
    return tirx.truncdiv(index(left), index(right))


def mod(left: Expr, right: Expr) -> Expr:
    return tirx.truncmod(index(left), index(right))


def ceil_div(left: Expr, right: Expr) -> Expr:
    return div(left + right - 1, right)


both = tirx.all
either = tirx.any


@dataclass(frozen=True)
class Pointer:
    function: "Function"
    buffer: Any
    dtype: str
    offset: Expr

    def __add__(self, elements: Expr) -> "Pointer":
        return Pointer(self.function, self.buffer, self.dtype, self.offset + index(elements))

    def __getitem__(self, at: Expr) -> Expr:
        """One element, read now. int32 is widened, ready for indexing."""
        value = tirx.BufferLoad(self.buffer, [self.offset + index(at)])
        return self.function.let(index(value) if self.dtype == "int32" else value)

    def __setitem__(self, at: Expr, value: Expr) -> None:
        value = tirx.const(value, self.dtype) if isinstance(value, int | float) else cast(value, self.dtype)
        value = self.function.let(value)
        self.function.synchronise()
        self.function.emit(tirx.BufferStore(self.buffer, value, [self.offset + index(at)]))
        self.function.synchronise()

    def vector(self, at: Expr = 0, lanes: int = LANES) -> Expr:
        return self.function.let(tirx.BufferLoad(self.buffer, [self._ramp(at, lanes)]))

    def set_vector(self, at: Expr, value: Expr, lanes: int | None = None) -> None:
        f = self.function
        if lanes is None or lanes == lane_count():
            own_lanes = int(dtype_of(value).partition("x")[2] or 1)
            f.emit(tirx.BufferStore(self.buffer, value, [self._ramp(at, own_lanes)]))
        elif THREAD_BLOCK.get():
            with f.when(lanes_below(0, lanes)):
                self.set_vector(at, value)
            f.synchronise()
        else:
            value = f.let(value)
            for lane in range(lanes):
                self[at + lane] = tirx.Shuffle([value], [lane])

    def address(self) -> Expr:
        return tirx.reinterpret("uint64", tirx.address_of(tirx.BufferLoad(self.buffer, [self.offset])))

    def _ramp(self, at: Expr, lanes: int) -> Expr:
        if block := THREAD_BLOCK.get():
            return self.offset + index(at) + index(block.lane)
        return tirx.Ramp(self.offset + index(at), index(1), lanes)


class Cell:
    """A mutable value, which LLVM keeps in a register."""

    def __init__(self, function: "Function", initial: Expr) -> None:
        initial = index(initial) if isinstance(initial, int) else initial
        self._function, self._initial = function, initial
        self._buffer = tirx.decl_buffer([1], dtype_of(initial), "cell", scope="local", layout=None)
        function.emit(tirx.AllocBuffer(self._buffer))
        self.set(initial)

    def peek(self) -> Expr:
        """The value at the time the expression is evaluated, as a loop condition needs."""
        return tirx.BufferLoad(self._buffer, [0])

    def get(self) -> Expr:
        return self._function.let(self.peek())

    def set(self, value: Expr) -> None:
        self._function.emit(tirx.BufferStore(self._buffer, like(self._initial, value), [0]))

    def add(self, value: Expr) -> None:
        self.set(self.peek() + value)


class Function:
    """A C-callable function of int64 parameters."""

    def __init__(self, name: str, parameters: int) -> None:
        self.name = name
        self.parameters = [tirx.Var(f"argument{i}", "int64") for i in range(parameters)]
        self._scopes: list[list[Any]] = [[]]
        self.callees: dict[str, None] = {}  # in order
        self._llvm: list[str] = []
        self._is_divergent = False

    def emit(self, statement: Any) -> None:
        self._scopes[-1].append(statement)

    def let(self, value: Expr) -> Expr:
        """Evaluates now. In a cell, since TVM's analyser expands chains of bindings exponentially."""
        return Cell(self, value).peek()

    def cell(self, initial: Expr) -> Cell:
        return Cell(self, initial)

    def pointer(self, aligned_address: Expr, dtype: str) -> Pointer:
        pointer_type = tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global")
        data = tirx.Var("data", pointer_type)
        self.emit(tirx.Bind(data, tirx.reinterpret(pointer_type, cast(aligned_address, "uint64"))))
        buffer = tirx.decl_buffer([index(_UNBOUNDED)], dtype, "memory", data=data, layout=None)
        self.emit(tirx.DeclBuffer(buffer, data=data))
        return Pointer(self, buffer, dtype, index(0))

    def on_stack(self, elements: int, dtype: str) -> Pointer:
        """Of 4-byte elements. TVM would not align them to a line."""
        buffer = tirx.decl_buffer([elements + LANES], dtype, "stack", scope="local", layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        start = index(Pointer(self, buffer, dtype, index(0)).address())
        return self.pointer(ceil_div(start, 4 * LANES) * (4 * LANES), dtype)

    def call(self, name: str, *arguments: Expr, llvm: str | None = None) -> Expr:
        """Calls a function: another of ours, one of libc's, or one that `llvm` defines."""
        if llvm:
            self.link(llvm)
        self.callees[name] = None
        return self.let(index(tirx.call_extern("int32", name, *(index(value) for value in arguments))))

    def link(self, llvm: str) -> None:
        if llvm not in self._llvm:
            self._llvm.append(llvm)

    def prefetch(self, address: Expr, level: int = 2) -> None:
        pointer = tirx.reinterpret("handle", cast(address, "uint64"))
        self.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", pointer, 0, 4 - level, 1)))

    @contextmanager
    def loop(self, start: Expr, stop: Expr, step: Expr = 1) -> Iterator[Expr]:
        counter = tirx.Var("i", "int64")
        start = self.let(index(start))
        trips = self.let(ceil_div(index(stop) - start, step))
        self.synchronise()
        with self._scope() as body:
            yield self.let(start + counter * step)
        self.emit(tirx.For(counter, index(0), trips, tirx.ForKind.SERIAL, _sequence(body)))
        self.synchronise()

    @contextmanager
    def each(self, count: Expr) -> Iterator[Expr]:
        """A loop whose turns are independent, so that a block's threads share them."""
        block = THREAD_BLOCK.get() or ThreadBlock(0, 1)
        with self.divergent(), self.loop(block.lane, count, block.size) as item:
            yield item

    @contextmanager
    def divergent(self) -> Iterator[None]:
        """Inside, a block's threads go their own ways, and do not wait for each other."""
        self.synchronise()
        before, self._is_divergent = self._is_divergent, True
        yield
        self._is_divergent = before
        self.synchronise()

    def synchronise(self) -> None:
        """Around loops and scalar stores, this keeps a block's threads in step, as lanes are."""
        if THREAD_BLOCK.get() and lane_count() > 1 and not self._is_divergent:
            self.emit(tirx.Evaluate(tirx.call_extern("int32", "specc_synchronise")))

    def spans(self, width: int) -> Iterator[tuple[Expr, int]]:
        """Yields a column and how many lanes count: once in a loop of whole vectors, then for the rest."""
        whole = width - width % lane_count()
        if whole:
            with self.loop(0, whole, lane_count()) as column:
                yield column, lane_count()
        if whole < width:
            yield index(whole), width - whole

    @contextmanager
    def repeat_while(self, condition: Expr) -> Iterator[None]:
        with self._scope() as body:
            yield
        self.emit(tirx.While(condition, _sequence(body)))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._scope() as body:
            yield
        self.emit(tirx.IfThenElse(condition, _sequence(body), None))

    @contextmanager
    def _scope(self) -> Iterator[list[Any]]:
        self._scopes.append([])
        yield self._scopes[-1]
        self._scopes.pop()

    def body(self) -> Any:
        return _sequence(self._scopes[0])

    def finish(self) -> tirx.PrimFunc:
        body = _sequence([*self._scopes[0], tirx.Return(tirx.const(0, "int32"))])
        for llvm in self._llvm:
            body = tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(llvm), body)
        function = tirx.PrimFunc(self.parameters, body, tvm.ir.PrimType("int32"))
        return function.with_attr("global_symbol", self.name)


def _sequence(statements: list[Any]) -> Any:
    return tirx.stmt_seq(*statements) if statements else tirx.Evaluate(0)
