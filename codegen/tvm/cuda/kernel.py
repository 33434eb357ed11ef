"""A kernel whose "threads" are CUDA's blocks, and whose lanes are the threads of a block."""

from typing import Any

import tvm
from tvm import tirx

from specc.codegen.plan.calls import Shape
from specc.codegen.plan.gpu import GpuKernel, Grid
from specc.codegen.plan.layout import ALIGNMENT, round_up
from specc.codegen.tvm.builder import Expr, Function, Pointer, ThreadBlock, index
from specc.codegen.tvm.kernel import Kernel, Matrix, storage_type
from specc.ir.types import ITEM_BYTES

THREADS, WARP = 128, 32
_MOST_BLOCKS = 64  # of a kernel that loops over its rows; each has scratch of its own


class CudaKernel(Kernel):
    def __init__(self, name: str, is_serial: bool) -> None:
        Function.__init__(self, name, 0)
        self._axes = {
            axis: tirx.Var(axis.replace(".", "_"), "int32")
            for axis in ("threadIdx.x", "blockIdx.x", "blockIdx.y")
        }
        self.block = ThreadBlock(self._axes["threadIdx.x"], 1 if is_serial else THREADS)
        self.lane, self.thread, self.tile = (index(each) for each in self._axes.values())
        self.threads = index(tirx.call_pure_extern("int32", "SPECC_BLOCKS"))
        self.launch = GpuKernel(name, Grid(most=1 if is_serial else _MOST_BLOCKS))
        self._private_bytes, self._operand_count = 0, 0
        self._scratch = self._parameter("scratch", "private")

    def operand(self, shape: Shape) -> Matrix:
        data, count = (self._parameter(kind, self._operand_count) for kind in ("data", "count"))
        self._operand_count += 1
        return Matrix(shape, self.pointer(data, storage_type(shape.dtype)), self.pointer(count, "int32"))

    def private(self, elements: int, dtype: str = "float32") -> Pointer:
        size = round_up((elements + THREADS) * ITEM_BYTES[dtype], ALIGNMENT)
        pointer = self.pointer(self._scratch + self._private_bytes + self.thread * size, dtype)
        self._private_bytes += size * self.launch.grid.most
        return pointer

    def device_function(self, target: Any) -> tirx.PrimFunc:
        self.launch.scratch["private"] = self._private_bytes
        body = self.body()
        for axis, variable in self._axes.items():
            # Only the block's size is compiled in; the launch gives the grid's.
            extent = tirx.const(self.block.size if axis == "threadIdx.x" else 1 << 30, "int32")
            body = tirx.AttrStmt(
                tirx.IterVar(tvm.ir.Range(0, extent), variable, 1, axis), "thread_extent", extent, body
            )
        attributes = {"global_symbol": self.name, "target": target, "calling_conv": 2}
        return tirx.PrimFunc(self.parameters, body).with_attr(attributes)

    def _parameter(self, kind: str, which: object) -> Expr:
        self.parameters.append(tirx.Var(f"{kind}_{which}", "int64"))
        self.launch.arguments.append((kind, which))
        return self.parameters[-1]
