"""Builds the target's stages of a round, `verify` and `accept`, around its incremental graph."""

from torch.fx import Graph

from specc.ir import ops
from specc.ir.graph import add_input, arguments, call, calls, inline, outputs, type_of
from specc.ir.ops.model.recurrent import RECURRENT_OPS
from specc.ir.signature import Signature
from specc.ir.types import slotted


def verify_stage(target: Graph, signature: Signature) -> Graph:
    """Runs the target on every row. Gives the scored rows' logits, the taps and the state."""
    graph = Graph()
    sized = {"page_table": signature.input(graph, "page_table")}
    for log in (arguments(node)[1] for op in RECURRENT_OPS for node in calls(target, op)):
        sized[log.target] = add_input(graph, log.target, slotted(type_of(log).width * signature.max_drafts))
    results = inline(graph, target, sized)
    results["logits"] = call(graph, ops.take_rows, results.pop("result0"), signature.input(graph, "scored"))
    graph.output(results)
    return graph


def accept_stage(verify: Graph, signature: Signature) -> Graph:
    """Picks a token for each scored row, follows the matching drafts, and commits them."""
    graph = Graph()
    verified = outputs(verify)
    logits = add_input(graph, "logits", type_of(verified["logits"]))
    names = ("tokens", "rows", "scored", "masks", "page_table", "sequences", "end_ids", "history")
    tokens, rows, scored, masks, pages, sequences, end_ids, history = signature.inputs(graph, *names)

    history = call(graph, ops.record, history, tokens, rows, pages, 0)
    picks, _ = call(graph, ops.pick, logits, rows, history, *signature.pick_inputs(graph), scored, masks)
    logprobs, top_ids = call(graph, ops.logprobs, logits, picks, scored, rows, sequences)
    history, outcome, committed, sources = call(
        graph, ops.accept, history, picks, tokens, rows, pages, sequences, end_ids, signature.max_drafts + 1
    )
    results = {"history": history, "outcome": outcome, "committed": committed, "sources": sources}

    moves = call(graph, ops.misplaced_rows, rows, outcome)
    for write in calls(verify, ops.write_cache):
        name, heads = arguments(write)[0].target, arguments(write)[-1]
        results[name] = call(
            graph, ops.move_entries, add_input(graph, name, type_of(write)), moves, pages, heads
        )
    graph.output(results | {"logprobs": logprobs, "top_ids": top_ids})
    return graph
