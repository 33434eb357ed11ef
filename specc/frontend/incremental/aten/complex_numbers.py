"""Just enough for rotary embeddings written as a complex product."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import op_name
from specc.frontend.incremental.cells import Unsupported
from specc.frontend.incremental.translation import Translation, by_name, reads, rule
from specc.ir.formulas import operand


@dataclass(frozen=True)
class Complex:
    real: Tensor
    imaginary: Tensor


@rule("view_as_complex")
@by_name
def view_as_complex(t: Translation, node: Node, input: Node) -> Complex:
    return Complex(*t.cells(input).unbind(-1))


@reads(Complex)
def on_complex(t: Translation, node: Node) -> Any:
    if op_name(node) == "view_as_real":
        value = t.values[node.all_input_nodes[0]]
        return torch.stack([value.real, value.imaginary], -1)
    if op_name(node) != "mul" or len(node.all_input_nodes) != 2:
        raise Unsupported("has no lowering on complex numbers")
    x, y = (
        t.values.get(each) or Complex(t.looked_up(each, torch.real), t.looked_up(each, torch.imag))
        for each in node.all_input_nodes
    )
    first, second = ("mul", operand(0), operand(1)), ("mul", operand(2), operand(3))
    return Complex(
        t.emit.pointwise(("sub", first, second), x.real, y.real, x.imaginary, y.imaginary),
        t.emit.pointwise(("add", first, second), x.real, y.imaginary, x.imaginary, y.real),
    )
