"""One captured target, built into any number of programs."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from specc.codegen.plan.lowered import Lowered, streamed_bytes
from specc.codegen.weights.file import WeightFile, stored_bytes
from specc.compiler.backends import Toolchain
from specc.compiler.check import EXACT_TOLERANCE, ROUNDED_TOLERANCE, Check
from specc.compiler.outline import outline
from specc.compiler.program import IncrementalTarget, build_program, rewrite_target
from specc.compiler.settings import PRECISIONS, Settings
from specc.drafters.protocol import Drafter
from specc.drafters.small_model import SmallModel
from specc.frontend.capture import capture_model
from specc.frontend.exported import Exported
from specc.frontend.incremental import longest_length
from specc.frontend.sources import Source
from specc.ir.errors import CompileError
from specc.ir.program import Program
from specc.ir.quantization import BITS
from specc.ir.signature import MAX_DRAFTS
from specc.ir.weights import dtype_name
from specc.passes.driver import Driver, Observer
from specc.runtime.artifact import GRAPH_FILE
from specc.runtime.artifact.tables import MAX_END_IDS
from specc.runtime.executors.memory import PLAN_FILE
from specc.runtime.loading import open_rounds
from specc.runtime.options import whole_number

Progress = Callable[[str, float], None]
_LONGEST_DEFAULT_CONTEXT, _UNDECLARED_CONTEXT = 32768, 4096
_LEAST_DEFAULT_TREE = 15
_LEAST_QUANTIZED_DRAFTER = 2_000_000  # parameters; fewer stay in a CPU's caches


@dataclass(frozen=True)
class Build:
    program: Program
    manifest: dict[str, Any]  # `CapturedTarget.lower` completes it


class CapturedTarget:
    """Its builds share the capture, the incremental graph and the tables of weights."""

    def __init__(self, source: Source, settings: Settings) -> None:
        self.source, self._exported = source, capture_model(source.model, source.name)
        self.context = _context(source, self._exported, settings)
        self._rewritten: dict[object, IncrementalTarget] = {}
        self._check: Check | None = None

    def build(
        self,
        drafter: Drafter,
        settings: Settings,
        report: Progress,
        observers: Sequence[Observer] = (),
        observed: bool = False,
    ) -> Build:
        source, drafts = self.source, draft_count(drafter, settings)
        weights = settings.weights or _stored_precision(source.tensors())
        draft_weights = settings.draft_weights or _fastest_precision(source, drafter, settings, weights)
        draft_head = settings.draft_head or (draft_weights if draft_weights in BITS else "shared")
        report("Rewriting the target", 0.3)
        if (key := (PRECISIONS[weights], settings.batch)) not in self._rewritten:
            self._rewritten[key] = rewrite_target(self._exported, self.context, *key)
        target = self._rewritten[key]
        vocabulary = target.site.signature.vocabulary
        end_ids = _end_ids(source, settings, vocabulary)
        if settings.taps is not None:
            if len(settings.taps) != (count := len(drafter.choose_taps(target.layers))):
                raise CompileError(
                    f"the drafter reads {count} states, not {len(settings.taps)}; correct --taps"
                )
            drafter.taps = tuple(map(int, settings.taps))
        tree_size = settings.max_draft_tokens or min(max(2 * drafts + 1, _LEAST_DEFAULT_TREE), MAX_DRAFTS)
        report("Capturing the drafter", 0.35)
        driver = Driver(target.driver.weights, observers, target.driver.matches.copy())
        program = build_program(
            target,
            drafter,
            drafts,
            PRECISIONS[draft_weights],
            settings.fusion,
            pipeline=settings.pipeline,
            driver=driver,
            window=settings.draft_window or 0,
            observed=observed,
            tree_size=tree_size,
            head_dtype=draft_head,
        )
        manifest = {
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
                "draft_head": draft_head,
                "context": self.context,
                "max_draft_tokens": drafts,
                "max_tree_tokens": tree_size,
                "max_sequences": settings.batch.sequences,
                "max_batch_tokens": settings.batch.rows,
                "draft_window": settings.draft_window,
            },
            "end_ids": end_ids,
            "special_tokens": source.text.special_tokens if source.text else {},
            "passes": driver.report(),
            "probe": None,
        }
        return Build(program, manifest)

    def check_rewrite(self, build: Build) -> None:
        check = self._check_for(build)
        build.manifest["check"] = {
            "max_logit_error": check.rewrite(build.program),
            "tokens": len(check.tokens),
        }

    def lower(self, build: Build, tools: Toolchain, folder: Path, weights: WeightFile) -> Lowered:
        """Writes every file but the weights and the manifest."""
        weights.asked.clear()
        lowered = tools.lower(build.program, folder, weights)
        plan, text = lowered.plan, self.source.text
        for name, content in ((PLAN_FILE, plan), (GRAPH_FILE, outline(build.program))):
            (folder / name).write_text(json.dumps(content, separators=(",", ":")))
        if text:
            (folder / "tokenizer.json").write_text(text.tokenizer_json, encoding="utf-8")
            if text.chat_template:
                (folder / "chat_template.jinja").write_text(text.chat_template, encoding="utf-8")
        build.manifest["options"] |= {"isa": tools.isa, "arch": tools.arch}
        build.manifest["memory"] = {
            "weights": sum(stored_bytes(*each) for each in weights.asked),
            "workspace": plan["arena_bytes"] + plan.get("shared_bytes", 0) + plan.get("scratch_bytes", 0),
            "cache_per_token": plan["page_bytes"] // plan["page_size"],
        }
        build.manifest["entries"] = {
            name: {"launches": lowered.launches(name), "weight_bytes": streamed_bytes(graph)}
            for name, graph in build.program.entries.items()
        }
        return lowered

    def check_kernels(self, build: Build, folder: Path, lowered: Lowered) -> None:
        options = build.manifest["options"]
        tolerance, way_out = (
            (EXACT_TOLERANCE, "this is a fault in specc's kernels, so please report the model")
            if options["weights"] == "f32"
            else (
                ROUNDED_TOLERANCE,
                f"{options['weights']} is too coarse for it, so compile with --weights f32",
            )
        )
        check, expected = self._check_for(build), None
        if options["weights"] in BITS:  # which moves logits too far for the source's to tell of a fault
            expected = check.logits_with(build.program, partial(lowered.weights.read, folder))
        rounds = open_rounds(folder, lowered.plan, options["backend"])
        try:
            check.run(rounds, tolerance, way_out, expected)
        finally:
            rounds.close()

    def _check_for(self, build: Build) -> Check:
        self._check = self._check or Check(
            self._exported, self.context, build.manifest["target"]["vocabulary"]
        )
        return self._check


def draft_count(drafter: Drafter, settings: Settings) -> int:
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


def _fastest_precision(source: Source, drafter: Drafter, settings: Settings, weights: str) -> str:
    """A language model loses drafts in 4 bits, which pays only beside a 4-bit target."""
    size, stored = _parameters(drafter.tensors()), _stored_precision(drafter.tensors(), weights)
    if (drafter.name, size) == (source.name, _parameters(source.tensors())):
        return weights if weights in BITS else stored  # it may be the target, whose weights it then shares
    if (settings.device, settings.chosen_backend) not in (
        ("cpu", "tvm"),
        ("cuda", "triton"),
    ) or size < _LEAST_QUANTIZED_DRAFTER:
        return stored
    return "int8" if isinstance(drafter, SmallModel) and weights != "int4" else "int4"


def _stored_precision(tensors: Iterable[Tensor], default: str = "f32") -> str:
    names = {dtype: name for name, dtype in PRECISIONS.items() if dtype not in BITS}
    elements: Counter[str] = Counter()
    for each in _distinct(tensors):
        elements[names.get(dtype_name(each), "f32")] += each.numel()
    return max(elements, key=elements.__getitem__, default=default)
