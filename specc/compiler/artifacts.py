"""Makes an artifact, unless it is up to date. Torch is imported only once there is work to do."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from specc import cache
from specc.compiler.cache import inputs_key
from specc.compiler.drafter_names import keyword_of, resolve_auto
from specc.compiler.settings import Settings
from specc.frontend.sources.kinds import refuse_non_model
from specc.frontend.sources.location import public_name
from specc.runtime.artifact import Artifact, open_artifact, staged
from specc.runtime.errors import SpeccError

Progress = Callable[[str, float], None]


def compile_artifact(
    model: Any,
    draft: Any,
    output: Path,
    settings: Settings,
    progress: Progress | None = None,
    observed: bool = False,
    threads: int | None = None,
) -> tuple[Artifact, bool]:
    """Also returns whether it had to compile. With `observed`, the host can read the drafter's logits."""
    if settings.dump_ir and Path(settings.dump_ir).resolve().is_relative_to(output.expanduser().resolve()):
        raise SpeccError("--dump-ir lies inside the output, which is replaced whole; choose another folder")
    draft = resolve_auto(model, draft)
    key = None if observed else inputs_key(model, draft, settings)
    with suppress(SpeccError):
        if key and (artifact := open_artifact(output)).metadata.inputs_key == key:
            return artifact, False
    with staged(output) as folder:
        _compile(model, draft, folder, settings, progress, key, observed, threads)
    return open_artifact(output), True


def cached_artifact(model: str, draft: str | None, settings: Settings, progress: Progress) -> Artifact:
    """From the disk cache, compiled first if it is missing or damaged."""
    draft = resolve_auto(model, draft)
    if (key := inputs_key(model, draft, settings)) is None:
        raise ValueError("these settings always compile, so their artifact cannot be cached")
    if folder := cache.find("artifacts", key):
        with suppress(SpeccError):
            return open_artifact(folder, is_cached=True)
        cache.discard("artifacts", key)
    details = [draft and f"draft {public_name(draft)}", settings.weights, settings.device]
    label = ", ".join(filter(None, [public_name(model), *details]))
    built = cache.get_or_build(
        "artifacts", key, label, lambda folder: _compile(model, draft, folder, settings, progress, key)
    )
    return open_artifact(built, is_cached=True)


def _compile(
    model: Any,
    draft: Any,
    folder: Path,
    settings: Settings,
    progress: Progress | None,
    key: str | None,
    observed: bool = False,
    threads: int | None = None,
) -> None:
    for each in (model, None if keyword_of(draft) else draft):
        refuse_non_model(each)
    if progress:
        progress("Starting the compiler", 0.0)
    from specc.compiler.pipeline import Compilation, run_to_an_artifact

    job = Compilation(model, draft, settings, folder, observed=observed, inputs_key=key, threads=threads)
    run_to_an_artifact(job, progress)
