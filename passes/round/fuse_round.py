"""The fusion strategies: which passes run, and how a round's stages become entry points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch.fx import Graph, Node

from specc.ir import ops
from specc.ir.graph import add_input, call, inline, outputs, remove_dead_nodes, type_of, verify
from specc.ir.ops.round.looping import log_width
from specc.ir.program import Program
from specc.ir.signature import Signature
from specc.passes.pipelines import JOINT_PASSES, SINGLE_MODEL_PASSES, Pipeline
from specc.passes.round.window_caches import window_caches


@dataclass(frozen=True)
class Stages:
    verify: Graph
    accept: Graph
    draft: Graph
    signature: Signature
    rewrite_plain: Callable[[Graph], Graph]  # runs the passes on `verify` and `accept` once they are one


@dataclass(frozen=True)
class Strategy:
    pipeline: Pipeline
    stitch: Callable[[Stages], Program]


def separate(stages: Stages) -> Program:
    """The host calls each stage, and what passes between them lies in buffers of its own."""
    entries = {"verify": stages.verify, "accept": stages.accept, "draft": stages.draft}
    schedules = {"plain": ["verify", "accept"], "round": list(entries)}
    return window_caches(Program(entries, schedules), stages.signature)


def fused(stages: Stages, loops: bool = False) -> Program:
    """One graph a round. The taps never leave it, so their memory is planned with the rest.

    With `loops` there is also a round that writes the next one's inputs, so that one call can repeat it.
    """
    plain = stages.rewrite_plain(_stitch([stages.verify, stages.accept], [], keeps_taps=True))
    entries = {"plain": _stitch([plain], []), "round": _stitch([plain], [stages.draft])}
    if loops:  # only the host says which logged drafts to replay
        Program(entries, {}).refuse_recurrent_state("--fusion looped", "use --fusion fused")
        entries["loop"] = _stitch([plain], [stages.draft, _advance_stage(entries["round"], stages.signature)])
    return window_caches(Program(entries, {name: [name] for name in entries}), stages.signature)


_ALL_PASSES = Pipeline((*SINGLE_MODEL_PASSES, *JOINT_PASSES))
STRATEGIES = {
    "fused": Strategy(_ALL_PASSES, fused),
    "separate": Strategy(Pipeline(SINGLE_MODEL_PASSES), separate),
    "looped": Strategy(_ALL_PASSES, partial(fused, loops=True)),
}


def _advance_stage(round_: Graph, signature: Signature) -> Graph:
    graph, tables = Graph(), ("rows", "tokens", "scored", "sequences")
    log = add_input(graph, "log", signature.types()["sequences"].integers(log_width(signature.max_drafts)))
    results = [
        add_input(graph, name, type_of(outputs(round_)[name])) for name in ("outcome", "committed", "drafts")
    ]
    advanced = call(graph, ops.advance, *signature.inputs(graph, *tables), log, *results)
    graph.output(dict(zip((*tables, "log"), advanced, strict=True)))
    return graph


def _stitch(target_stages: Sequence[Graph], later_stages: Sequence[Graph], keeps_taps: bool = False) -> Graph:
    graph = Graph()
    values: dict[str, Node] = {}
    for stage in target_stages:
        values |= inline(graph, stage, values)
    target_nodes = set(graph.nodes)
    for stage in later_stages:
        values |= inline(graph, stage, values)
    for node in graph.nodes:
        node.meta["drafting"] = node not in target_nodes
    graph.output({name: node for name, node in values.items() if keeps_taps or not name.startswith("tap")})
    remove_dead_nodes(graph)
    verify(graph)
    return graph
