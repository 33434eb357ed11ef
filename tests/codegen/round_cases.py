"""Cases for the ops that sample, accept drafts and lay out rows, on random batches of chains and trees."""

import itertools
from dataclasses import replace

import numpy as np
import torch
from case_kit import Case, case, twin

from specc.ir import ops
from specc.ir.attention import Attention, KvHeads, Reach
from specc.ir.formulas import operand
from specc.ir.graph import add_input, type_of
from specc.ir.limits import BatchLimits
from specc.ir.ops.round import recycling
from specc.ir.ops.round.drafting import Span
from specc.ir.ops.round.looping import log_width
from specc.ir.ops.round.recycling import ORDERS
from specc.ir.signature import Signature
from specc.ir.types import Type, paged
from specc.runtime.artifact.tables import ENTRY_WIDTH, NO_TOKEN, Outcome, Sampling, SequenceField

MOST, KINDS, ENTRIES = 5, 2, 16  # drafts, different tokens, and entries of each order in the draft table
SIGNATURE = Signature(50, KINDS, MOST, BatchLimits(33, 300))


def _pages(generator, sequences, kinds):
    """Each sequence has two, of random tokens."""
    return {
        "page_table": generator.permutation(66).reshape(-1, 2)[:sequences],
        "history": generator.integers(kinds, size=(66, 32), dtype=np.int32),
    }


def _table(generator, columns, sequences, **choices):
    """Zeros, but for the columns that have choices."""
    table = np.zeros((sequences, len(columns)))
    for name, among in choices.items():
        table[:, columns[name]] = generator.choice(among, sequences)
    return table


@case
def sampling(g, generator):
    vocabulary = 77
    signature = Signature(50, vocabulary, 3)
    rows, history, scored, masks, sequences = signature.inputs(
        g.graph, "rows", "history", "scored", "masks", "sequences"
    )
    logits = add_input(g.graph, "logits", signature.types()["scored"].floats(vocabulary))
    tables, results = (rows, history, *signature.pick_inputs(g.graph)), {}
    results["picks"], _ = g(ops.pick, logits, *tables, scored, masks)
    results["drafts"], results["confidences"] = g(ops.pick, logits, *tables, None, None)
    head = [g.weight(torch.eye(vocabulary))]
    _, results["joined"] = g(ops.head_and_pick, logits, head, operand(0), [], *tables, scored, masks)
    few, ids = g(ops.slice_columns, logits, 16, 35), g.weight(torch.arange(1, 70, 2).int()[None], "int32")
    results["few"], results["chances"] = g(ops.pick_among, few, ids, vocabulary, *tables, None, None)
    # Those that ask for no log-probabilities are left unwritten.
    asked, best = (
        g.input("asked", 1, "int32", "asked"),
        g(ops.logprobs, logits, results["picks"], scored, rows, sequences),
    )
    results["values"], results["ids"] = (g(ops.take_rows, each, asked) for each in best)

    def batch(count):
        fields = _table(
            generator,
            SequenceField,
            count,
            PROMPT_LENGTH=[1, 9],
            MIN_LENGTH=[0, 30],
            END_COUNT=[0, 20],
            BIAS_COUNT=[0, 9],
            TOP_K=[0, 0, 1, 5, 40],
            TOP_LOGPROBS=[20],
            TREE_SIZE=[0, 3],
        )
        seeds = generator.integers(-(2**31), 2**31, (count, 3))
        fields[:, SequenceField.SEED_LOW : SequenceField.CHOICE + 1] = seeds
        options = _table(
            generator,
            Sampling,
            count,
            TEMPERATURE=[0, 0.1, 1, 3],
            TOP_P=[1, 1, 0.93, 0.37, 1e-9],
            MIN_P=[0, 0, 0.11, 1],
            REPETITION_PENALTY=[1, 2],
            FREQUENCY_PENALTY=[0, 0.5],
            PRESENCE_PENALTY=[0, -1],
        )
        is_plain = generator.random(count) < 0.3  # greedy with no options, for which kernels take a short cut
        fields[is_plain] = _table(
            generator, SequenceField, is_plain.sum(), TOP_LOGPROBS=[-1], TREE_SIZE=[0, 3]
        )
        options[is_plain] = _table(generator, Sampling, 1, TOP_P=[1], REPETITION_PENALTY=[1])
        return _pages(generator, count, vocabulary + 5) | {
            "logits": generator.integers(-12, 12, (count, vocabulary)) / 4,  # with many ties
            "rows": [
                [i, position, position, -1] for i, position in enumerate(generator.integers(2, 40, count))
            ],
            "scored": [[i, generator.integers(2)] for i in range(count)],
            "asked": np.flatnonzero(~is_plain)[:, None],
            "masks": generator.integers(-(2**31), 2**31, (count, 3)),
            "sequences": fields,
            "sampling": options,
            "bias_ids": generator.integers(vocabulary + 5, size=(count, 1024)),
            "bias_values": generator.integers(-8, 8, (count, 1024)) / 2,
            "end_ids": generator.integers(vocabulary + 5, size=(count, 32)),
        }

    return Case(g.finish(**results), batch, draws=3)


