"""What `train` writes: accepted once compiled, as its validation says, and readable by `speculators`."""

import sys
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from kit import tiny
from training_kit import drafts_of, prompt_file, samples_in, teacher_of, trained

import specc
from specc.training.ranks import Ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:only .* of first drafts")]


@pytest.fixture(scope="module")
def saved_target(tmp_path_factory):
    """Its picks repeat enough for a drafter to be partly right on prompts that it never saw."""
    folder = tmp_path_factory.mktemp("target")
    tiny(num_hidden_layers=3, initializer_range=0.06).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["dspark", "eagle3", "dflash", "peagle"])
def run(request, saved_target, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    options = {
        "kind": request.param,
        "steps": 150,
        "temperature": 0,
        "window": 8,
        "vocabulary": 90,
        "batch": 128,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Ranks, "has_bfloat16", False)  # so that no close pick flips between the two sides
        prompts = [prompt_file(folder / "prompts.jsonl", 15)]
        summary = trained(saved_target, folder / "drafter", prompts=prompts, **options)
    return folder / "drafter", summary


def decoded(model, samples):
    """Past the end of each sample too, so that its last rounds draft in full."""
    prompts = [each.tokens[: each.start].tolist() for each in samples]
    for sample, result in zip(samples, model.generate(prompts, max_tokens=24, draft_tokens=3), strict=True):
        assert result.token_ids[:20] == sample.tokens[sample.start :].tolist()
        left = sample.anchors
        for each in result.stats.rounds:
            if left > 0:
                yield min(3, left), min(each.accepted, left)
            left -= each.accepted + 1


def test_it_overfits_and_is_accepted_as_validation_says(run, saved_target):
    folder, summary = run
    with specc.compile(saved_target, draft=folder, backend="torch") as model:
        seen, unseen = (np.array(list(decoded(model, samples_in(folder, each)))).T for each in (False, True))
    assert seen[1].sum() > 0.8 * seen[0].sum()
    report, (judged, accepted) = summary["history"][-1], unseen
    assert report["rounds"] == len(judged)
    assert report["acceptance"] == [(accepted > k).sum() / (judged > k).sum() for k in range(3)]
    assert report["acceptance"][2] < report["acceptance"][0] < 1


@torch.no_grad()
def test_speculators_loads_it_and_gives_the_same_logits(run, saved_target, monkeypatch):
    monkeypatch.setitem(sys.modules, "speculators.train.data", MagicMock())  # it needs what is not installed
    speculators = pytest.importorskip("speculators")
    folder, summary = run
    monkeypatch.chdir(saved_target.parent)  # the config names its target, but holds no path
    config = speculators.SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    theirs = speculators.SpeculatorModel.from_pretrained(str(folder), config=config).eval()

    teacher, kind = teacher_of(saved_target), summary["options"]["kind"]
    anchor = 6 if kind == "eagle3" else 13  # their unrolling does not move the window, as serving does
    text = samples_in(folder, True)[0].tokens.tolist()
    ids, logits = torch.tensor([text]), []
    taps, finals = teacher.read(ids, theirs.target_layer_ids)
    inputs = {"hidden_states": taps, "input_ids": ids, "verifier_last_hidden_states": finals}
    inputs |= {"document_ids": ids * 0, "loss_mask": torch.ones_like(ids)}

    def scored(*given, **named):
        logits.append((given or [named["logits"]])[0][0])
        return torch.tensor(0.0), {}

    monkeypatch.setattr(f"speculators.models.{kind}.core.compute_metrics", scored)
    if kind in ("dflash", "dspark"):
        chosen = torch.tensor([anchor]), torch.tensor([True])
        monkeypatch.setattr("speculators.models.dflash.core.select_anchors", lambda *_: chosen)
        theirs(**inputs, max_anchors=1)
        found = logits[0][-3:]
    elif kind == "eagle3":
        theirs(**inputs | {"input_ids": ids.roll(-1)}, ttt_steps=3)
        found = torch.stack([each[anchor - 1] for each in logits])
    else:
        rows = (
            torch.tensor([*range(len(text)), anchor - 1, anchor - 1]),
            torch.tensor([0] * len(text) + [1, 2]),
        )
        monkeypatch.setattr("speculators.models.peagle.core.generate_cod_sample_indices", lambda **_: rows)
        theirs(**inputs | {"input_ids": ids.roll(-1)})
        found = logits[0][[anchor - 1, -2, -1]]
    torch.testing.assert_close(
        found, drafts_of(folder, teacher, [text], [[anchor]]).logits[0, 0], atol=2e-4, rtol=0
    )
