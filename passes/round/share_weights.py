"""One copy of what the target and its drafter both hold."""

from torch.fx import Graph, Node

from specc.ir.graph import add_weight, is_weight, matrices_of, weight_of
from specc.ir.weights import Weight, WeightTable
from specc.passes.rules import DRAFT, graph_pass


@graph_pass(preserves_bits=False, on=[DRAFT])
def share_weights(graph: Graph, weights: WeightTable) -> int:
    """A drafter's weight that equals one of the target's becomes that one, on disk and in memory.

    A matrix takes on the target's precision, unless it is multiplied beside one that cannot.
    """
    target = weights.target
    if target is None:
        return 0

    def twin(node: Node, any_precision: bool) -> Weight | None:
        return target.find(weight_of(node).parts, None if any_precision else weight_of(node).dtype)

    def may_change_precision(node: Node, reader: Node) -> bool:
        matrices = matrices_of(reader)
        return node in matrices and len({getattr(twin(each, True), "dtype", None) for each in matrices}) == 1

    twins = {
        node: twin(node, False) or twin(node, all(may_change_precision(node, each) for each in node.users))
        for node in filter(is_weight, graph.nodes)
    }
    shared = {node: found for node, found in twins.items() if found not in (None, weight_of(node))}
    for node, found in shared.items():
        assert found
        with graph.inserting_before(node):
            node.replace_all_uses_with(add_weight(graph, found))
    return len(set(shared.values()))
