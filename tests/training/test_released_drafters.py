"""Training's pass, and `--init`, against the outputs of each format's own code."""

import functools

import numpy as np
import pytest
import torch
from drafter_kit import NAMES, expected_of
from kit import FIXTURES, needs_fixtures, tiny
from tiers import in_tiers
from training_kit import drafts_of, teacher_of, trained

from specc import SpeccError
from specc.drafters.reading import read_released

pytestmark = needs_fixtures
# The speculators format cannot say their own tables, or their moving window and soft cap.
INEXACT = {"dspark_deepspec_gated", "dspark_deepspec_rnn", "dflash_zlab_sliding"}
ONE_OF_EACH_KIND = {"dflash_zlab", "dspark_deepspec", "eagle3_original", "peagle_amazon"}
cached_teacher = functools.cache(teacher_of)


def assert_drafts_as_upstream(folder, name):
    """Each round is a text of one batch, whose expected anchor has others before and after it."""
    expected, target = expected_of(name)
    text, anchors = expected["tokens"].tolist(), expected["anchor_position"].tolist()
    texts = [
        text[: n + 1] + drafts for n, drafts in zip(anchors, expected["draft_tokens"].tolist(), strict=True)
    ]
    texts = [each + [0] * (len(texts[-1]) - len(each)) for each in texts]
    drafts = drafts_of(folder, cached_teacher(target), texts, [[n - 2, n, n + 1] for n in anchors])
    logits, count = drafts.logits[:, 1], expected["draft_tokens"].shape[1]
    if name == "dflash_zlab_sliding":
        logits = read_released(folder)._rescale(None, logits)
    count = min(count, logits.shape[1])
    np.testing.assert_allclose(logits[:, :count], expected["draft_logits"][:, :count], atol=2e-4)
    if "confidence_logits" in expected and folder.parent == FIXTURES:
        np.testing.assert_allclose(drafts.confidences[:, 1].logit(), expected["confidence_logits"], atol=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_many_anchors_in_a_pass_give_upstream_s_logits(name):
    assert_drafts_as_upstream(FIXTURES / name, name)


@pytest.mark.parametrize(
    "name",
    [
        each if each in ONE_OF_EACH_KIND else pytest.param(each, marks=pytest.mark.slow)
        for each in sorted(set(NAMES) - INEXACT)
    ],
)
def test_init_starts_from_the_released_drafter(name, tmp_path):
    trained(expected_of(name)[1], tmp_path, init=str(FIXTURES / name), steps=1, learning_rate=1e-9, invent=3)
    assert_drafts_as_upstream(tmp_path, name)


@pytest.mark.parametrize("name", in_tiers([*sorted(INEXACT), "eagle3_original", "peagle_amazon"]))
@pytest.mark.slow
def test_init_adapts_to_a_fine_tune(name, tmp_path):
    fine_tune = teacher_of(expected_of(name)[1]).model
    torch.manual_seed(0)
    for parameter in fine_tune.parameters():
        parameter.data += 0.1 * parameter.std() * torch.randn_like(parameter)
    options = {"steps": 40, "learning_rate": 5e-3, "invent": 5, "batch": 128, "answer_tokens": 12}
    first, *_, last = trained(fine_tune, tmp_path, init=str(FIXTURES / name), **options)["history"]
    assert last["loss"] < 0.8 * first["loss"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": str(FIXTURES / "dflash_zlab"), "kind": "eagle3"}, "is dflash, not eagle3"),
        ({"init": str(FIXTURES / "dflash_zlab")}, "is for a target whose width"),
        ({"init": str(FIXTURES / "target_llama")}, "is not a drafter"),
    ],
)
def test_an_init_that_does_not_fit_is_refused(options, message, tmp_path):
    with pytest.raises(SpeccError, match=message):
        trained(tiny(), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
