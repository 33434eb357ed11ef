"""`specc.compile` and `specc.load`. What they need is imported late, so that running never loads torch."""

import inspect
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

from specc.compiler.settings import Settings
from specc.runtime.artifact import Artifact, open_artifact
from specc.runtime.errors import SpeccError
from specc.runtime.model import Model
from specc.runtime.options import real_number, whole_number

MAX_THREADS = 1024


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    cache_gb: float | None = None,
    prefix_cache: bool = True,
    gpu: int | None = None,
) -> Model:
    """Check an artifact and load it. It holds native code: trust it as you would a program.

    `cache_gb` limits the keys and values of all requests together, cached prefixes included.
    `gpu` chooses among the GPUs that this process sees, counting from 0.
    """
    check_resources(threads, cache_gb)
    return open_model(open_artifact(path), threads, cache_gb=cache_gb, prefix_cache=prefix_cache, gpu=gpu)


def compile(
    model: Any,
    draft: Any = None,
    output: str | os.PathLike[str] | None = None,
    *,
    threads: int | None = None,
    progress: Callable[[str, float], None] | None = None,
    **options: Any,
) -> Model:
    """Compile a target and its drafter into an artifact, and load it.

    `model` and `draft` are each a Hub id, a folder, a file or an `nn.Module`; `draft` may also be "mtp",
    "ngram" or "auto". With no `draft`, the drafter is the checkpoint's MTP head, or else n-gram lookup,
    unless `model` is a drafter that names its target.
    With no `output`, the artifact is temporary and lasts as long as the returned Model.
    If `arch` or `isa` names hardware that this machine lacks, the Model says so when asked to generate.
    `progress` receives the name of a stage and the fraction done. The rest are as in `specc compile`.
    """
    check_resources(threads)
    settings = Settings(**options)
    from specc.compiler.artifacts import compile_artifact

    with ExitStack() as temporary:
        if output is None:
            output = Path(temporary.enter_context(tempfile.TemporaryDirectory(prefix="specc-"))) / "artifact"
        artifact, _ = compile_artifact(model, draft, Path(output), settings, progress)
        compiled = open_model(artifact, threads, temporary, late=bool(settings.isa or settings.arch))
    for warning in drafter_warnings(artifact):
        warnings.warn(warning, RuntimeWarning, stacklevel=2)
    return compiled


def drafter_warnings(artifact: Artifact) -> list[str]:
    manifest = artifact.metadata
    return [each.warning for each in (manifest.drafter, manifest.probe) if each and each.warning]


def _spell_out_options(function: Any) -> None:
    """For `help` and for completion."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    added = (
        inspect.Parameter(
            each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default, annotation=each.type
        )
        for each in fields(Settings)
    )
    function.__signature__ = signature.replace(parameters=[*own, *added])


_spell_out_options(compile)


class _NoEngine:
    """For an artifact that was compiled here to run elsewhere."""

    longest_text = sys.maxsize

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def submit(self, request: object) -> None:
        raise SpeccError(self._reason)

    def cancel(self, request: object) -> None:
        """No request is ever taken."""

    def reset(self) -> None:
        """Nor is any to be forgotten."""

    def close(self) -> None:
        """Nothing is held."""


def open_model(
    artifact: Artifact,
    threads: int | None,
    temporary: ExitStack | None = None,
    late: bool = False,
    cache_gb: float | None = None,
    prefix_cache: bool = True,
    gpu: int | None = None,
) -> Model:
    from specc.runtime.loading import open_engine

    try:
        engine: Any = open_engine(artifact, checked_threads(threads), cache_gb, prefix_cache, gpu)
    except SpeccError as error:
        if not late:
            raise
        engine = _NoEngine(str(error))
    return Model(artifact, engine, on_close=temporary.pop_all().close if temporary else None)


def check_resources(threads: int | None, cache_gb: float | None = None) -> None:
    checked_threads(threads)
    if cache_gb is not None:
        real_number("cache_gb", cache_gb, 0, 1e5)


def checked_threads(threads: int | None) -> int | None:
    return None if threads is None else whole_number("threads", threads, 1, MAX_THREADS)
