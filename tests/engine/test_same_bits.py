"""A row's logits and cache entries do not depend on how it came to be computed."""

import random

import numpy as np
import pytest
from arm import running
from kit import block, logits_through, rounds_of, tiny, tokens

import specc
from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import Block

TEXT = tokens(128)
PAGES = (0, 1, 2, 3, 4)
# The quick tier has one build that sums floats, and one that sums integers.
QUICK = [("avx2", "bf16"), ("avx2", "int4")]
OTHERS = [("avx512_bf16", "bf16"), ("avx512_vnni", "int8"), ("avx512_vnni", "int4")]
OTHERS += [("avx512", "int8"), ("avx2", "f16"), ("portable", "f32")]
OTHERS += [("neon_bf16", "bf16"), ("neon_i8mm", "int4"), ("neon_dot", "int8"), ("neon", "f16")]
BUILDS = [*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)]


@pytest.fixture(scope="module", params=BUILDS, ids="-".join)
def model(request):
    isa, weights = request.param
    # One layer sees everything, and the other a window.
    source = tiny("Qwen2", use_sliding_window=True, sliding_window=5, max_window_layers=1)
    with running(isa), specc.compile(source, isa=isa, weights=weights) as compiled:
        yield compiled


def caches(model, pages):
    state = rounds_of(model).memory.state
    return np.concatenate([each[list(pages)] for name, each in state.items() if name.startswith("target")])


def random_chunks(chooser, total):
    cuts = sorted(chooser.sample(range(1, total), chooser.randint(2, 14)))
    return np.diff([0, *cuts, total]).tolist()


def test_any_chunking_on_any_number_of_threads(model):
    logits, entries = logits_through(model, TEXT, [1] * 128), caches(model, range(4))
    chooser = random.Random(0)
    for threads in (1, 2, 3, 5):
        with specc.load(model.artifact.path, threads=threads) as other:
            for chunks in ([128], random_chunks(chooser, 128), random_chunks(chooser, 128)):
                pages = chooser.sample(range(20), 5)
                assert np.array_equal(logits_through(other, TEXT, chunks, pages), logits)
                assert np.array_equal(caches(other, pages[:4]), entries)


def test_a_ragged_batch_and_rows_that_are_not_scored(model):
    texts = [tokens(64, seed) for seed in range(4)]
    alone = [(logits_through(model, text, [64]), caches(model, range(2))) for text in texts]
    rounds, chooser, starts = rounds_of(model), random.Random(1), [0] * 4
    pages = [[10 + i, 20 + i, 30 + i] for i in range(4)]
    while unfinished := [i for i in range(4) if starts[i] < 64]:
        blocks, expected = [], []
        for i in chooser.sample(unfinished, chooser.randint(1, len(unfinished))):
            stop = min(starts[i] + chooser.randint(1, 20), 64)
            scored = chooser.randint(stop == 64, stop - starts[i])
            blocks.append(block(texts[i], starts[i], stop, pages[i], scored=scored))
            expected.append(alone[i][0][stop - scored : stop])
            starts[i] = stop
        rounds.run(blocks)
        assert np.array_equal(rounds.memory.live("logits"), np.concatenate(expected))
    assert all(np.array_equal(caches(model, pages[i][:2]), alone[i][1]) for i in range(4))


@pytest.mark.parametrize("seed", range(4))
def test_a_tree_equals_its_branches_and_commits_the_winner(model, seed):
    chooser, prompt = random.Random(seed), tokens(27, seed)
    plain = model.generate(prompt, max_tokens=37, draft_tokens=0).token_ids
    # The true path is five deep, and is laid among wrong branches.
    drafts, parents, paths, tip = [plain[0]], [-1], [[plain[0]]], 0
    while len(paths[tip]) < 6:
        is_true = len(drafts) > 2 and chooser.random() < 0.3
        parent = tip if is_true else chooser.randrange(len(drafts))
        right = plain[len(paths[parent])]
        drafts.append(right if is_true else (right + chooser.randint(1, 99)) % 101)
        parents.append(parent)
        paths.append([*paths[parent], drafts[-1]])
        tip = len(drafts) - 1 if is_true else tip
    branches = [logits_through(model, prompt + path, [27 + len(path)])[-1] for path in paths]
    text = prompt + plain
    logits, entries = logits_through(model, text, [64]), caches(model, range(2))

    rounds, pages = rounds_of(model), (9, 7, 8, 6, 5)
    rounds.run([block(text, 0, 27, pages)])
    tree = Block(Request(prompt, max_tokens=50, top_logprobs=0), pages, 27, drafts, len(drafts), parents)
    _, outcome = rounds.run([block(TEXT, 0, 3, PAGES, scored=0), tree])
    assert np.array_equal(rounds.memory.live("logits"), np.stack(branches))
    assert outcome.committed == plain[1:7]
    rounds.run([block(text, 33, 64, pages)])
    assert np.array_equal(rounds.memory.live("logits"), logits[33:])
    assert np.array_equal(caches(model, pages[:2]), entries)


def test_speculation_gives_the_logprobs_of_plain_decoding(model):
    prompt = tokens(6) * 4
    for options in ({}, {"temperature": 0.8, "seed": 3, "top_p": 0.9}):
        plain, *others = (
            model.generate(prompt, max_tokens=70, top_logprobs=3, draft_tokens=drafts, **options)
            for drafts in (0, 1, 4, 7, "auto")
        )
        assert all(other.logprobs == plain.logprobs for other in others)
