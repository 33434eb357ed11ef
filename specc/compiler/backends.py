"""Chooses the code generator for a compile's settings, and finds what it needs before any model is read."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from specc.codegen.plan.architectures import ARCHITECTURES
from specc.codegen.plan.lowered import Lowered
from specc.codegen.torch.lower import lower as lower_for_torch
from specc.codegen.tvm.isa import ISAS, best_isa
from specc.codegen.weights.file import WeightFile
from specc.compiler.settings import Settings
from specc.ir.errors import CompileError
from specc.ir.program import Program
from specc.runtime.artifact.plan import GpuPlan
from specc.runtime.executors.gpu.driver import Device, NoGpuError
from specc.runtime.executors.gpu.executor import runs_on
from specc.runtime.executors.machine import cpu_features


@dataclass(frozen=True)
class Toolchain:
    """Programs that are lowered with the same `WeightFile` share it."""

    lower: Callable[[Program, Path, WeightFile], Lowered]
    runs_here: bool
    isa: str | None = None
    arch: str | None = None


def toolchain(settings: Settings) -> Toolchain:
    backend = settings.chosen_backend
    if backend == "torch":
        return Toolchain(lambda program, folder, weights: lower_for_torch(program, weights), runs_here=True)
    return _for_gpu(backend, settings) if settings.device == "cuda" else _for_cpu(settings.isa)


def _require(module: str, package: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise CompileError(f"the {module} back end needs a package that is missing; pip install {package}")


def _for_cpu(name: str | None) -> Toolchain:
    _require("tvm", "apache-tvm")
    from specc.codegen.tvm.link import require_compiler_for
    from specc.codegen.tvm.lower import lower

    isa = ISAS[name] if name else best_isa(cpu_features())
    require_compiler_for(isa)

    def lower_here(program: Program, folder: Path, weights: WeightFile) -> Lowered:
        return lower(program, isa, folder, weights)

    return Toolchain(lower_here, cpu_features().issuperset(isa.features), isa=isa.name)


def _for_gpu(backend: str, settings: Settings) -> Toolchain:
    named, choices = settings.arch, ", ".join(ARCHITECTURES)
    try:
        device = Device()
    except NoGpuError as error:
        if named is None:
            raise CompileError(
                f"{error}; use --device cpu, or compile for one with --arch ({choices})"
            ) from error
        usable = []
    else:
        device.close()
        usable = [each for each in ARCHITECTURES if runs_on(each, device)]
        if not (named or usable):
            raise CompileError(f"this GPU is sm_{device.major}{device.minor}; specc compiles for {choices}")
    architecture = named or usable[-1]
    lower: Callable[[Program, str, Path, WeightFile], Lowered]
    if backend == "triton":
        _require("triton", "triton, or specc with its cuda extra")
        from specc.codegen.triton import lower as with_triton
        from specc.codegen.triton import tiles

        lower = partial(with_triton.lower, tuning=tiles.TUNINGS[settings.tuning or tiles.DEFAULT_TUNING])
    else:
        _require("tvm", "apache-tvm")
        from specc.codegen.tvm.cuda.lower import lower, nvcc

        nvcc()

    def lower_within_limits(program: Program, folder: Path, weights: WeightFile) -> Lowered:
        lowered = lower(program, architecture, folder, weights)
        assert isinstance(lowered.plan, GpuPlan)
        for name, kernel in lowered.plan.kernels.items():
            if kernel.shared > ARCHITECTURES[architecture]:
                raise CompileError(
                    f"the kernel {name} needs too much shared memory at these sizes; try --backend tvm"
                )
        return lowered

    return Toolchain(lower_within_limits, architecture in usable, arch=architecture)
