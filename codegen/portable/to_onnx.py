"""A step as an ONNX model, whose initializers point into the file of weights."""

import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import onnx_ir
import torch
from onnx_ir.passes import common

from specc.codegen.portable.steps import Step

OPSET = 20


def write(step: Step, weights: Sequence[str], weights_file: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it remarks on packages that nothing here uses
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            step.exported,
            input_names=[*step.inputs, *weights],
            output_names=step.outputs,
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    assert program
    model, spans = program.model, _spans(weights_file)
    model.graph.name = step.name
    for value in list(model.graph.inputs[len(step.inputs) :]):
        assert value.name and value.dtype and value.shape
        model.graph.inputs.remove(value)
        value.const_value = onnx_ir.ExternalTensor(
            weights_file.name, *spans[value.name], value.dtype, shape=value.shape, name=value.name
        )
        model.graph.register_initializer(value)
    _name_the_casts(model.graph)
    common.RemoveUnusedNodesPass()(model)
    common.ClearMetadataAndDocStringPass()(model)  # it holds stack traces, with this machine's paths
    onnx_ir.save(model, weights_file.with_name(f"{step.name}.onnx"))


def _name_the_casts(graph: onnx_ir.Graph) -> None:
    """ONNX Runtime prints a warning for each CastLike of a constant."""
    for node in graph:
        if node.op_type != "CastLike" or (like := node.inputs[1]) is None:
            continue
        constant = onnx_ir.convenience.get_const_tensor(like)
        if dtype := like.dtype if constant is None else constant.dtype:
            node.op_type = "Cast"
            node.attributes.add(onnx_ir.AttrInt64("to", dtype))
            node.resize_inputs(1)


def _spans(path: Path) -> dict[str, tuple[int, int]]:
    """The offset and the length of each tensor in a safetensors file."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        spans = {name: each["data_offsets"] for name, each in header.items()}
        return {name: (file.tell() + start, end - start) for name, (start, end) in spans.items()}
