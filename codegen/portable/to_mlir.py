"""A step in torch-mlir's dialect, and lowered to linalg. The weights are the function's last arguments."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from torch_mlir import fx
from torch_mlir.compiler_utils import OutputType, lower_mlir_module

from specc.codegen.portable.steps import Step


def write(step: Step, weights: Sequence[str], weights_file: Path) -> None:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        module = fx.export_and_import(step.exported, output_type=OutputType.TORCH, func_name=step.name)
    weights_file.with_name(f"{step.name}.torch.mlir").write_text(module.operation.get_asm())
    lower_mlir_module(False, OutputType.LINALG_ON_TENSORS, module)
    # In its short form, IREE cannot parse a scatter.
    generic = module.operation.get_asm(print_generic_op_form=True)
    weights_file.with_name(f"{step.name}.linalg.mlir").write_text(generic)
