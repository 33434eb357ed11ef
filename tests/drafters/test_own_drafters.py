"""The protocol as a user meets it, and what the probe makes of a drafter's faults."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from decoders import Decoder
from kit import VOCABULARY, tokens

import specc
from specc.compiler.probe import probe
from specc.drafters import Drafter
from specc.runtime.result import Round

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_drafter.py"


class Counting(Decoder):
    """The token after `t` is `t + 1`, whatever came before."""

    def __init__(self):
        super().__init__(layers=1)
        self.table = torch.nn.Embedding.from_pretrained(8 * torch.eye(VOCABULARY).roll(1, 1))

    def forward(self, ids):
        return self.table(ids) + 1e-3 * super().forward(ids)


class Slots(Drafter):
    """Slot `s` was trained to give the anchor plus `s + lead`. Its columns are in reverse order."""

    def __init__(self, lead, slot_layout):
        super().__init__()
        self.slot_layout = slot_layout
        self.tables = [8 * torch.eye(VOCABULARY).roll(slot + lead, 1).flip(1) for slot in range(8)]

    def propose(self, stage, drafts):
        anchors = stage.step()
        slots = stage.run(
            lambda _, ids: [table[ids] for table in self.tables], anchors, stage.tokens(anchors)
        )
        for step in range(drafts):
            rows, logits = stage.step(), slots[step + (self.slot_layout == "fill-in")]
            stage.draft(rows, stage.at(logits, anchors, rows, -step), ids=torch.arange(VOCABULARY).flip(0))


@pytest.mark.parametrize(
    ("lead", "wrong", "right"), [(1, "fill-in", "next-token"), (0, "next-token", "fill-in")]
)
def test_the_probe_finds_a_wrong_slot_layout_and_its_override_mends_it(lead, wrong, right, recwarn):
    drafter, options = Slots(lead, wrong), {"backend": "torch", "max_draft_tokens": 3}
    with pytest.warns(
        RuntimeWarning, match=rf"only 0%.*likely cause is the slot layout \(--slot-layout {right}\)"
    ):
        specc.compile(Counting(), draft=drafter, **options)
    report = specc.compile(Counting(), draft=drafter, slot_layout=right, **options).artifact.manifest["probe"]
    assert (report["acceptance"], report["warning"], drafter.slot_layout) == ([1, 1, 1], None, wrong)


def test_noise_goes_by_the_target_s_ids_not_the_drafter_s_columns():
    with specc.compile(Counting(), draft=Slots(1, "next-token"), max_draft_tokens=1) as model:
        result = model.generate(tokens(3), max_tokens=61, temperature=4, seed=0, draft_tokens=1)
    assert len(set(result.token_ids)) > 30 and result.stats.tokens_per_round > 1.9


def stub(is_accepted, has_chat_template=True):
    def generate(prompts, max_tokens, draft_tokens, **options):
        each = Round(drafted=[1], accepted=1) if is_accepted(options) else Round(drafted=[2], accepted=0)
        return [SimpleNamespace(token_ids=[1] * 20, stats=SimpleNamespace(rounds=[each] * 9))]

    metadata = SimpleNamespace(
        target=SimpleNamespace(name="owner/Model-8B"),
        drafter=SimpleNamespace(kind="eagle3", taps=(2, 9), slot_layout=None),
        options=SimpleNamespace(max_draft_tokens=1),
    )
    text = {
        "has_tokenizer": True,
        "has_chat_template": has_chat_template,
        "encode": lambda _, **options: options,
    }
    return SimpleNamespace(artifact=SimpleNamespace(metadata=metadata), generate=generate, **text)


@pytest.mark.parametrize(
    ("model", "trained_for", "cause"),
    [
        (
            stub(lambda options: "chat_template_kwargs" in options),
            None,
            "the chat template (run with --chat-templ",
        ),
        (stub(lambda options: "raw" in options), None, "the chat template (run with --raw, which gets 100%)"),
        (stub(lambda _: False), "owner/Model-4B", "the wrong target (compile owner/Model-4B"),
        (stub(lambda _: False, False), "elsewhere/model-8b", "the tap ids (--taps 1,8 or 3,10)"),
    ],
)
def test_the_probe_puts_first_the_cause_that_has_evidence(model, trained_for, cause):
    assert f"likely cause is {cause}" in probe(model, trained_for).warning


@pytest.mark.parametrize(
    ("propose", "cause"),
    [
        (lambda stage: None, "proposed 0 tokens, not 2"),
        (
            lambda stage: [stage.draft_tokens(rows := stage.unread(), *stage.match_history(rows))],
            r"call step\(\)",
        ),
        (
            lambda stage: stage.draft_tokens(stage.step(), *stage.match_history(stage.unread())),
            r"with at\(\)",
        ),
    ],
)
def test_a_drafter_that_breaks_the_protocol_is_told_how(propose, cause):
    drafter = Drafter()
    drafter.propose = lambda stage, drafts: propose(stage)
    with pytest.raises(specc.SpeccError, match=cause):
        specc.compile(Decoder(layers=1), draft=drafter, max_draft_tokens=2)


@pytest.mark.slow
def test_the_example_is_short_and_runs(target, tmp_path):
    target.save_pretrained(tmp_path)
    done = subprocess.run([sys.executable, EXAMPLE, tmp_path], capture_output=True, text=True, check=True)
    plain, speculative = map(json.loads, done.stdout.splitlines())
    assert plain == speculative and len(plain) == 16
    assert len(EXAMPLE.read_text().splitlines()) < 60


@pytest.mark.filterwarnings("ignore:only .* of first drafts")
def test_confidences_that_are_not_probabilities_cost_only_speed():
    class Wild(Drafter):
        def propose(self, stage, drafts):
            for _ in range(drafts):
                rows = stage.step()
                token, confidence = stage.match_history(rows)
                stage.draft_tokens(
                    rows, token, stage.run(lambda _, x: (x - 0.1).log().cos() * 3, rows, confidence)
                )

    with specc.compile(Decoder(layers=1), draft=Wild(), max_draft_tokens=3) as model:
        plain, paced = (model.generate([1, 1, 1], max_tokens=60, draft_tokens=n) for n in (0, "auto"))
    assert paced.token_ids == plain.token_ids
