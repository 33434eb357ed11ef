"""Joins a pick to the call that makes its logits."""

from torch.fx import Graph

from specc.ir import ops
from specc.ir.graph import arguments, call, calls, is_call, is_weight, results_of, weight_of
from specc.ir.weights import WeightTable
from specc.passes.rules import DRAFT, PLAIN, graph_pass


@graph_pass(preserves_bits=True, on=[PLAIN])
def fuse_head_and_pick(graph: Graph, weights: WeightTable) -> int:
    """pick(linear(x)) -> one call, which finds a greedy row's token as its logits leave the registers.

    Skipped if anything but `logprobs` computes with the logits, since a greedy row's are not stored.
    """
    matches = 0
    for pick in calls(graph, ops.pick):
        head, *tables = arguments(pick)
        tokens, confidences = results_of(pick)
        readers = [each for each in head.users if each is not pick and each.op != "output"]
        is_alone = all(is_call(each, ops.logprobs) and each > pick for each in readers)
        if is_call(head, ops.linear) and is_alone and not confidences.users:
            with graph.inserting_before(pick):
                logits, picked = call(graph, ops.head_and_pick, *head.args, *tables)
            head.replace_all_uses_with(logits)
            tokens.replace_all_uses_with(picked)
            matches += 1
    return matches


@graph_pass(preserves_bits=False, on=[DRAFT])
def pick_among_few(graph: Graph, weights: WeightTable) -> int:
    """pick(spread(logits)) -> a pick that searches only the drafter's reduced vocabulary.

    Skipped unless its ids are constant and rise, so that a tie still goes to the lower one.
    """
    matches = 0
    for pick in calls(graph, ops.pick):
        spread, *tables = arguments(pick)
        if not is_call(spread, ops.spread) or not is_weight(arguments(spread)[1]):
            continue
        ids, vocabulary = weight_of(arguments(spread)[1]).exact()[0], arguments(spread)[2]
        if ids[0] >= 0 and ids[-1] < vocabulary and (ids.diff() > 0).all():
            with graph.inserting_before(pick):
                results = call(graph, ops.pick_among, *spread.args, *tables)
            for old, new in zip(results_of(pick), results, strict=True):
                old.replace_all_uses_with(new)
            matches += 1
    return matches
