"""CPU attention alone at a long context, on one thread, beside its two floors. The cache is random."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from report import print_table
from torch.fx import Graph

from specc.codegen.weights.file import WeightFile
from specc.compiler.backends import toolchain
from specc.compiler.settings import Settings
from specc.ir import ops
from specc.ir.attention import Attention, KvHeads
from specc.ir.graph import add_input, call
from specc.ir.program import Program
from specc.ir.types import PAGE_SIZE, Type, paged
from specc.runtime.artifact.plan import CpuPlan
from specc.runtime.executors.cpu import NativeExecutor
from specc.runtime.executors.memory import Memory

# Query heads, KV heads and their width.
SHAPES = {"32/32x64": (32, 32, 64), "9/3x64": (9, 3, 64), "16/2x128": (16, 2, 128)}
CACHES = {"f32": (0, "float32"), "f16": (0, "float16"), "int16": (16, "int32"), "int8": (8, "int32")}
MOST_ROWS = 288
POOL_BYTES = 160 << 20  # calls take turns at sequences, so that none is found in the CPU's caches


class Layer:
    def __init__(self, shape: str, cache: str, positions: int, isa: str | None) -> None:
        (self.query_heads, count, self.width), (bits, dtype) = SHAPES[shape], CACHES[cache]
        heads, graph, self.positions = KvHeads(count, self.width, self.width, bits=bits), Graph(), positions
        self.pages = -(-positions // PAGE_SIZE)
        self.bytes = positions * heads.slot_width * (2 if dtype == "float16" else 4)
        self.sequences, self.turn = -(-POOL_BYTES // self.bytes), 0
        rows = add_input(graph, "rows", Type("rows", MOST_ROWS, 4, "int32"))
        table = add_input(graph, "page_table", Type("sequences", 1, self.pages, "int32"))
        queries = add_input(graph, "queries", Type("rows", MOST_ROWS, self.query_heads * self.width))
        new = add_input(graph, "new", Type("rows", MOST_ROWS, count * self.width))
        state = add_input(graph, "cache", paged(heads.slot_width, dtype))
        state = call(graph, ops.write_cache, state, new, new, rows, table, heads)
        out = call(graph, ops.attention, queries, state, rows, table, Attention(heads, self.width**-0.5))
        graph.output({"out": out, "cache": state})
        with tempfile.TemporaryDirectory() as name:
            lowered = toolchain(Settings(isa=isa)).lower(
                Program({"main": graph}, {}), Path(name), WeightFile()
            )
            lowered.weights.write(Path(name), lambda done: None)
            assert isinstance(lowered.plan, CpuPlan)
            self.memory = Memory(lowered.plan, self.sequences * self.pages)
            self.executor = NativeExecutor(Path(name), lowered.plan, self.memory, 1)
        for values in (self.memory.buffers["queries"], self.memory.buffers["new"]):
            values[:] = np.random.default_rng(0).normal(size=values.shape) * 1.5
        self.seconds(PAGE_SIZE, PAGE_SIZE)
        self.memory.state["cache"][1:] = self.memory.state["cache"][0]

    def seconds(self, rows: int, end: int) -> float:
        """Of CPU time, to write and attend for the rows before position `end`."""
        buffers, counts, positions = self.memory.buffers, self.memory.counts, np.arange(end - rows, end)
        buffers["rows"][:rows] = np.stack([0 * positions, positions, positions, 0 * positions - 1], 1)
        buffers["page_table"][0] = self.turn % self.sequences * self.pages + np.arange(self.pages)
        counts["rows"][0], counts["sequences"][0], self.turn = rows, 1, self.turn + 1
        began = time.thread_time()
        self.executor.run(["main"], None)
        return time.thread_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--caches", nargs="+", choices=CACHES, default=list(CACHES)[1:])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, MOST_ROWS])
    parser.add_argument("--positions", type=int, default=8000)
    parser.add_argument("--isa")
    parser.add_argument("--bandwidth", type=float, required=True, help="of one core, in GB/s")
    parser.add_argument("--peak", type=float, required=True, help="1e9 float multiply-adds a second")
    arguments, table = parser.parse_args(), []
    for shape in arguments.shapes:
        for cache in arguments.caches:
            layer, end = Layer(shape, cache, arguments.positions, arguments.isa), arguments.positions
            peak = arguments.peak * 1e9 * (2 if CACHES[cache][0] else 1)  # a lane takes two 16-bit products
            for rows in arguments.rows:
                seconds = min(layer.seconds(rows, end) for _ in range(max(3, 40 // rows)))
                products = 2 * layer.query_heads * layer.width * rows * (end - (rows - 1) / 2)
                floors = layer.bytes / (arguments.bandwidth * 1e9), products / peak
                times = (f"{each * 1e3:.3f}" for each in (seconds, *floors))
                table.append([shape, cache, rows, *times, f"{seconds / max(floors):.2f}"])
            layer.executor.close()
    print_table(
        ["Heads", "Cache", "Rows", "ms", "Memory floor", "Arithmetic floor", "Over the larger"], table
    )


if __name__ == "__main__":
    main()
