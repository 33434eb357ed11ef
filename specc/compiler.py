"""The whole of `compile`: read, capture, rewrite, fuse, lower, check and seal."""

import copy
import json
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from specc.capture import capture_model
from specc.check import EXACT_TOLERANCE, ROUNDED_TOLERANCE, Check
from specc.codegen.lowered import Lowered, streamed_bytes
from specc.codegen.weight_file import WeightFile
from specc.drafters.protocol import Drafter
from specc.drafters.reading import read_pair
from specc.ir.errors import CompileError
from specc.ir.exported import Exported
from specc.ir.fields import MAX_END_IDS
from specc.ir.signature import MAX_DRAFTS
from specc.ir.weights import dtype_name
from specc.loading import open_engine, open_rounds
from specc.passes.incremental import longest_length
from specc.probe import probe
from specc.program import build_program, rewrite_target
from specc.runtime.artifact import Artifact, seal, staged
from specc.runtime.errors import SpeccError
from specc.runtime.memory import PLAN_FILE
from specc.runtime.model import Model
from specc.runtime.options import whole_number
from specc.settings import PRECISIONS, Settings
from specc.sources import Source
from specc.toolchain import Toolchain, toolchain

Progress = Callable[[str, float], None]
_LONGEST_DEFAULT_CONTEXT, _UNDECLARED_CONTEXT = 32768, 4096


def compile_artifact(
    model: Any,
    *,
    draft: Any = None,
    output: Path,
    tokenizer: Any = None,
    trust_code: bool = False,
    progress: Progress | None = None,
    observed: bool = False,
    **options: Any,
) -> bool:
    """Returns whether this machine can run the artifact.

    `options` are the fields of `Settings`. With `observed`, the host can read the drafter's logits.
    """
    settings, report = Settings(**options), progress or (lambda stage, fraction: None)
    try:
        tools = toolchain(settings)
        with staged(output) as folder:
            report("Reading the models", 0.02)
            source, drafter = read_pair(model, draft, tokenizer, trust_code)
            drafter = _overridden(drafter, settings)
            manifest = _compile(source, drafter, settings, tools, folder, report, observed)
            _write_text_assets(source, folder)
            if drafter.is_learned and tools.runs_here:
                report("Probing the drafter", 0.93)
                manifest["probe"] = _probe(folder, manifest, drafter)
            report("Sealing the artifact", 0.97)
            seal(folder, manifest)
    except CompileError as error:
        raise SpeccError(str(error)) from error
    return tools.runs_here


def _compile(
    source: Source,
    drafter: Drafter,
    settings: Settings,
    tools: Toolchain,
    folder: Path,
    report: Progress,
    observed: bool,
) -> dict[str, Any]:
    drafts = _draft_count(drafter, settings)
    report("Capturing the target", 0.1)
    exported = capture_model(source.model, source.name)
    context = _context(source, exported, settings)
    weights = settings.weights or _stored_precision(source.tensors())
    draft_weights = settings.draft_weights or _stored_precision(drafter.tensors(), weights)

    report("Rewriting the target", 0.3)
    target = rewrite_target(exported, context, PRECISIONS[weights])
    vocabulary = target.site.signature.vocabulary
    end_ids = _end_ids(source, settings, vocabulary)
    if settings.taps is not None:
        if len(settings.taps) != (count := len(drafter.choose_taps(target.layers))):
            raise CompileError(f"the drafter reads {count} states, not {len(settings.taps)}; correct --taps")
        drafter.taps = tuple(map(int, settings.taps))
    report("Capturing the drafter", 0.35)
    program = build_program(
        target,
        drafter,
        drafts,
        PRECISIONS[draft_weights],
        settings.fusion,
        window=settings.draft_window or 0,
        observed=observed,
    )

    report("Checking the rewrite", 0.55)
    check = Check(exported, context, vocabulary)
    error = check.rewrite(program)
    report("Generating kernels", 0.7)
    lowered = tools.lower(program, folder, WeightFile())
    (folder / PLAN_FILE).write_text(json.dumps(lowered.plan, separators=(",", ":")))
    lowered.weights.write(folder, lambda done: report("Packing the weights", 0.75 + 0.15 * done))
    if tools.runs_here:
        report("Checking the kernels", 0.9)
        _check_artifact(check, folder, lowered, settings, weights)

    plan = lowered.plan
    return {
        "target": {
            "name": source.name,
            "parameters": _parameters(source.tensors()),
            "vocabulary": vocabulary,
            "layers": target.layers,
        },
        "drafter": {
            "name": drafter.name or drafter.kind,
            "kind": drafter.kind,
            "parameters": _parameters(drafter.tensors()),
            "max_drafts": drafter.draft_counts()[1],
            "taps": list(drafter.choose_taps(target.layers)),
            "slot_layout": drafter.slot_layout,
        },
        "options": {
            "device": settings.device,
            "backend": settings.chosen_backend,
            "fusion": settings.fusion,
            "weights": weights,
            "draft_weights": draft_weights,
            "context": context,
            "max_draft_tokens": drafts,
            "isa": tools.isa,
            "arch": tools.arch,
            "draft_window": settings.draft_window,
        },
        "end_ids": end_ids,
        "special_tokens": source.text.special_tokens if source.text else {},
        "memory": {
            "weights": lowered.weights.size,
            "workspace": plan["arena_bytes"] + plan.get("shared_bytes", 0) + plan.get("scratch_bytes", 0),
            "cache_per_token": plan["page_bytes"] // plan["page_size"],
        },
        "passes": target.driver.report(),
        "entries": {
            name: {"launches": lowered.launches(name), "weight_bytes": streamed_bytes(graph)}
            for name, graph in program.entries.items()
        },
        "check": {"max_logit_error": error, "tokens": len(check.tokens)},
        "probe": None,
    }


