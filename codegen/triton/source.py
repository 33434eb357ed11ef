"""Writing the source of one kernel: its parameters, its lines and its formulas."""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from specc.codegen.calls import Shape
from specc.codegen.gpu_plan import GpuKernel, Grid
from specc.ir.formulas import Formula
from specc.ir.quantization import BITS

HEADER = """import triton
import triton.language as tl

from specc.codegen.triton.kernels import attention, bookkeeping, common, looping, matmul, rowwise
from specc.codegen.triton.kernels import quantized, sampling, scores, trees
"""
_POINTERS = {"float32": "*fp32", "bfloat16": "*bf16", "float16": "*fp16", "int32": "*i32"}
_POINTERS |= dict.fromkeys(BITS, "*u8")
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


@dataclass
class Source:
    """Naming an operand or a region of scratch makes it a parameter."""

    kernel: GpuKernel
    starts_early: bool  # as the previous kernel's blocks end, before their writes are visible
    warps: int = 4
    stages: int = 1
    registers: int | None = None
    signature: dict[str, str] = field(default_factory=dict)
    _lines: list[str] = field(default_factory=list)
    _depth: int = 1
    _operands: int = 0

    def operand(self, shape: Shape) -> "Matrix":
        self._operands += 1
        return Matrix(self, self._operands - 1, shape)

    def parameter(self, kind: str, which: Any, dtype: str) -> str:
        name = f"{kind}_{which}"
        if name not in self.signature:
            self.signature[name] = _POINTERS[dtype]
            self.kernel.arguments.append((kind, which))
        return name

    def scratch(self, region: str, elements: int, dtype: str = "float32") -> str:
        self.kernel.scratch[region] = 4 * elements
        return self.parameter("scratch", region, dtype)

    def write(self, text: str) -> None:
        """Lines that follow one ending in a colon are inside it, to the end of the kernel."""
        for line in textwrap.dedent(text).strip().splitlines():
            self._lines.append("    " * self._depth + line)
        self._depth += self._lines[-1].endswith(":")

    def call(self, function: str, *arguments: object) -> None:
        self.write(f"{function}({', '.join(map(str, arguments))})")

    def each_row(self, matrix: "Matrix", y: int = 1, z: int = 1, warps: int = 4) -> None:
        """A block for each row, which the lines after this know as `row`."""
        self.kernel.grid, self.warps = Grid(y, z), warps
        self.write(f"row = tl.program_id(0)\nif row < tl.load({matrix.count}):")

    def one_block(self) -> None:
        self.kernel.grid, self.warps = Grid(most=1), 1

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

    def options(self) -> dict[str, Any]:
        # With no fusion of multiply and add, kernels that differ in their tiles still round alike.
        return {
            "num_warps": self.warps,
            "num_stages": self.stages,
            "maxnreg": self.registers,
            "enable_fp_fusion": False,
        }

    def text(self) -> str:
        lines = ["    common.wait_for_previous()"] * self.starts_early + self._lines
        return "\n".join(["@triton.jit", f"def {self.kernel.name}({', '.join(self.signature)}):", *lines])


@dataclass(frozen=True)
class Matrix:
    source: Source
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

    @property
    def count(self) -> str:
        return self.source.parameter("count", self.number, "int32")

    @property
    def width(self) -> int:
        return self.shape.width

    @property
    def pitch(self) -> int:
        return self.shape.pitch


# For each kind of call, its kernels in order. Each takes a `Source` and then the call's shapes.
WRITERS: dict[str, list[Callable[..., None]]] = {}


def writes(kind: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(writer: Callable[..., None]) -> Callable[..., None]:
        WRITERS.setdefault(kind, []).append(writer)
        return writer

    return register


def power_of_two(size: int, least: int = 1, most: int = 1 << 30) -> int:
    return min(max(1 << (size - 1).bit_length(), least), most)


def blocks(size: int, block: int) -> int:
    return -(-size // block)
