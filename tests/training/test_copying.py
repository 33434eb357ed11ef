"""A P-EAGLE that starts out copying, the softmax over some columns, and the drafter that ships."""

import json
from pathlib import Path

import pytest
import torch
from kit import tiny, tokens
from training_kit import drafts_of, teacher_of, trained, weights_in

from specc import SpeccError
from specc.drafters.reading import read_released
from specc.training import columns, objective

VOCABULARY = 9000  # enough for the softmax to be sampled
SHIPPED = Path(__file__).parents[2] / "examples" / "smollm2-135m-peagle"


@pytest.fixture(scope="module")
def wide_target():
    model = tiny(hidden_size=512, num_hidden_layers=1, vocab_size=VOCABULARY, tie_word_embeddings=True)
    with torch.no_grad():
        model.get_input_embeddings().weight += 0.1  # a trained table, too, has a direction that all share
    return model


def run(target, folder, **options):
    prompts = folder.with_suffix(".jsonl")
    records = ({"ids": tokens(8, i, VOCABULARY), "answer": tokens(20, 9 + i, VOCABULARY)} for i in range(6))
    prompts.write_text("".join(json.dumps(each) + "\n" for each in records))
    shape = {"kind": "peagle", "layers": 2, "block": 7, "width": 16, "vocabulary": VOCABULARY}
    trained(target, folder, prompts=[prompts], optimizer="adamw", **shape | options)
    return folder


@pytest.mark.parametrize(("start", "least", "most"), [(None, 0.9, 1), ("random", 0, 0.1)])
def test_every_row_of_a_block_copies_tokens_that_it_never_saw(wide_target, tmp_path, start, least, most):
    folder = run(wide_target, tmp_path / "out", start=start, steps=1, slim=True)
    passage, anchors = tokens(60, 100, VOCABULARY - 1), list(range(100, 140))
    text = torch.tensor(passage + tokens(30, 101, VOCABULARY - 1) + passage)
    drafted = drafts_of(folder, teacher_of(wide_target), [text.tolist()], [anchors]).logits[0].argmax(-1)
    is_right = drafted == text[torch.tensor(anchors)[:, None] + torch.arange(1, 8)]
    shares = is_right.float().mean(0).tolist()
    # The last rows have only three or four known tokens to match.
    assert least <= min(shares[:5]) and least / 3 <= min(shares) and max(shares) <= most, shares
    assert not {"embed_tokens.weight", "lm_head.weight"} & weights_in(folder).keys()


def test_training_leaves_the_hashes_clean(wide_target, tmp_path):
    weights = weights_in(run(wide_target, tmp_path / "out", steps=3))
    for name in ("fc.weight", "layers.0.mlp.down_proj.weight"):
        assert weights[name].any(1).tolist() == [False] * 308 + [True] * 204


@pytest.mark.parametrize("options", [{"kind": "dspark", "layers": 2}, {"kind": "peagle", "layers": 2}])
def test_what_cannot_copy_says_so(target, tmp_path, options):
    with pytest.raises(SpeccError, match="can start out copying; leave --start out"):
        trained(target, tmp_path, start="copying", **options)


@pytest.mark.parametrize("seed", range(3))
def test_sampled_columns_stand_for_the_whole_softmax(seed):
    generator = torch.Generator().manual_seed(seed)
    logits, popularity = torch.randn(2, VOCABULARY, generator=generator)
    ids, needed = 2 * torch.arange(VOCABULARY), torch.tensor([4, 5, 17_000])
    numbers, shifts = columns.sample(popularity, ids, needed, seed)
    assert len(numbers) <= columns.COMMON + columns.DRAWN + 2 and numbers.diff().min() > 0
    exact = numbers[shifts == 0]
    assert {2, 8500, int(popularity.argmax())} <= set(exact.tolist())
    found = objective.log_chances(logits[numbers], shifts)[shifts == 0]
    torch.testing.assert_close(found, logits.log_softmax(0)[exact], atol=0.1, rtol=0)


def test_the_shipped_drafter_is_small_and_whole():
    assert sum(path.stat().st_size for path in SHIPPED.iterdir()) <= 45e6
    drafter = read_released(SHIPPED)
    assert (drafter.kind, drafter.target_name) == ("peagle", "HuggingFaceTB/SmolLM2-135M-Instruct")
