"""From a program to an artifact that has been checked."""

from dataclasses import replace

from specc.codegen.portable.emit import emit, require
from specc.codegen.tvm.isa import ISAS
from specc.compiler.backends import toolchain
from specc.compiler.check import EXACT_TOLERANCE, ROUNDED_TOLERANCE, Check
from specc.compiler.compilation import Compilation
from specc.compiler.manifest import describe
from specc.compiler.outline import outline
from specc.compiler.probe import probe
from specc.compiler.settings import KV_CACHE_BITS, QUANTIZED, STORED
from specc.passes.round.quantize_caches import quantize_caches
from specc.runtime.artifact import GRAPH_FILE, PLAN_FILE, Artifact, seal
from specc.runtime.artifact.manifest import CheckReport
from specc.runtime.artifact.records import to_json
from specc.runtime.loading import open_engine, open_rounds
from specc.runtime.model import Model


def find_tools(job: Compilation) -> None:
    """First, so that a missing one is named before any model is read."""
    job.tools = toolchain(job.settings)
    require(job.settings.formats)


def check_rewrite(job: Compilation) -> None:
    check = _check_for(job)
    job.rewrite_check = CheckReport(check.rewrite(job.program), len(check.tokens))


def emit_portable(job: Compilation) -> None:
    if job.settings.formats:
        emit(job.program, job.choices.context, job.choices.end_ids, job.settings.formats, job.folder)


def choose_kv_cache(job: Compilation) -> None:
    """By default in integers where they are known to be faster, except for a model in f32."""
    asked, isa = job.settings.kv_cache, job.tools.isa
    chosen = asked or ("int16" if isa and "avx2" in ISAS[isa].features else "float")
    changed = quantize_caches(job.program, bits, bool(asked)) if (bits := KV_CACHE_BITS[chosen]) else set()
    job.kv_cache = chosen if any(name.startswith("target.") for name in changed) else "float"


def lower(job: Compilation) -> None:
    """Writes every file but the weights and the manifest."""
    folder, weights = job.folder, job.shared.weights
    weights.asked.clear()
    job.lowered = job.tools.lower(job.program, folder, weights)
    for name, content in ((PLAN_FILE, job.lowered.plan), (GRAPH_FILE, outline(job.program))):
        (folder / name).write_text(to_json(content))
    if text := job.source.text:
        (folder / "tokenizer.json").write_text(text.tokenizer_json, encoding="utf-8")
        if text.chat_template:
            (folder / "chat_template.jinja").write_text(text.chat_template, encoding="utf-8")
    job.manifest = describe(job)


def pack_weights(job: Compilation) -> None:
    job.lowered.weights.write(job.folder, job.progress)


def check_kernels(job: Compilation) -> None:
    if not job.tools.runs_here:
        return
    precision = job.choices.weights
    coarse = "the rounding of activations" if precision == STORED else precision
    tolerance, way_out = (
        (EXACT_TOLERANCE, "this is a fault in specc's kernels, so please report the model")
        if precision == "f32"
        else (ROUNDED_TOLERANCE, f"{coarse} is too coarse for it, so compile with --weights f32")
    )
    if job.settings.kv_cache and job.kv_cache != "float":
        tolerance, way_out = ROUNDED_TOLERANCE, f"leave --kv-cache out; if it still differs, {way_out}"
    check, expected = _check_for(job), None
    if precision in QUANTIZED:  # which moves logits too far for the source's to tell of a fault
        expected = check.logits_with(job.program, job.lowered.weights.reader(job.folder))
    rounds = open_rounds(job.folder, job.lowered.plan, job.threads)
    try:
        check.run(rounds, tolerance, way_out, expected)
        # The torch back end's rounding depends on the batch.
        check.speculation(rounds, tolerance if job.settings.backend == "torch" else EXACT_TOLERANCE)
    finally:
        rounds.close()


def probe_drafter(job: Compilation) -> None:
    if job.drafter.is_learned and job.tools.runs_here:
        unsealed = Artifact.unsealed(job.folder, job.manifest)
        with Model(unsealed, open_engine(unsealed, job.threads)) as compiled:
            job.manifest = replace(job.manifest, probe=probe(compiled, job.drafter.target_name))


def seal_folder(job: Compilation) -> None:
    seal(job.folder, job.manifest)


def _check_for(job: Compilation) -> Check:
    context = job.choices.context
    return job.shared.once(("check", context), lambda: Check(job.exported, context, job.signature.vocabulary))
