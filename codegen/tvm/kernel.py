"""What the author of a kernel works with: its operands, its thread and its scratch memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from specc.codegen.plan.calls import Shape
from specc.codegen.plan.layout import ALIGNMENT, round_up
from specc.codegen.tvm.builder import Expr, Function, Pointer, div
from specc.codegen.tvm.isa import Isa
from specc.ir.op import Op
from specc.ir.schemes import is_quantized
from specc.ir.types import ITEM_BYTES

# The words of `struct worker` in replay.c.
_THREAD, _THREADS, _PRIVATE, _SHARED = range(4)


@dataclass(frozen=True)
class Matrix:
    shape: Shape
    data: Pointer
    _count: Pointer

    @property
    def width(self) -> int:
        return self.shape.width

    @property
    def count(self) -> Expr:
        return self._count[0]

    def set_count(self, count: Expr) -> None:
        self._count[0] = count

    def __getitem__(self, row: Expr) -> Pointer:
        is_broadcast = self.shape.is_weight and self.shape.capacity == 1
        return self.data if is_broadcast else self.data + row * self.shape.pitch


@dataclass
class Library:
    """What a kernel needs beside its own code: routines, and scratch."""

    isa: Isa
    routines: dict[str, tuple[int, Callable[..., None]]] = field(default_factory=dict)
    private_bytes: int = 0
    shared_bytes: int = 0

    def routine(self, name: str, parameters: int, write: Callable[..., None]) -> str:
        """A function that kernels share, so its name and the instruction set must decide its code."""
        self.routines[name] = parameters, write
        return name

    def written(self, name: str) -> Function:
        parameters, write = self.routines[name]
        function = Function(name, parameters)
        write(function, *function.parameters)
        return function


class Kernel(Function):
    """Every thread calls it, with two words for each operand: where it is, and where its row count is."""

    def __init__(self, name: str, library: Library) -> None:
        super().__init__(name, 2)
        self.library, self.isa = library, library.isa
        self._operands, self._worker = (self.pointer(each, "int64") for each in self.parameters)
        self.thread, self.threads = self._worker[_THREAD], self._worker[_THREADS]
        self._operand_count = self._private_bytes = 0

    def operand(self, shape: Shape) -> Matrix:
        words = self._operands + 2 * self._operand_count
        self._operand_count += 1
        return Matrix(
            shape, self.pointer(words[0], storage_type(shape.dtype)), self.pointer(words[1], "int32")
        )

    def private(self, elements: int, dtype: str = "float32") -> Pointer:
        """Scratch of this thread's own, with room for a vector past its end."""
        pointer = self.pointer(self._worker[_PRIVATE] + self._private_bytes, dtype)
        self._private_bytes += round_up(elements * ITEM_BYTES[dtype], ALIGNMENT) + ALIGNMENT
        self.library.private_bytes = max(self.library.private_bytes, self._private_bytes)
        return pointer

    def visible(self, elements: int, dtype: str) -> tuple[Pointer, Callable[[Expr], Pointer]]:
        """As `private`, and where each thread has its own, to be read after a barrier."""
        start = self._worker[_PRIVATE] + self._private_bytes
        # The threads' scratch lies in order, and the shared scratch after it.
        pitch = div(self._worker[_SHARED] - self._worker[_PRIVATE], self.threads - self.thread)
        return self.private(elements, dtype), lambda thread: self.pointer(
            start + (thread - self.thread) * pitch, dtype
        )

    def shared(self, size: int) -> Expr:
        """The address of scratch that all threads see."""
        self.library.shared_bytes = max(self.library.shared_bytes, size)
        return self._worker[_SHARED]

    def barrier(self) -> None:
        self.call("specc_barrier", self.parameters[1])

    def share_of(self, count: Expr) -> tuple[Expr, Expr]:
        """This thread's part of `range(count)`. Thread 0 gets a lone item."""
        first, end = (div(count * (self.thread + i) + self.threads - 1, self.threads) for i in (0, 1))
        return self.let(first), self.let(end)

    @contextmanager
    def split(self, count: Expr) -> Iterator[Expr]:
        with self.loop(*self.share_of(count)) as item:
            yield item

    @contextmanager
    def meet_and_balance(self, count: Expr) -> Iterator[Expr]:
        """A barrier, then `balance`."""
        with self.balance(count, meet=True) as item:
            yield item

    @contextmanager
    def balance(self, count: Expr, meet: bool = False) -> Iterator[Expr]:
        """`split`, except that a thread which finishes early helps the others. Once between barriers."""
        worker = self.parameters[1]
        self.call("specc_claim", worker, *self.share_of(count))
        if meet:
            self.barrier()
        item = self.cell(self.call("specc_take", worker))
        with self.repeat_while(item.peek() >= 0):
            yield item.get()
            item.set(self.call("specc_take", worker))


def storage_type(dtype: str) -> str:
    return "uint8" if is_quantized(dtype) else "uint16" if dtype == "bfloat16" else dtype


@dataclass(frozen=True)
class Emitter:
    """`write` takes the kernel, the results that are not updates in place, then the op's arguments."""

    write: Callable[..., None]
    is_serial: bool
    changes_gate: bool


EMITTERS: dict[Op, Emitter] = {}


def kernel(
    op: Op, *, serial: bool = False, changes_gate: bool = False
) -> Callable[[Callable[..., None]], Any]:
    """A `serial` kernel runs on thread 0 alone. One that `changes_gate` recounts the rows that it reads."""
    return lambda write: EMITTERS.setdefault(op, Emitter(write, serial, changes_gate)).write
