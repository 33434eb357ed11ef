"""The fusion strategies: how a round's stages become entry points."""

from collections.abc import Callable, Sequence

from torch.fx import Graph, Node

from specc.ir.graph import inline, remove_dead_nodes, verify
from specc.ir.program import Program


def separate(verify: Graph, accept: Graph, draft: Graph) -> Program:
    """The host calls each stage, and what passes between them lies in buffers of its own."""
    entries = {"verify": verify, "accept": accept, "draft": draft}
    return Program(entries, {"plain": ["verify", "accept"], "round": list(entries)})


def fused(verify: Graph, accept: Graph, draft: Graph) -> Program:
    """One graph a round. The taps never leave it, so their memory is planned with the rest."""
    entries = {"plain": _stitch([verify, accept], []), "round": _stitch([verify, accept], [draft])}
    return Program(entries, {name: [name] for name in entries})


STRATEGIES: dict[str, Callable[[Graph, Graph, Graph], Program]] = {"fused": fused, "separate": separate}


def _stitch(target_stages: Sequence[Graph], drafter_stages: Sequence[Graph]) -> Graph:
    graph = Graph()
    values: dict[str, Node] = {}
    for stage in target_stages:
        values |= inline(graph, stage, values)
    target_nodes = set(graph.nodes)
    for stage in drafter_stages:
        values |= inline(graph, stage, values)
    for node in graph.nodes:
        node.meta["drafting"] = node not in target_nodes
    graph.output({name: node for name, node in values.items() if not name.startswith("tap")})
    remove_dead_nodes(graph)
    verify(graph)
    return graph