@twin
def sampling_from_logits_that_are_not_finite(g, generator):
    """The target's picks alone: a drafter's may then be any token."""
    made = sampling(g, generator)
    (output,) = g.graph.find_nodes(op="output")
    output.args = ({name: output.args[0][name] for name in ("picks", "joined")},)

    def batch(count):
        given = made.batch(count)
        for row, kind in zip(given["logits"], generator.permutation(count) % 5, strict=True):
            columns = generator.integers(len(row)) if kind < 3 else slice(None)
            row[columns] = [np.nan, np.inf, -np.inf, np.nan, -np.inf][kind]
        return {name: each for name, each in given.items() if name != "asked"}

    return Case(g.graph, batch)


@case
def steps_and_trees(g, generator):
    outcome = add_input(g.graph, "outcome", SIGNATURE.types()["sequences"].integers(len(Outcome)))
    history, pages, sequences, sampling = SIGNATURE.inputs(
        g.graph, "history", "page_table", "sequences", "sampling"
    )
    pool, results = g(ops.no_candidates, outcome, 3), {}
    odds = g.weight(torch.tensor(generator.dirichlet([0.6] * 5, 5)).float())
    for step in range(3):
        history, results[f"rows{step}"] = _, rows = g(
            ops.step_rows, history, outcome, *pool, pages, sampling, step, 3
        )
        newest = g(ops.read_history, history, rows, pages, 0)
        stated, listed = g(ops.top_k, g(ops.lookup, odds, newest, 0), 4)
        outcome, *pool = g(
            ops.append_candidates, outcome, *pool, rows, listed, stated, stated, sampling, step, True
        )
    texts = SIGNATURE.inputs(g.graph, "scored", "rows", "tokens")
    likeliest, shares = (
        add_input(g.graph, name, replace(type_of(texts[0]), width=4, dtype=dtype))
        for name, dtype in (("likeliest", "int32"), ("shares", "float32"))
    )
    table = add_input(g.graph, "table", Type("table", 0, ORDERS * ENTRIES * ENTRY_WIDTH, "int32"))
    table = g(ops.recycle, table, likeliest, shares, *texts, history, pages)
    tree = g(ops.grow_tree, outcome, *pool, history, pages, sequences, sampling, MOST, table)
    results |= zip(("after", "drafts", "draft_parents", "confidences", "origins"), tree, strict=True)

    def batch(count):
        options = generator.uniform(0.3, 2, (count, len(Sampling)))
        options[:, Sampling.MIN_SURVIVAL] = generator.choice([0, 0.1, 0.3], count)
        ends = {"COUNT": [0, 1, 1, 2], "DRAFT_STEPS": [-1, 0, 1, 3, 3, 3], "ANCHOR": range(36)}
        kinds, rows = generator.integers(2, 6), []
        # Trees whose first rows may start the text. The table is so small that contexts collide.
        for sequence, start in enumerate(generator.choice([0, 1, 9, 31], min(count, 6))):
            rows.append([sequence, start, start, -1])
            for parent in len(rows) - 1 + generator.integers(np.arange(1, 9)):
                rows.append([sequence, rows[parent][1] + 1, rows[-1][2] + 1, parent])
        entries = np.zeros((ORDERS, ENTRIES, ENTRY_WIDTH), np.int32)
        for token in range(kinds):
            for key, entry in recycling._entries(torch.from_numpy(entries), [token % 2, 0, token]):
                seen, held = generator.choice([0, 1, 5, 31]), generator.permutation(6)[:4]
                entry[:] = torch.tensor([key, seen, *held, *generator.integers(64 * seen + 1, size=4)])
        return _pages(generator, count, kinds) | {
            "table": entries.reshape(1, -1),
            "rows": rows,
            "scored": [[i, 0] for i in range(len(rows))],
            "tokens": generator.integers(kinds, size=(len(rows), 1)),
            "likeliest": [generator.permutation(6)[:4] for _ in rows],
            "shares": generator.dirichlet([0.6] * 4, len(rows)) * (generator.random((len(rows), 1)) < 0.9),
            "outcome": _table(generator, Outcome, count, **ends),
            "sequences": _table(generator, SequenceField, count, TREE_SIZE=[0, 2, MOST, MOST]),
            "sampling": options,
        }

    return Case(g.finish(history=history, **results), batch, draws=4)


