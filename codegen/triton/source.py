"""Writing the source of one kernel: its parameters, its lines and its formulas."""

import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Node

from specc.codegen.plan.calls import Shape
from specc.codegen.plan.gpu import GpuKernel, Grid
from specc.codegen.triton.tiles import Tuning, power_of_two
from specc.ir.formulas import Formula
from specc.ir.op import Op
from specc.ir.schemes import is_quantized

HEADER = """import triton
import triton.language as tl

from specc.codegen.triton.kernels import attention, bookkeeping, common, looping, matmul, rowwise
from specc.codegen.triton.kernels import quantized, recurrent, recycling, sampling, scores, trees
"""
_POINTERS = {"float32": "*fp32", "bfloat16": "*bf16", "float16": "*fp16", "int32": "*i32", "number": "i32"}
_SIGNS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_FUNCTIONS = {
    **{name: f"tl.{name}({{}})" for name in ("abs", "exp", "log", "sigmoid", "erf", "sin", "cos", "floor")},
    **{name: f"({{}} {sign} {{}}).to(tl.float32)" for name, sign in _SIGNS.items()},
    **{name: f"{{}} {sign} {{}}" for name, sign in (("add", "+"), ("sub", "-"), ("mul", "*"), ("div", "/"))},
    **{name: f"tl.{name}({{}}, {{}})" for name in ("maximum", "minimum")},
    "neg": "-{}",
    "sqrt": "tl.sqrt_rn({})",
    "rsqrt": "1 / tl.sqrt_rn({})",
    "tanh": "common.tanh({})",
    "pow": "common.power({}, {})",
    "where": "tl.where({} != 0, {}, {})",
}


def starts_early(architecture: str) -> bool:
    """Whether a kernel's blocks start while the one before it still runs. It has been tried only there."""
    return architecture == "sm_90"


@dataclass
class KernelSource:
    """Naming an operand or a region of scratch makes it a parameter."""

    kernel: GpuKernel
    architecture: str
    tuning: Tuning
    warps: int = 4
    registers: int | None = None
    uses_wgmma: bool = True
    waits_itself: bool = False  # for the kernel before it
    continues_row: bool = False  # in a merged launch: the next `each_row` goes on in the last one's blocks
    signature: dict[str, str] = field(default_factory=dict)
    _lines: list[str] = field(default_factory=list)
    _early_lines: list[str] = field(default_factory=list)
    _names: dict[str, str] = field(default_factory=dict)
    _depth: int = 1
    _operands: int = 0

    @property
    def starts_early(self) -> bool:
        return starts_early(self.architecture)

    @property
    def is_empty(self) -> bool:
        return not self._lines

    def operand(self, shape: Shape) -> "TritonMatrix":
        self._operands += 1
        return TritonMatrix(self, self._operands - 1, shape)

    def parameter(self, kind: str, which: Any, dtype: str) -> str:
        name = f"{kind}_{which}"
        if name not in self.signature:
            self.signature[name] = "*u32" if is_quantized(dtype) else _POINTERS[dtype]
            self.kernel.arguments.append((kind, which))
        return name

    def scratch(self, region: str, elements: int, dtype: str = "float32") -> str:
        self.kernel.scratch[region] = 4 * elements
        return self.parameter("scratch", region, dtype)

    def write(self, text: str) -> None:
        """Lines that follow one ending in a colon are inside it, to the end of the kernel or the `block`."""
        for line in textwrap.dedent(text).strip().splitlines():
            self._lines.append("    " * self._depth + line)
        self._depth += text.rstrip().endswith(":")

    def call(self, function: str, *arguments: object) -> None:
        self.write(f"{function}({', '.join(map(str, arguments))})")

    def let(self, text: str) -> str:
        """A name for that expression, which is written once in a `block`. Its terms must not change there."""
        if text not in self._names:
            self._names[text] = f"term{len(self._lines)}"
            self.write(f"{self._names[text]} = {text}")
        return self._names[text]

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        depth, names = self._depth, dict(self._names)
        self.write(header)
        yield
        self._depth, self._names = depth, names

    def before_waiting(self, function: str, *arguments: object) -> None:
        self._early_lines.append(f"    {function}({', '.join(map(str, arguments))})")

    def each_row(self, matrix: "TritonMatrix", tiles: int = 1, warps: int = 4, most: int = Grid.most) -> None:
        """That many blocks for each row. The lines after this know `row` and `tile`."""
        if self.is_empty:
            self.kernel.grid, self.warps = Grid(0), warps
            self.write(f"for row in range(tl.program_id(0), tl.load({matrix.count}), tl.num_programs(0)):")
        grid, self.warps, self._names = self.kernel.grid, max(self.warps, warps), {}
        self.kernel.grid = replace(
            grid, y=grid.y + tiles * (not self.continues_row), most=min(grid.most, most)
        )
        if self.continues_row:
            self._depth = 3
            self.write("tl.debug_barrier()")
        else:
            self._depth = 2
            self.write(f"tile = tl.program_id(1) - {grid.y}\nif (tile >= 0) & (tile < {tiles}):")

    def one_block(self) -> None:
        self.kernel.grid = Grid(most=1)

    def formula(self, formula: Formula, operands: Sequence[str]) -> str:
        """Writes a line for each different part, and returns the name of the whole."""
        names: dict[Formula, str] = {}

        def name(part: Formula) -> str:
            if part not in names:
                if isinstance(part, float):
                    number = repr(part) if math.isfinite(part) else f'float("{part}")'
                    text = f"tl.full([], {number}, tl.float32)"
                else:
                    text = (
                        operands[part[1]]
                        if part[0] == "operand"
                        else _FUNCTIONS[part[0]].format(*map(name, part[1:]))
                    )
                names[part] = f"term{len(self._lines)}"
                self.write(f"{names[part]} = {text}")
            return names[part]

        return name(formula)

    def request(self) -> dict[str, Any]:
        """For `assemble`.

        With no fusion of multiply and add, kernels that differ in their tiles round alike.
        """
        options = {
            "num_warps": self.warps,
            "num_stages": 1,
            "maxnreg": self.registers,
            "enable_fp_fusion": False,
        }
        return {"signature": self.signature, "options": options, "wgmma": self.uses_wgmma}

    def text(self) -> str:
        waits = self.starts_early and not self.waits_itself
        wait = [f"    common.wait_for_previous({self.tuning.overlaps})"] * waits
        header = f"def {self.kernel.name}({', '.join(self.signature)}):"
        return "\n".join(["@triton.jit", header, *self._early_lines, *wait, *self._lines])


