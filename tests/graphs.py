"""Small hand-built graphs, run by their definitions or as kernels."""

import tempfile
from pathlib import Path

import numpy as np
from torch.fx import Graph

from specc.codegen.torch.executor import TorchExecutor, map_weights
from specc.codegen.torch.lower import lower as lower_for_torch
from specc.codegen.tvm.isa import ISAS
from specc.codegen.tvm.lower import lower
from specc.ir.graph import add_input, add_weight, call
from specc.ir.op import Op
from specc.ir.program import Program
from specc.ir.types import Type
from specc.ir.weights import WeightTable
from specc.runtime.machine import machine_name
from specc.runtime.memory import Memory
from specc.runtime.native import NativeExecutor


class Builder:
    def __init__(self):
        self.graph, self.weights = Graph(), WeightTable()

    def input(self, name, width, dtype="float32", extent="rows"):
        return add_input(self.graph, name, Type(extent, 40, width, dtype))

    def weight(self, tensor, dtype="float32"):
        return add_weight(self.graph, self.weights.add(tensor, dtype=dtype))

    def __call__(self, op, *arguments):
        return call(self.graph, op, *arguments)

    def finish(self, **results):
        self.graph.output(results)
        return self.graph


def op_names(graph):
    return [node.target.__name__ for node in graph.nodes if isinstance(node.target, Op)]


class Runner:
    """With no `isa`, the ops' definitions run."""

    def __init__(self, graph, isa=None, threads=2):
        program = Program({"main": graph}, {})
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            lowered = lower(program, ISAS[isa], folder) if isa else lower_for_torch(program)
            lowered.weights.write(folder, lambda done: None)
            self._plan = plan = lowered.plan | {"machine": machine_name()}
            self.memory = Memory(plan, pages=4)
            if isa:
                self._executor = NativeExecutor(folder, plan, self.memory, threads)
            else:
                self._executor = TorchExecutor(plan, self.memory, map_weights(folder, plan))

    def __call__(self, **inputs):
        # Whatever a kernel reads but should not use is then NaN.
        self.memory.arena[max(self._plan["counts"].values()) + 4 :] = 0xFF
        for name, value in inputs.items():
            if name in self.memory.state:
                self.memory.state[name][:] = np.ascontiguousarray(value).view(np.uint8)
            else:
                self.memory.buffers[name][: len(value)] = value
                self.memory.counts[self._plan["buffers"][name]["extent"]][0] = len(value)
        self._executor.run("main")
        return {name: self.memory.live(name).copy() for name in self.memory.buffers if name not in inputs}

    def __del__(self):
        if hasattr(self, "_executor"):
            self._executor.close()
