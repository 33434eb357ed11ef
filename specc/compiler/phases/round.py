"""From the target's graph and a drafter to one program: verify, accept, commit, draft."""

from dataclasses import replace
from functools import partial

import torch
from torch.fx import Graph

from specc.compiler.compilation import Compilation
from specc.compiler.defaults import frequent_ids
from specc.compiler.phases.target import dtype_of, float_precision
from specc.compiler.settings import QUANTIZED, STORED
from specc.drafters.stage import Stage, TargetView
from specc.drafters.target_cache import last_writes
from specc.frontend.incremental import Site, residual_stream
from specc.ir import ops
from specc.ir.errors import CompileError
from specc.ir.graph import arguments, calls, outputs, type_of, weight_of
from specc.ir.signature import Signature
from specc.passes.driver import Driver
from specc.passes.model.order_columns import order_columns
from specc.passes.model.quantize import quantize_drafter
from specc.passes.observers.dumps import Dumps
from specc.passes.round.fuse_picks import pick_among_few
from specc.passes.round.fuse_round import STRATEGIES, Stages
from specc.passes.round.stages import accept_stage, verify_stage
from specc.passes.round.trim_vocabulary import trim_vocabulary
from specc.passes.rules import DRAFT, MODEL, PLAIN, VERIFY, Pass


def build_verify_and_accept(job: Compilation) -> None:
    target, passes = job.target, job.passes
    job.signature = replace(target.site.signature, max_drafts=max(job.choices.drafts, job.choices.tree_size))
    job.driver = Driver(target.driver.weights, job.observers, target.driver.matches.copy())
    _fit_drafter(job)
    graph = _tapped(target.graph, job.drafter.choose_taps(target.layers), job.drafter.taps_head_input)
    job.view = _view(graph, job.signature)
    graph = job.driver.run(_passes(job, MODEL), graph, "the target")
    job.verify_stage = job.driver.run(
        passes.on(VERIFY), verify_stage(graph, job.signature), "the verify stage"
    )
    job.accept_stage = accept_stage(job.verify_stage, job.signature)


def build_draft(job: Compilation) -> None:
    signature, drafts, dtype = job.signature, job.choices.drafts, dtype_of(job.choices.draft_weights)
    site = Site(
        "drafter",
        signature,
        signature.context + signature.slack,
        job.target.draft_weights,
        float_precision(dtype),
        job.settings.draft_window or 0,
        as_stored=dtype == STORED,
    )
    driver = replace(job.driver, weights=site.weights)
    rewrite = partial(driver.run, _passes(job, MODEL))
    outcome = type_of(outputs(job.accept_stage)["outcome"])
    view = replace(job.view, cache_writes=last_writes(job.verify_stage))
    stage = Stage(job.drafter, view, outcome, site, rewrite, job.target.captures, drafts)
    with torch.no_grad():
        job.drafter.absorb(stage)
        job.drafter.propose(stage, drafts)
    if len(stage.logits) != drafts:
        raise CompileError(
            f"the drafter proposed {len(stage.logits)} tokens, not {drafts}; draft once a step"
        )
    job.drafter_traits = stage.traits
    passes = _passes(job, DRAFT)
    if dtype in QUANTIZED or job.choices.draft_head in QUANTIZED:
        passes.append(quantize_drafter(dtype, job.view.head, job.choices.draft_head))
    draft = job.draft_stage = driver.run(passes, stage.finish(job.observed), "the draft stage")
    if count := job.settings.draft_vocabulary:
        trim = trim_vocabulary(frequent_ids(job.source, count, signature.vocabulary), signature.vocabulary)
        driver.run([trim, pick_among_few], draft, "the draft stage")
        if not driver.matches[trim.name, trim.preserves_bits]:
            raise CompileError("the drafter has no head over every token; leave --draft-vocabulary out")
    for node in draft.nodes:
        node.meta["drafting"] = True


def stitch(job: Compilation) -> None:
    rewrite_plain = partial(job.driver.run, job.passes.on(PLAIN), name="the plain round")
    stages = Stages(job.verify_stage, job.accept_stage, job.draft_stage, job.signature, rewrite_plain)
    job.program = replace(STRATEGIES[job.settings.fusion].stitch(stages), drafter=job.drafter_traits)
    job.driver.count("fuse_round", 3 - len(job.program.schedules["round"]), preserves_bits=True)
    for dumps in (each for each in job.observers if isinstance(each, Dumps)):
        for name, graph in job.program.entries.items():
            dumps(f"the entry point {name}", graph, None, 0)


def _passes(job: Compilation, scope: str) -> list[Pass]:
    """Codes cannot be stored without `order_columns`, so `--passes` has no say in it."""
    has_codes = STORED in (job.choices.weights, job.choices.draft_weights)
    return [order_columns] * has_codes + job.passes.on(scope)


def _fit_drafter(job: Compilation) -> None:
    drafter, layers, vocabulary = job.drafter, job.target.layers, job.signature.vocabulary
    if (taps := job.settings.taps) is not None:
        if len(taps) != (count := len(drafter.choose_taps(layers))):
            raise CompileError(f"the drafter reads {count} states, not {len(taps)}; correct --taps")
        drafter.taps = tuple(map(int, taps))
    if drafter.target_layers not in (None, layers):
        raise CompileError(
            f"the drafter was trained for a target of {drafter.target_layers} layers, not {layers}; "
            "use that target"
        )
    if drafter.target_vocabulary not in (None, vocabulary):
        raise CompileError(
            f"the drafter was trained for a vocabulary of {drafter.target_vocabulary}, "
            f"not {vocabulary}; use its own target"
        )


def _tapped(graph: Graph, taps: tuple[int, ...], head_input: bool = False) -> Graph:
    """A copy with the tapped states among its results."""
    stream = residual_stream(graph)
    if beyond := [tap for tap in taps if not 0 <= tap < len(stream)]:
        raise CompileError(
            f"the drafter reads the state after {beyond[0]} layers, but the target has {len(stream) - 1}; "
            "use the target that it was trained for, or give --taps"
        )
    copy, copies = Graph(), {}  # type: ignore[var-annotated]
    copy.graph_copy(graph, copies)
    tapped = [stream[tap] for tap in taps]
    tapped += [arguments(head)[0] for head in calls(graph, ops.linear)[-1:] if head_input]
    results = outputs(graph) | {f"tap{i}": node for i, node in enumerate(tapped)}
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
