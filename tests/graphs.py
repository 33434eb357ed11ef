"""Small hand-built graphs, run by their definitions or as kernels."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch.fx import Graph

from specc.codegen.torch.executor import TorchExecutor, map_weights
from specc.codegen.weights.file import WeightFile
from specc.compiler.backends import toolchain
from specc.compiler.settings import Settings
from specc.ir.graph import add_input, add_weight, call, inputs, outputs, type_of
from specc.ir.op import Op
from specc.ir.program import Program
from specc.ir.types import Type
from specc.ir.weights import WeightTable
from specc.runtime.artifact.plan import GridBound
from specc.runtime.engine.rounds import Extent
from specc.runtime.executors.cpu import NativeExecutor
from specc.runtime.executors.gpu.executor import GpuExecutor
from specc.runtime.executors.memory import Memory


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
    """`kind` is an instruction set, a GPU back end, or None for the ops' definitions."""

    def __init__(self, graph, kind=None, threads=2, pages=4):
        self._results = list(outputs(graph))
        self._is_gpu = kind in ("triton", "tvm")
        choice = (
            {"device": "cuda", "backend": kind}
            if self._is_gpu
            else {"isa": kind}
            if kind
            else {"backend": "torch"}
        )
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            lowered = toolchain(Settings(**choice)).lower(Program({"main": graph}, {}), folder, WeightFile())
            lowered.weights.write(folder, lambda done: None)
            self.plan = plan = lowered.plan
            self.memory = Memory(plan, pages)
            if self._is_gpu:
                bounds = {
                    name: GridBound({"rows": 1 if name in ("rows", "sequences") else 64}, 0, rule.most)
                    for name, rule in plan.bounds.items()
                }
                self._executor = GpuExecutor(folder, replace(plan, bounds=bounds), pages)
            elif kind:
                self._executor = NativeExecutor(folder, plan, self.memory, threads)
            else:
                self._executor = TorchExecutor(plan, self.memory, map_weights(folder, plan))

    def __call__(self, **inputs):
        # Whatever a kernel reads but should not use is then NaN.
        self.memory.arena[:] = 0xFF
        for count in self.memory.counts.values():
            count[0] = 0
        for name, value in inputs.items():
            if name in self.memory.state:
                self.memory.state[name][:] = np.ascontiguousarray(value).view(np.uint8)
            else:
                self.memory.buffers[name][: len(value)] = value
                self.memory.counts[self.plan.buffers[name].extent][0] = len(value)
        if self._is_gpu:
            with self._executor.device.current():
                self._run_on_gpu(with_state=bool(inputs.keys() & self.memory.state.keys()))
        else:
            self._executor.run(["main"], None)
        return {name: self.memory.live(name).copy() for name in self._results if name in self.memory.buffers}

    def _run_on_gpu(self, with_state):
        executor, arena, pool = self._executor, self.memory.arena, self.memory.pool
        device, spaces = executor.device, executor._spaces
        executor.memory.arena[: self.plan.tables_end] = arena[: self.plan.tables_end]
        device.upload(spaces["arena"], arena.ctypes.data, len(arena))
        if with_state:
            device.upload(spaces["pool"], pool.ctypes.data, len(pool))
        rows = max(int(count[0]) for count in self.memory.counts.values())
        executor.run(["main"], Extent(rows, 0, 0, 0, 0, False, self.plan.tables_end))
        device.download(arena.ctypes.data, spaces["arena"], len(arena))
        if with_state:
            device.download(pool.ctypes.data, spaces["pool"], len(pool))
        device.wait()

    def __del__(self):
        if hasattr(self, "_executor"):
            self._executor.close()


def assert_agree(graph, kind, batches, tolerance=2e-5, pages=4, cleaned=lambda results: None):
    kernels, definitions = Runner(graph, kind, threads=3, pages=pages), Runner(graph, pages=pages)
    for given in batches:
        found, expected = kernels(**given), definitions(**given)
        cleaned(found), cleaned(expected)
        assert expected
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], tolerance, tolerance, err_msg=name)


def apply(passes, graph, driver):
    """The ops that are left, once the results are seen to be unchanged."""
    generator = np.random.default_rng(0)
    values = {
        name: generator.normal(size=(5, type_.width))
        if type_.dtype == "float32"
        else np.full((5, type_.width), 3)
        for name, type_ in ((name, type_of(node)) for name, node in inputs(graph).items())
    }
    before = Runner(graph)(**values)
    after = Runner(driver.run(passes, graph))(**values)
    assert before
    for name in before:
        np.testing.assert_allclose(after[name], before[name], rtol=1e-5, atol=1e-5)
    return op_names(graph)
