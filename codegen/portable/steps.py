"""The two functions that are written, `prefill` and `round`, and what they take and give."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from specc.codegen.portable.round import PortableRound
from specc.ir import ops
from specc.ir.graph import calls
from specc.ir.program import Program
from specc.ir.types import PAGE_SIZE
from specc.ir.weights import dtype_name

CHUNK = 32  # prompt tokens in one call of `prefill`


@dataclass(frozen=True)
class Step:
    """Its function takes `inputs` and then the weights, in order."""

    name: str
    inputs: list[str]
    outputs: list[str]
    exported: ExportedProgram


class Steps:
    def __init__(self, program: Program, context: int) -> None:
        self._program, self._context = program, context
        self._block = 1 + len(calls(program.entries[program.schedules["round"][-1]], ops.append_candidates))
        length = context + CHUNK + 2 * self._block  # with room for rows that are not real
        # Only their shapes are read.
        self.state = {"position": _whole(1), "absorbed": _whole(1), "block": _whole(self._block)} | {
            name: _whole(length, 1)
            if type_.dtype == "int32"
            else torch.empty(length, type_.width // PAGE_SIZE)
            for name, type_ in program.state().items()
            if type_.extent != "table"
        }
        graphs = {name: program.entries[name] for name in program.schedules["round"]}
        self.weights = {
            name: each.exact()
            .to(torch.int64 if each.dtype == "int32" else torch.float32, copy=True)
            .contiguous()
            for name, each in Program(graphs, {}).weights().items()
        }
        options = {"temperature": torch.zeros(1), "seed": _whole(2)}
        chunk = {"tokens": _whole(CHUNK), "length": _whole(1), "next_token": _whole(1)}
        self._inputs = {"prefill": chunk | options | self.state, "round": options | self.state}
        self._outputs = ["committed", "count", *self.state]

    def function(self, name: str) -> nn.Module:
        return _Function(self._program, [*self._inputs[name], *self.weights], self._outputs)

    def traced(self) -> list[Step]:
        steps = []
        for name, inputs in self._inputs.items():
            exported = torch.export.export(self.function(name), (*inputs.values(), *self.weights.values()))
            steps.append(Step(name, list(inputs), list(map(self._output_name, self._outputs)), exported))
        return steps

    def interface(self) -> dict[str, Any]:
        return {
            "format": "specc-interface",
            "format_version": 1,
            "context": self._context,
            "chunk": CHUNK,
            "drafts": self._block - 1,
            "state": _described(self.state),
            "inputs": {name: list(inputs) for name, inputs in self._inputs.items()},
            "outputs": list(map(self._output_name, self._outputs)),
            "weights": list(self.weights),
        }

    def _output_name(self, name: str) -> str:
        return f"new_{name}" if name in self.state else name


class _Function(nn.Module):
    def __init__(self, program: Program, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self._program, self._inputs, self._outputs = program, inputs, outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        round_ = PortableRound(dict(zip(self._inputs, tensors, strict=True)))
        for entry in self._program.schedules["round"]:
            round_.run(self._program.entries[entry])
        return tuple(round_.values[name] for name in self._outputs)


def _whole(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int64)


def _described(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: {"shape": list(each.shape), "dtype": dtype_name(each)} for name, each in tensors.items()}