@dataclass(frozen=True)
class TritonMatrix:
    source: KernelSource
    number: int
    shape: Shape

    def __str__(self) -> str:
        return self.source.parameter("data", self.number, self.shape.dtype)

    def __getitem__(self, row: str) -> str:
        """A pointer to that row."""
        is_broadcast = self.shape.is_weight and self.shape.capacity == 1
        return f"({self} + {row} * {0 if is_broadcast else self.pitch})"

    def load(self, row: str, columns: str = "columns", mask: str = "mask") -> str:
        widening = "" if self.shape.dtype in ("int32", "float32") else ".to(tl.float32)"
        return f"tl.load({self[row]} + {columns}, {mask}, 0){widening}"

    def store(self, row: str, value: str, columns: str = "columns", mask: str = "mask") -> None:
        if self.shape.dtype not in ("int32", "float32"):
            value = f"common.narrowed({value}, tl.{self.shape.dtype})"
        self.source.call("tl.store", f"{self[row]} + {columns}", value, mask)

    @property
    def live(self) -> str:
        """A lane for each row that it may have, true for those that it has."""
        return f"(tl.arange(0, {power_of_two(self.shape.capacity)}) < tl.load({self.count}))"

    @property
    def count(self) -> str:
        return self.source.parameter("count", self.number, "int32")

    @property
    def width(self) -> int:
        return self.shape.width

    @property
    def pitch(self) -> int:
        return self.shape.pitch


@dataclass(frozen=True)
class WriterTraits:
    """What the fusions may do with a kind of call."""

    side_by_side: bool = False  # it uses `each_row` alone, so it may share a launch with independent others
    follows: tuple[
        str, ...
    ] = ()  # it reads only its own row of what these make, so it may go on in their blocks
    may_narrow: bool = False  # it can store its result in 16 bits
    rounds_input: bool = False  # its first argument meets its second on tensor cores, in that one's precision
    launch_number: int | None = (
        None  # this argument is given at launch, so calls that differ in it share a kernel
    )


# Each kind of call's kernels, in order. A writer takes a source and the call's shapes, and may write nothing.
WRITERS: dict[str, list[Callable[..., None]]] = {}
_TRAITS: dict[str, WriterTraits] = {}


def writes(kind: str, **traits: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """`traits` are fields of `WriterTraits`."""

    def register(writer: Callable[..., None]) -> Callable[..., None]:
        WRITERS.setdefault(kind, []).append(writer)
        _TRAITS[kind] = replace(_TRAITS.get(kind, WriterTraits()), **traits)
        return writer

    return register


def traits_of(node: Node) -> WriterTraits:
    return _TRAITS[node.target.__name__] if isinstance(node.target, Op) else WriterTraits()
