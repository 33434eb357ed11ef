"""`specc.compile` and `specc.load`. What they need is imported late, so that running never loads torch."""

import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from specc.runtime.artifact import open_artifact
from specc.runtime.errors import SpeccError
from specc.runtime.model import Model
from specc.runtime.options import whole_number

MAX_THREADS = 1024


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    cache_gb: float | None = None,
    prefix_cache: bool = True,
) -> Model:
    """Check an artifact and load it. It holds native code: trust it as you would a program.

    `cache_gb` limits the keys and values of all requests together, cached prefixes included.
    """
    return _load(path, checked_threads(threads), cache_gb=cache_gb, prefix_cache=prefix_cache)


def compile(
    model: Any,
    draft: Any = None,
    output: str | os.PathLike[str] | None = None,
    *,
    device: str = "cpu",
    backend: str | None = None,
    fusion: str = "fused",
    weights: str | None = None,
    draft_weights: str | None = None,
    draft_head: str | None = None,
    max_draft_tokens: int | None = None,
    context: int | None = None,
    max_sequences: int | None = None,
    max_batch_tokens: int | None = None,
    tokenizer: Any = None,
    end_ids: Sequence[int] | None = None,
    isa: str | None = None,
    arch: str | None = None,
    taps: Sequence[int] | None = None,
    slot_layout: str | None = None,
    draft_window: int | None = None,
    passes: str | Sequence[Any] | None = None,
    check_passes: bool = False,
    dump_ir: str | os.PathLike[str] | None = None,
    emit: str | None = None,
    trust_code: bool = False,
    threads: int | None = None,
    progress: Callable[[str, float], None] | None = None,
) -> Model:
    """Compile a target and its drafter into an artifact, and load it.

    `model` and `draft` are each a Hub id, a folder, a file or an `nn.Module`; with no `draft`, the drafter
    is n-gram lookup, unless `model` is a drafter that names its target.
    With no `output`, the artifact is temporary and lasts as long as the returned Model.
    If `arch` or `isa` names hardware that this machine lacks, the Model says so when asked to generate.
    `progress` receives the name of a stage and the fraction done. The rest are as in `specc compile`.
    """
    threads = checked_threads(threads)
    from specc.compiler.pipeline import compile_artifact

    with ExitStack() as temporary:
        if output is None:
            output = Path(temporary.enter_context(tempfile.TemporaryDirectory(prefix="specc-"))) / "artifact"
        runs_here = compile_artifact(
            model,
            draft=draft,
            output=Path(output),
            device=device,
            backend=backend,
            fusion=fusion,
            weights=weights,
            draft_weights=draft_weights,
            draft_head=draft_head,
            max_draft_tokens=max_draft_tokens,
            context=context,
            max_sequences=max_sequences,
            max_batch_tokens=max_batch_tokens,
            tokenizer=tokenizer,
            end_ids=end_ids,
            isa=isa,
            arch=arch,
            taps=taps,
            slot_layout=slot_layout,
            draft_window=draft_window,
            passes=passes,
            check_passes=check_passes,
            dump_ir=dump_ir,
            emit=emit,
            trust_code=trust_code,
            progress=progress,
        )
        compiled = _load(output, threads, temporary, late=not runs_here)
    if warning := (compiled.artifact.manifest["probe"] or {}).get("warning"):
        warnings.warn(warning, RuntimeWarning, stacklevel=2)
    return compiled


class _NoEngine:
    """For an artifact that was compiled here to run elsewhere."""

    longest_text = sys.maxsize

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def submit(self, request: object) -> None:
        raise SpeccError(self._reason)

    def cancel(self, request: object) -> None:
        """No request is ever taken."""

    def close(self) -> None:
        """Nothing is held."""


def _load(
    path: str | os.PathLike[str],
    threads: int | None,
    temporary: ExitStack | None = None,
    late: bool = False,
    cache_gb: float | None = None,
    prefix_cache: bool = True,
) -> Model:
    artifact = open_artifact(path)
    from specc.runtime.loading import open_engine

    try:
        engine: Any = open_engine(artifact, threads, cache_gb, prefix_cache)
    except SpeccError as error:
        if not late:
            raise
        engine = _NoEngine(str(error))
    return Model(artifact, engine, on_close=temporary.pop_all().close if temporary else None)


def checked_threads(threads: int | None) -> int | None:
    return None if threads is None else whole_number("threads", threads, 1, MAX_THREADS)
