"""From a target and a drafter to one program: capture, rewrite and fuse."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.fx import Graph

from specc.drafters.protocol import Drafter
from specc.drafters.stage import Stage, TargetView
from specc.frontend.exported import Exported
from specc.frontend.incremental import Site, make_incremental, residual_stream
from specc.ir import ops
from specc.ir.errors import CompileError
from specc.ir.graph import arguments, calls, outputs, type_of, weight_of
from specc.ir.program import Program
from specc.ir.quantization import BITS
from specc.ir.signature import BatchLimits, Signature
from specc.ir.weights import WeightTable
from specc.passes.driver import Driver
from specc.passes.model.quantize import quantize_drafter, quantize_target
from specc.passes.pipelines import Pipeline
from specc.passes.round.fuse_round import STRATEGIES, Stages
from specc.passes.round.stages import accept_stage, verify_stage
from specc.passes.rules import DRAFT, MODEL, PLAIN, VERIFY


@dataclass(frozen=True)
class IncrementalTarget:
    """Not yet fused, since which of its states must survive depends on the drafter."""

    graph: Graph
    site: Site
    driver: Driver
    # What its drafters have needed so far, for the next program to reuse.
    draft_weights: WeightTable
    captures: dict[object, Any] = field(default_factory=dict)

    @property
    def layers(self) -> int:
        return max(len(residual_stream(self.graph)) - 1, 0)


def rewrite_target(
    exported: Exported, context: int, dtype: str, batch: BatchLimits | None = None
) -> IncrementalTarget:
    signature = Signature(context, exported.shape_at(exported.results[0], 2)[-1], 0, batch or BatchLimits())
    driver = Driver()
    site = Site("target", signature, context, driver.weights, _beside(dtype))
    graph = make_incremental(exported, site, {"tokens": signature.types()["tokens"]})
    driver.count("make_incremental", len(calls(graph, ops.attention)), preserves_bits=False)
    if dtype in BITS:
        driver.count("quantize", quantize_target(graph, driver.weights, dtype), preserves_bits=False)
    return IncrementalTarget(graph, site, driver, WeightTable(driver.weights))


def build_program(
    target: IncrementalTarget,
    drafter: Drafter,
    drafts: int,
    draft_dtype: str,
    fusion: str,
    *,
    pipeline: Pipeline | None = None,
    driver: Driver | None = None,
    window: int = 0,
    observed: bool = False,
    tree_size: int = 0,
    head_dtype: str = "shared",
) -> Program:
    """`drafts` is the longest chain. With `observed`, the drafter's logits are kept for the host to read."""
    driver, pipeline = driver or target.driver, pipeline or STRATEGIES[fusion].pipeline
    signature = replace(target.site.signature, max_drafts=max(drafts, tree_size))
    if drafter.target_layers not in (None, target.layers):
        raise CompileError(
            f"the drafter was trained for a target of {drafter.target_layers} layers, not {target.layers}; "
            "use that target"
        )
    if drafter.target_vocabulary not in (None, signature.vocabulary):
        raise CompileError(
            f"the drafter was trained for a vocabulary of {drafter.target_vocabulary}, "
            f"not {signature.vocabulary}; use its own target"
        )
    graph = _tapped(target.graph, drafter.choose_taps(target.layers))
    view = _view(graph, signature)
    graph = driver.run(pipeline.on(MODEL), graph, "the target")
    verify = driver.run(pipeline.on(VERIFY), verify_stage(graph, signature), "the verify stage")
    accept = accept_stage(verify, signature)
    rewrite_plain = partial(driver.run, pipeline.on(PLAIN), name="the plain round")

    site = Site(
        "drafter",
        signature,
        signature.context + signature.slack,
        target.draft_weights,
        _beside(draft_dtype),
        window,
    )
    driver = replace(driver, weights=site.weights)
    rewrite = partial(driver.run, pipeline.on(MODEL))
    stage = Stage(drafter, view, type_of(outputs(accept)["outcome"]), site, rewrite, target.captures, drafts)
    with torch.no_grad():
        drafter.absorb(stage)
        drafter.propose(stage, drafts)
    if len(stage.logits) != drafts:
        raise CompileError(
            f"the drafter proposed {len(stage.logits)} tokens, not {drafts}; draft once a step"
        )
    draft = driver.run(pipeline.on(DRAFT), stage.finish(observed), "the draft stage")
    if quantized := quantize_drafter(draft, site.weights, draft_dtype, view.head, head_dtype):
        driver.count("quantize", quantized, preserves_bits=False)
    for node in draft.nodes:
        node.meta["drafting"] = True

    program = STRATEGIES[fusion].stitch(Stages(verify, accept, draft, signature, rewrite_plain))
    driver.count("fuse_round", 3 - len(program.schedules["round"]), preserves_bits=True)
    return program


def _beside(dtype: str) -> str:
    """The precision of caches, and of matrices that are not quantized. bfloat16 would add to int8's error."""
    return "float16" if dtype in BITS else dtype


def _tapped(graph: Graph, taps: tuple[int, ...]) -> Graph:
    """A copy with the tapped states among its results."""
    stream = residual_stream(graph)
    if beyond := [tap for tap in taps if not 0 <= tap < len(stream)]:
        raise CompileError(
            f"the drafter reads the state after {beyond[0]} layers, but the target has {len(stream) - 1}; "
            "use the target that it was trained for, or give --taps"
        )
    copy, copies = Graph(), {}  # type: ignore[var-annotated]
    copy.graph_copy(graph, copies)
    results = outputs(graph) | {f"tap{i}": stream[tap] for i, tap in enumerate(taps)}
    copy.output({name: copies[node] for name, node in results.items()})
    return copy


def _view(graph: Graph, signature: Signature) -> TargetView:
    tables = [
        arguments(node)[0] for node in calls(graph, ops.lookup) if arguments(node)[1].target == "tokens"
    ]
    heads = [arguments(node)[1][0] for node in calls(graph, ops.linear)[-1:]]
    return TargetView(
        taps=[type_of(node) for name, node in outputs(graph).items() if name.startswith("tap")],
        embedding=weight_of(tables[0]) if tables else None,
        head=next(
            (weight_of(head) for head in heads if type_of(head).capacity >= signature.vocabulary), None
        ),
    )
