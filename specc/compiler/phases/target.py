"""From files to a graph of the target over new tokens and a KV cache."""

import copy
from collections.abc import Sequence
from pathlib import Path

from specc.compiler import defaults
from specc.compiler.compilation import Compilation, IncrementalTarget
from specc.compiler.settings import PRECISIONS, QUANTIZED, STORED, Settings
from specc.drafters.protocol import Drafter
from specc.drafters.reading import read_pair
from specc.frontend.capture import capture_model
from specc.frontend.exported import Exported
from specc.frontend.incremental import Site, make_incremental, residual_stream
from specc.frontend.rope import fixed_rope
from specc.ir import ops
from specc.ir.errors import CompileError
from specc.ir.graph import calls
from specc.ir.limits import BatchLimits
from specc.ir.signature import Signature
from specc.ir.weights import WeightTable
from specc.passes.driver import Driver, Observer
from specc.passes.model.quantize import quantize_target
from specc.passes.observers.dumps import Dumps
from specc.passes.observers.number_check import NumberCheck
from specc.passes.round.fuse_round import STRATEGIES


def choose_passes(job: Compilation) -> None:
    settings, default = job.settings, STRATEGIES[job.settings.fusion].pipeline
    job.passes = default if settings.passes is None else default.changed(settings.passes)
    job.observers = [Dumps(Path(settings.dump_ir))] if settings.dump_ir else []
    if settings.check_passes:
        job.observers.append(NumberCheck())


def read_models(job: Compilation) -> None:
    settings = job.settings
    job.source, drafter = read_pair(job.model, job.draft, settings.tokenizer, settings.trust_code)
    drafter.fit_target(job.source)
    job.drafter = _overridden(drafter, settings)
    defaults.draft_count(job.drafter, settings)  # to refuse before the long part
    defaults.refuse_unkept_formats(settings, job.source, job.drafter)


def capture(job: Compilation) -> None:
    source, context = job.source, job.settings.context

    def captured() -> Exported:
        with fixed_rope(source.model, context):
            return capture_model(source.model, source.name)

    job.exported = job.shared.once(("capture", context), captured)


def choose_defaults(job: Compilation) -> None:
    job.choices = defaults.choose(job.settings, job.source, job.exported, job.drafter)


def add_kv_cache(job: Compilation) -> None:
    key = job.choices.context, dtype_of(job.choices.weights), job.settings.batch
    job.target = job.shared.once(key, lambda: rewrite_target(job.exported, *key, job.observers))


def rewrite_target(
    exported: Exported,
    context: int,
    dtype: str,
    batch: BatchLimits | None = None,
    observers: Sequence[Observer] = (),
) -> IncrementalTarget:
    signature = Signature(context, defaults.vocabulary_of(exported), 0, batch or BatchLimits())
    driver = Driver(observers=observers)
    site = Site(
        "target", signature, context, driver.weights, float_precision(dtype), as_stored=dtype == STORED
    )
    graph = make_incremental(exported, site, {"tokens": signature.types()["tokens"]})
    driver.count("make_incremental", len(calls(graph, ops.attention)), preserves_bits=False)
    if dtype in QUANTIZED:
        driver.run([quantize_target(dtype)], graph, "the target")
    layers = max(len(residual_stream(graph)) - 1, 0)
    return IncrementalTarget(graph, site, driver, layers, WeightTable(driver.weights))


def dtype_of(precision: str) -> str:
    return PRECISIONS.get(precision, STORED)


def float_precision(dtype: str) -> str:
    """Of the KV cache, and of matrices that are not quantized. bfloat16 would add to int8's error."""
    return "float16" if dtype in (*QUANTIZED, STORED) else dtype


def _overridden(drafter: Drafter, settings: Settings) -> Drafter:
    if settings.slot_layout is None and settings.taps is None:
        return drafter
    drafter = copy.copy(drafter)  # a caller's own stays as it is
    if settings.slot_layout:
        if drafter.slot_layout is None:
            raise CompileError(f"the drafter ({drafter.kind}) has no block of slots; leave --slot-layout out")
        drafter.slot_layout = settings.slot_layout
    return drafter
