"""The whole compiler, as one list."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from specc.codegen.weights.file import WeightFile
from specc.compiler.artifacts import Progress
from specc.compiler.compilation import Compilation, SharedWork
from specc.compiler.phases import artifact, round, target
from specc.compiler.settings import Settings
from specc.compiler.threads import limited_threads
from specc.drafters.mtp import Mtp
from specc.drafters.ngram import Ngram
from specc.frontend.sources.messages import unforeseen
from specc.ir.errors import CompileError
from specc.ir.program import Program
from specc.runtime.errors import SpeccError


@dataclass(frozen=True)
class Phase:
    run: Callable[[Compilation], None]
    label: str
    share: int  # of a typical compile's time, for the progress bar


PHASES = (
    Phase(artifact.find_tools, "Starting the compiler", 1),
    # From files to a graph of the target over new tokens and a KV cache.
    Phase(target.choose_passes, "Starting the compiler", 1),
    Phase(target.read_models, "Reading the models", 8),
    Phase(target.capture, "Capturing the target", 15),
    Phase(target.choose_defaults, "Capturing the target", 1),
    Phase(target.add_kv_cache, "Rewriting the target", 8),
    # From that and the drafter to one program: verify, accept, commit, draft.
    Phase(round.build_verify_and_accept, "Rewriting the target", 4),
    Phase(round.build_draft, "Capturing the drafter", 15),
    Phase(round.stitch, "Fusing the round", 2),
    # From the program to an artifact that has been checked.
    Phase(artifact.check_rewrite, "Checking the rewrite", 10),
    Phase(artifact.emit_portable, "Generating kernels", 1),
    Phase(artifact.choose_kv_cache, "Generating kernels", 1),
    Phase(artifact.lower, "Generating kernels", 12),
    Phase(artifact.pack_weights, "Packing the weights", 12),
    Phase(artifact.check_kernels, "Checking the kernels", 5),
    Phase(artifact.probe_drafter, "Probing the drafter", 4),
    Phase(artifact.seal_folder, "Sealing the artifact", 1),
)
_STEPS = [each.run for each in PHASES]
TO_A_PROGRAM = PHASES[_STEPS.index(target.choose_passes) : _STEPS.index(round.stitch) + 1]


def run(job: Compilation, phases: Sequence[Phase] = PHASES, progress: Progress | None = None) -> Compilation:
    report, done, total = progress or (lambda label, fraction: None), 0, sum(each.share for each in phases)
    is_reporting = False

    def report_within_phase(fraction: float) -> None:
        nonlocal is_reporting
        is_reporting = True
        report(phase.label, (done + fraction * phase.share) / total)
        is_reporting = False

    job.progress = report_within_phase
    try:
        with limited_threads(job.threads):
            for phase in phases:
                job.progress(0)
                phase.run(job)
                done += phase.share
    except CompileError as error:
        raise SpeccError(str(error)) from error
    except (SpeccError, OSError, MemoryError, ModuleNotFoundError):  # these explain themselves
        raise
    except Exception as error:
        if is_reporting:  # the caller's own, which may be how it cancels
            raise
        raise SpeccError(f"{phase.label.lower()} {unforeseen(error)}") from error
    finally:
        del job.progress  # its cycle would keep the models in memory
    return job


def run_to_an_artifact(job: Compilation, progress: Progress | None) -> None:
    """An MTP head that nobody asked for gives way to prompt lookup if it does not compile."""
    try:
        run(job, progress=progress)
    except SpeccError as error:
        has_reached_drafter = hasattr(job, "target")
        if job.draft is not None or not has_reached_drafter or not isinstance(job.drafter, Mtp):
            raise
        for each in job.folder.iterdir():
            shutil.rmtree(each) if each.is_dir() else each.unlink()
        shared, drafter = replace(job.shared, weights=WeightFile()), Ngram.for_failed_head(error)
        run(replace(job, model=job.source, draft=drafter, shared=shared), progress=progress)


def build_program(model: Any, draft: Any, settings: Settings, shared: SharedWork | None = None) -> Program:
    """Needs no code generator, and runs no weights."""
    return run(Compilation(model, draft, settings, shared=shared or SharedWork()), TO_A_PROGRAM).program