def _check_artifact(check: Check, folder: Path, lowered: Lowered, settings: Settings, weights: str) -> None:
    rounds = open_rounds(folder, lowered.plan, settings.chosen_backend)
    try:
        if weights == "f32":
            check.run(
                rounds, EXACT_TOLERANCE, "this is a fault in specc's kernels, so please report the model"
            )
        else:
            check.run(
                rounds, ROUNDED_TOLERANCE, f"{weights} is too coarse for it, so compile with --weights f32"
            )
    finally:
        rounds.close()


def _probe(folder: Path, manifest: dict[str, Any], drafter: Drafter) -> dict[str, Any] | None:
    unsealed = Artifact(folder, manifest | {"files": [path.name for path in folder.iterdir()]})
    with Model(unsealed, open_engine(unsealed)) as model:
        return probe(model, drafter.target_name)


def _overridden(drafter: Drafter, settings: Settings) -> Drafter:
    drafter = copy.copy(drafter)  # a caller's own stays as it is
    if settings.slot_layout:
        if drafter.slot_layout is None:
            raise CompileError(f"the drafter ({drafter.kind}) has no block of slots; leave --slot-layout out")
        drafter.slot_layout = settings.slot_layout
    return drafter


def _draft_count(drafter: Drafter, settings: Settings) -> int:
    default, most = drafter.draft_counts()
    drafts = settings.max_draft_tokens or min(default, MAX_DRAFTS)
    if most is not None and not 1 <= drafts <= most:
        raise CompileError(f"the drafter proposes at most {most} tokens; lower --max-draft-tokens")
    return drafts


def _context(source: Source, exported: Exported, settings: Settings) -> int:
    """A context beyond the config's is the user's choice, so long as the graph has positions for it."""
    declared = source.context or exported.longest
    wanted = settings.context or min(declared or _LONGEST_DEFAULT_CONTEXT, _LONGEST_DEFAULT_CONTEXT)
    possible = longest_length(exported, wanted)
    if possible < (settings.context or 4):
        way_out = (
            "give a smaller --context" if possible >= 4 else "re-export it with a wider range of lengths"
        )
        raise CompileError(f"{source.name} has only {possible} positions; {way_out}")
    is_unlimited = not (settings.context or declared) and possible == wanted
    return _UNDECLARED_CONTEXT if is_unlimited else possible


def _end_ids(source: Source, settings: Settings, vocabulary: int) -> list[int]:
    if settings.end_ids is not None:
        return [whole_number("an end id", each, 0, vocabulary - 1) for each in settings.end_ids]
    end_ids = [each for each in source.end_ids if 0 <= each < vocabulary]
    if len(end_ids) > MAX_END_IDS:
        raise CompileError(f"{source.name} has over {MAX_END_IDS} end ids; choose among them with --end-ids")
    return end_ids


def _distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list(
        {(each.data_ptr(), each.numel()): each for each in tensors if each.is_floating_point()}.values()
    )


def _parameters(tensors: Iterable[Tensor]) -> int:
    return sum(each.numel() for each in _distinct(tensors))


def _stored_precision(tensors: Iterable[Tensor], default: str = "f32") -> str:
    names = {dtype: name for name, dtype in PRECISIONS.items()}
    elements: Counter[str] = Counter()
    for each in _distinct(tensors):
        elements[names.get(dtype_name(each), "f32")] += each.numel()
    return max(elements, key=elements.__getitem__, default=default)


def _write_text_assets(source: Source, folder: Path) -> None:
    if source.text:
        (folder / "tokenizer.json").write_text(source.text.tokenizer_json, encoding="utf-8")
        if source.text.chat_template:
            (folder / "chat_template.jinja").write_text(source.text.chat_template, encoding="utf-8")
