"""Writes the files of `--emit`. Both formats read one file of weights."""

import importlib
import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import save_file

from specc.codegen.portable.steps import Steps
from specc.ir.errors import CompileError
from specc.ir.program import Program

INTERFACE_FILE, WEIGHTS_FILE = "interface.json", "weights.safetensors"
FORMATS = {"mlir": ("torch_mlir", "torch-mlir"), "onnx": ("onnxscript", "onnxscript")}  # module, and package


def require(formats: Sequence[str]) -> None:
    for name in formats:
        module, package = FORMATS[name]
        if importlib.util.find_spec(module) is None:
            raise CompileError(
                f"--emit {name} needs a package that is missing; pip install {package}, "
                f"or specc with its {name} extra"
            )


def emit(program: Program, context: int, end_ids: list[int], formats: Sequence[str], folder: Path) -> None:
    program.refuse_recurrent_state("--emit", "leave it out")
    steps = Steps(program, context)
    save_file(steps.weights, folder / WEIGHTS_FILE)
    (folder / INTERFACE_FILE).write_text(
        json.dumps(steps.interface() | {"end_ids": end_ids}, indent=1) + "\n"
    )
    for step in steps.traced():
        for name in formats:
            writer = importlib.import_module(f"specc.codegen.portable.to_{name}")
            writer.write(step, list(steps.weights), folder / WEIGHTS_FILE)
