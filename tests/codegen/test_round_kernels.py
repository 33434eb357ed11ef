"""The ops that accept drafts and lay out rows, against their definitions, on random batches of trees."""

import numpy as np
import pytest
import torch
from graphs import Builder, assert_agree

from specc.ir import ops
from specc.ir.attention import Attention, KvHeads
from specc.ir.graph import add_input
from specc.ir.ops.round.drafting import Span
from specc.ir.ops.round.looping import log_width
from specc.ir.signature import BatchLimits, Signature
from specc.ir.types import paged
from specc.runtime.artifact.tables import Outcome, SequenceField

MOST, KINDS = 5, 2  # drafts, and different tokens
HEADS = KvHeads(1, 16, 16)
SIGNATURE = Signature(50, KINDS, MOST, BatchLimits(33, 300))


def random_batch(generator, count):
    """Chunks of prompts, chains and trees. Each sequence has two pages."""
    rows, scored, fields = [], 0, np.zeros((count, len(SequenceField)), np.int32)
    for sequence, own in enumerate(fields):
        size, start, first = generator.integers(1, MOST + 2), generator.integers(20, 40), len(rows)
        kind = generator.choice(["tree", "tree", "chain", "chunk", "last chunk"])
        size += 14 * ("chunk" in kind and sequence < 3)
        for i in range(size):
            parent = first + (generator.integers(max(i - 3, 0), i) if kind == "tree" and i else i - 1)
            rows.append([sequence, rows[parent][1] + 1 if i else start, start + i, parent if i else -1])
        own[:5] = (
            first,
            size,
            scored,
            {"chunk": 0, "last chunk": 1}.get(kind, size),
            generator.integers(KINDS),
        )
        scored += own[SequenceField.SCORED_COUNT]
        own[SequenceField.TOKENS_LEFT] = generator.choice([1, 2, 99, 99])
        own[SequenceField.END_COUNT] = generator.random() < 0.2
        own[SequenceField.DRAFT_STEPS] = generator.integers(-1, MOST + 1)
        own[SequenceField.ABSORBED] = start + generator.integers(-9, 3)
    return {
        "rows": rows,
        "tokens": generator.integers(KINDS, size=(len(rows), 1)),
        "picks": generator.integers(KINDS, size=(max(scored, 1), 1)),
        "sequences": fields,
        "end_ids": generator.integers(KINDS, size=(count, 32)),
        "page_table": generator.permutation(66).reshape(-1, 2)[:count],
        "history": generator.integers(KINDS, size=(66, 32), dtype=np.int32),
    }


def accepting(g):
    history, tokens, rows, pages, sequences, ends = SIGNATURE.inputs(
        g.graph, "history", "tokens", "rows", "page_table", "sequences", "end_ids"
    )
    picks = add_input(g.graph, "picks", SIGNATURE.types()["scored"].integers(1))
    history = g(ops.record, history, tokens, rows, pages, 0)
    return g(ops.accept, history, picks, tokens, rows, pages, sequences, ends, MOST + 1)


def up_to_the_count(results):
    """Kernels leave the places after the committed tokens unwritten."""
    for name in ("committed", "sources"):
        results[name][np.arange(MOST + 1) >= results["outcome"][:, [Outcome.COUNT]]] = 0


def test_accepting_and_laying_out_a_drafter_s_rows(backend):
    g, generator = Builder(), np.random.default_rng(0)
    history, outcome, committed, sources = accepting(g)
    rows, pages = SIGNATURE.inputs(g.graph, "rows", "page_table")
    moves, results = g(ops.misplaced_rows, rows, outcome), {"committed": committed, "sources": sources}
    for name in ("a", "b"):
        x = add_input(g.graph, name, SIGNATURE.types()["rows"].floats(16))
        cache = g(
            ops.write_cache,
            add_input(g.graph, f"cache_{name}", paged(32, "float32")),
            x,
            x,
            rows,
            pages,
            HEADS,
        )
        results[f"cache_{name}"] = cache
    for name in ("cache_a", "cache_b"):
        results[name] = g(ops.move_entries, results[name], moves, pages, HEADS)
    outcome, unread, results["ut"] = g(ops.chain_rows, outcome, rows, history, pages, Span("unread", 1), 60)
    outcome, accepted, origins = g(ops.chain_rows, outcome, rows, history, pages, Span("accepted"), 300)
    outcome, extended, results["eo"] = g(
        ops.chain_rows, outcome, rows, history, pages, Span("accepted", -1, MOST), 500
    )
    found = g(ops.find_rows, extended, accepted, 0)
    outcome, block, block_tokens = g(
        ops.chain_rows, outcome, rows, history, pages, Span("anchor", 1, MOST, 7), 198
    )
    moved = g(
        ops.attention,
        g(ops.take_rows, x, origins),
        results["cache_b"],
        accepted,
        pages,
        Attention(HEADS, 1.0),
    )
    results |= {
        "history": history,
        "outcome": outcome,
        "moves": moves,
        "unread": unread,
        "kept": g(ops.shifted_rows, accepted, -1),
        "next_tokens": g(ops.read_history, history, accepted, pages, 1),
        "extended": extended,
        "padded": g(ops.take_rows_or, moved, found, g.weight(torch.ones(1, 16))),
        "block": block,
        "block_tokens": block_tokens,
    }

    def batch(count):
        tables = random_batch(generator, count)
        return tables | {name: generator.normal(size=(len(tables["rows"]), 16)) for name in "ab"}

    assert_agree(
        g.finish(**results), backend, map(batch, (1, 1, 1, 32, 33)), pages=66, cleaned=up_to_the_count
    )


@pytest.mark.parametrize("goes_on", [True, False])
def test_advancing_to_the_next_round(backend, goes_on):
    g, generator = Builder(), np.random.default_rng(1)
    names, sequences = ("rows", "tokens", "scored", "sequences"), SIGNATURE.types()["sequences"]
    outcome, committed, drafts, log = (
        add_input(g.graph, name, sequences.integers(width))
        for name, width in (
            ("outcome", len(Outcome)),
            ("committed", MOST + 1),
            ("drafts", MOST),
            ("log", log_width(MOST)),
        )
    )
    advanced = g(ops.advance, *SIGNATURE.inputs(g.graph, *names), log, outcome, committed, drafts)

    def batch(count):
        ends = generator.integers(1, MOST + 1, (count, len(Outcome)))
        ends[-1, Outcome.DRAFT_STEPS] = 1 if goes_on else -1
        places = np.arange(MOST + 1)
        return {
            "outcome": ends,
            "committed": generator.integers(9, size=(count, MOST + 1)) * (places < ends[:, [Outcome.COUNT]]),
            "drafts": generator.integers(9, size=(count, MOST)) * (places[:-1] < ends[:, [Outcome.DRAFTED]]),
            "log": np.zeros((count, log_width(MOST))),
            "sequences": generator.integers(3, size=(count, len(SequenceField))),
            "rows": [[0] * 4],
            "tokens": [[0]],
            "scored": [[0, 0]],
        }

    def without_rows(results):
        """After an end, only the count of rows matters."""
        if not goes_on:
            del results["sequences"], results["log"]

    graph = g.finish(**dict(zip((*names, "log"), advanced, strict=True)))
    assert_agree(graph, backend, map(batch, (1, 32)), cleaned=without_rows)
