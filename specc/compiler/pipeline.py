"""The whole of `compile`: read, capture, rewrite, fuse, lower, check and seal."""

import copy
import os
from pathlib import Path
from typing import Any

from specc.codegen.portable.emit import emit, require
from specc.codegen.weights.file import WeightFile
from specc.compiler.backends import toolchain
from specc.compiler.building import CapturedTarget, Progress, draft_count
from specc.compiler.probe import probe
from specc.compiler.settings import Settings
from specc.drafters.protocol import Drafter
from specc.drafters.reading import read_pair
from specc.ir.errors import CompileError
from specc.passes.driver import Observer
from specc.passes.observers.dumps import Dumps
from specc.passes.observers.number_check import NumberCheck
from specc.runtime.artifact import Artifact, seal, staged
from specc.runtime.errors import SpeccError
from specc.runtime.loading import open_engine
from specc.runtime.model import Model


def compile_artifact(
    model: Any,
    *,
    draft: Any = None,
    output: Path,
    tokenizer: Any = None,
    trust_code: bool = False,
    progress: Progress | None = None,
    check_passes: bool = False,
    dump_ir: str | os.PathLike[str] | None = None,
    observed: bool = False,
    **options: Any,
) -> bool:
    """Returns whether this machine can run the artifact.

    `options` are the fields of `Settings`. With `observed`, the host can read the drafter's logits.
    """
    report = progress or (lambda stage, fraction: None)
    try:
        tools = toolchain(settings := Settings(**options))
        require(settings.formats)
        if dump_ir and Path(dump_ir).resolve().is_relative_to(output.expanduser().resolve()):
            raise CompileError(
                "--dump-ir lies inside the output, which is replaced whole; choose another folder"
            )
        with staged(output) as folder:
            observers: list[Observer] = [Dumps(Path(dump_ir))] if dump_ir else []
            report("Reading the models", 0.02)
            source, drafter = read_pair(model, draft, tokenizer, trust_code)
            draft_count(drafter := _overridden(drafter, settings), settings)  # to refuse before the long part
            report("Capturing the target", 0.1)
            target = CapturedTarget(source, settings)
            build = target.build(
                drafter, settings, report, observers + [NumberCheck()] * check_passes, observed
            )
            for observer in observers:
                for name, graph in build.program.entries.items():
                    observer(f"the entry point {name}", graph, None, 0)
            report("Checking the rewrite", 0.55)
            target.check_rewrite(build)
            if settings.formats:
                report("Writing the round for other toolchains", 0.6)
                emit(build.program, target.context, build.manifest["end_ids"], settings.formats, folder)
            report("Generating kernels", 0.7)
            lowered = target.lower(build, tools, folder, WeightFile())
            lowered.weights.write(folder, lambda done: report("Packing the weights", 0.75 + 0.15 * done))
            if tools.runs_here:
                report("Checking the kernels", 0.9)
                target.check_kernels(build, folder, lowered)
            if drafter.is_learned and tools.runs_here:
                report("Probing the drafter", 0.93)
                unsealed = Artifact.unsealed(folder, build.manifest)
                with Model(unsealed, open_engine(unsealed)) as compiled:
                    build.manifest["probe"] = probe(compiled, drafter.target_name)
            report("Sealing the artifact", 0.97)
            seal(folder, build.manifest)
    except CompileError as error:
        raise SpeccError(str(error)) from error
    return tools.runs_here


def _overridden(drafter: Drafter, settings: Settings) -> Drafter:
    drafter = copy.copy(drafter)  # a caller's own stays as it is
    if settings.slot_layout:
        if drafter.slot_layout is None:
            raise CompileError(f"the drafter ({drafter.kind}) has no block of slots; leave --slot-layout out")
        drafter.slot_layout = settings.slot_layout
    return drafter