@case
def likeliest_tokens(g, generator):
    """Of a head that stores only the logits that are read. Some of the best share a lane of one run."""
    signature, vocabulary = Signature(50, 555, 3), 555
    logits, scored, rows, sequences = signature.inputs(g.graph, "logits", "scored", "rows", "sequences")
    tables = rows, signature.input(g.graph, "history"), *signature.pick_inputs(g.graph)
    results = dict(
        zip(("tokens", "shares"), g(ops.likeliest_tokens, logits, scored, rows, sequences), strict=True)
    )
    few, head = g(ops.slice_columns, logits, 32, 40), [g.weight(torch.eye(40))]
    stored, results["picks"] = g(
        ops.head_and_pick, few, head, operand(0), [], *tables, scored, signature.input(g.graph, "masks")
    )
    results["after_head"], _ = g(ops.likeliest_tokens, stored, scored, rows, sequences)

    def batch(count):
        values = generator.normal(size=(count, vocabulary))
        values[::2, 10::128] += 3
        for row, odd in zip(values[1:], (np.nan, np.inf, -np.inf), strict=False):
            row[75:] = odd
        values[4:5, 2:] = -np.inf
        return _pages(generator, count, 5) | {
            "logits": values,
            "scored": [[i, 0] for i in range(count)],
            "rows": [[i, 3, 3, -1] for i in range(count)],
            "sequences": _table(generator, SequenceField, count, TEACHES=[1, 1, 1, 0], TOP_LOGPROBS=[-1]),
            "sampling": _table(generator, Sampling, count, TOP_P=[1], REPETITION_PENALTY=[1]),
        }

    return Case(g.finish(**results), batch, draws=3)


@case
def prompt_lookup(g, generator):
    tokens, confidences = g(ops.match_history, *SIGNATURE.inputs(g.graph, "history", "rows", "page_table"))
    kinds = itertools.cycle([2, 1, 5, 50])

    def batch(count):
        """With one kind of token, every match is as long as it may be. With 50, most rows have none."""
        positions = [[0, 1, 17, 32, 55]] if count == 1 else generator.integers(56, size=(count, 1))
        rows = [[sequence, each, each, -1] for sequence, own in enumerate(positions) for each in own]
        return _pages(generator, count, next(kinds)) | {"rows": rows}

    return Case(g.finish(tokens=tokens, confidences=confidences), batch, draws=4)


def _verified(generator, count):
    """Chunks of prompts, chains and trees."""
    rows, chances, scored, fields = [], [], 0, np.zeros((count, len(SequenceField)), np.int32)
    for sequence, own in enumerate(fields):
        size, start, first = (
            generator.choice([1, 2, 4, MOST + 1, MOST + 1]),
            generator.integers(20, 40),
            len(rows),
        )
        kind = generator.choice(["tree", "tree", "tree", "chain", "chunk", "last chunk"])
        size += 14 * ("chunk" in kind and sequence < 3)
        for i in range(size):
            parent = first + (generator.integers(max(i - 3, 0), i) if kind == "tree" and i else i - 1)
            rows.append([sequence, rows[parent][1] + 1 if i else start, start + i, parent if i else -1])
            # The target mostly picks token 1. A tree's trunk seldom holds it, so its branches often win.
            chances.append([0.2 if kind == "tree" and rows[-1][1] == start + i else 0.9])
        own[:5] = (
            first,
            size,
            scored,
            {"chunk": 0, "last chunk": 1}.get(kind, size),
            generator.integers(KINDS),
        )
        scored += own[SequenceField.SCORED_COUNT]
        own[SequenceField.TOKENS_LEFT] = generator.choice([1, 2, 99, 99, 99])
        own[SequenceField.END_COUNT] = generator.random() < 0.2
        own[SequenceField.DRAFT_STEPS] = generator.integers(-1, MOST + 1)
        own[SequenceField.ABSORBED] = start + generator.integers(-9, 3)
    return _pages(generator, count, KINDS) | {
        "rows": rows,
        "tokens": generator.binomial(1, chances),
        "picks": generator.choice([NO_TOKEN, 0, 1], (max(scored, 1), 1), p=[0.05, 0.15, 0.8]),
        "sequences": fields,
        "end_ids": generator.integers(KINDS, size=(count, 32)),
    }


@case
def accepting_and_laying_out_rows(g, generator):
    history, tokens, rows, pages, sequences, ends = SIGNATURE.inputs(
        g.graph, "history", "tokens", "rows", "page_table", "sequences", "end_ids"
    )
    picks, results = add_input(g.graph, "picks", SIGNATURE.types()["scored"].integers(1)), {}
    history = g(ops.record, history, tokens, rows, pages, 0)
    history, outcome, results["committed"], results["sources"] = g(
        ops.accept, history, picks, tokens, rows, pages, sequences, ends, MOST + 1
    )
    results["moves"] = g(ops.misplaced_rows, rows, outcome)
    # There is too little room for the unread rows of 32 sequences.
    for span in (Span("unread", 1), Span("accepted"), Span("accepted", -1, MOST), Span("anchor", 1, MOST, 7)):
        capacity = 60 if span.start == "unread" else span.capacity(300, 33)
        outcome, results[span.extent], results[f"{span.extent}_inputs"] = g(
            ops.chain_rows, outcome, rows, history, pages, span, capacity
        )
    results["shifted"] = g(ops.shifted_rows, results["accepted"], -1)
    results["next_tokens"] = g(ops.read_history, history, results["accepted"], pages, 1)
    results["found"] = g(ops.find_rows, results["block1"], results["extended"], -1)

    def up_to_the_count(results):
        for name in ("committed", "sources"):
            results[name][np.arange(MOST + 1) >= results["outcome"][:, [Outcome.COUNT]]] = 0

    graph = g.finish(history=history, outcome=outcome, **results)
    return Case(graph, lambda count: _verified(generator, count), draws=8, cleaned=up_to_the_count)


def moving(g, generator, heads):
    """Two caches, since a GPU moves all in one launch. Attention over two slots reads the entries back."""
    rows, pages = SIGNATURE.inputs(g.graph, "rows", "page_table")
    moves, readers = g.input("moves", 3, "int32", "moved"), g.input("readers", 4, "int32", "readers")
    widths = {"keys": heads.count * heads.key_width, "values": heads.count * heads.value_width}
    if heads.values_in_keys:
        del widths["values"]
    entries = [add_input(g.graph, name, type_of(rows).floats(width)) for name, width in widths.items()]
    keys, values = *entries, *[None] * heads.values_in_keys
    queries, caches = g.input("queries", widths["keys"], extent="readers"), {}
    for name in ("a", "b"):
        empty = add_input(g.graph, name, paged(sum(widths.values()), "float32"))
        caches[name] = g(ops.write_cache, empty, keys, values, rows, pages, heads)
    caches = {name: g(ops.move_entries, cache, moves, pages, heads) for name, cache in caches.items()}
    spec = Attention(heads, 1.0, Reach(2))
    results = {
        f"from_{name}": g(ops.attention, queries, cache, readers, pages, spec)
        for name, cache in caches.items()
    }

    def batch(count):
        """The first sequence moves one entry into the slot that another has just left."""
        rows = [[i, slot, slot, -1] for i in range(count) for slot in range(31, 33 + (i == 0))]
        moves = [[0, 32, 31], [0, 33, 32], *([i, 32, 31] for i in range(1, count))]
        vectors = {name: generator.normal(size=(len(rows), width)) for name, width in widths.items()}
        return vectors | {
            "rows": rows,
            "moves": moves,
            "readers": [[i, 32, 32, -1] for i in range(count)],
            "queries": generator.normal(size=(count, widths["keys"])),
            "page_table": generator.permutation(66).reshape(-1, 2)[:count],
        }

    return Case(g.finish(**caches, **results), batch)


@case
def moving_cache_entries(g, generator):
    return moving(g, generator, KvHeads(1, 16, 16))


@case
def advancing(g, generator):
    names, sequences = ("rows", "tokens", "scored", "sequences"), SIGNATURE.types()["sequences"]
    widths = {"log": log_width(MOST), "outcome": len(Outcome), "committed": MOST + 1, "drafts": MOST}
    others = [add_input(g.graph, name, sequences.integers(width)) for name, width in widths.items()]
    advanced = g(ops.advance, *SIGNATURE.inputs(g.graph, *names), *others)
    steps = itertools.cycle([1, -1, 1])

    def batch(count):
        ends, places = generator.integers(1, MOST + 1, (count, len(Outcome))), np.arange(MOST + 1)
        ends[-1, Outcome.DRAFT_STEPS] = next(steps)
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

    def without_sequences_after_an_end(results):
        if not len(results["rows"]):
            del results["sequences"], results["log"]

    graph = g.finish(**dict(zip((*names, "log"), advanced, strict=True)))
    return Case(graph, batch, draws=2, cleaned=without_sequences_after_an_end)
