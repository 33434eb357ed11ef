"""The answers that the target writes, the prompts that it invents, and their batches."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import generated, tiny, tokens
from scripted import BOS, EOS, TEMPLATE, VOCABULARY, byte_tokenizer
from training_kit import teacher_of

from specc.frontend.sources.source import Source, TextAssets
from specc.tools.prompts import PromptEntry
from specc.training import objective, validation, writers
from specc.training.batches import Readings, anchors_at, grouped
from specc.training.corpus import Plan, Sample
from specc.training.engine_writer import EngineWriter
from specc.training.invention import invent
from specc.training.options import TrainingOptions
from specc.training.text import Text
from specc.training.writers import TransformersWriter, WritingJob

seeded = settings(derandomize=True, deadline=None, max_examples=50)
lengths = st.lists(st.tuples(st.integers(1, 300), st.integers(2, 40)), min_size=1, max_size=12)


def chat_text(template=TEMPLATE):
    assets = TextAssets(byte_tokenizer().to_str(), template, {"bos_token": "<s>"}, EOS)
    return Text(Source("tiny", None, 128, (EOS,), assets), VOCABULARY, {})


class Echo:
    """Writes its job's temperature."""

    def write(self, jobs, seed):
        self.jobs = getattr(self, "jobs", []) + list(jobs)
        return [list(f" at {job.temperature} Celsius. Cut".encode())[: job.max_tokens] for job in jobs]


@pytest.mark.parametrize(
    ("writer", "family"),
    [("specc", "Llama"), *(("transformers", each) for each in ("Llama", "GPT2", "Mistral"))],
)
def test_writers_continue_prompts_of_any_lengths_as_the_model_does(writer, family, monkeypatch):
    monkeypatch.setattr(writers, "_PREFILL_TOKENS", 20)
    model = tiny(family, num_hidden_layers=1, **({"sliding_window": 5} if family == "Mistral" else {}))
    jobs = [WritingJob(tokens(length, length), 40 - length, 0.0) for length in (9, 1, 2, 12, 7, 8, 30, 10)]
    expected = [generated(model, job.prompt, job.max_tokens) for job in jobs]
    teacher, end = teacher_of(model), expected[0][3]
    teacher.source = replace(teacher.source, end_ids=(end,))
    with closing(
        EngineWriter(teacher, 64) if writer == "specc" else TransformersWriter(teacher, 64)
    ) as opened:
        assert opened.write(jobs, 0) == [
            each[: each.index(end) + 1] if end in each else each for each in expected
        ]
        sampled = [WritingJob([5, 6], 1, 1.5)] * 2000
        counts = np.bincount(np.ravel(written := opened.write(sampled, 1)), minlength=teacher.vocabulary)
        assert opened.write(sampled, 1) == written
    chances = (model(torch.tensor([[5, 6]])).logits[0, -1] / 1.5).softmax(0).detach().numpy()
    assert np.abs(counts / 2000 - chances).max() < 0.02


@pytest.mark.parametrize(
    ("family", "config"),
    [("Gemma2", {"final_logit_softcapping": 2.0, "head_dim": 8}), ("Granite", {"logits_scaling": 4.0})],
)
def test_the_teacher_s_logits_are_the_model_s(family, config):
    model, ids = tiny(family, **config), torch.tensor([tokens(6)])
    teacher = teacher_of(model)
    logits = teacher.logits(teacher.read(ids, [0])[1], teacher.head, torch.arange(teacher.vocabulary))
    torch.testing.assert_close(logits, model(ids).logits)


def test_stacked_experts_are_read_once_and_keep_the_fingerprint(tmp_path):
    (model := tiny("Mixtral", num_local_experts=3)).save_pretrained(tmp_path)
    teacher = teacher_of(tmp_path)
    assert {type(each) for each in teacher.model.parameters()} == {torch.nn.Parameter}
    assert teacher.fingerprint() == teacher_of(model).fingerprint()


def test_invented_prompts_are_varied_chats_of_the_target_s_own_text():
    writer = Echo()
    prompts = [bytes(each[1:]).decode() for each in invent(200, chat_text(), writer, 100, 0)]
    assert all(each.startswith("u:") and each.endswith(";a:") and "Celsius." in each for each in prompts)
    assert len(set(prompts)) > 100 and not any("Cut" in each for each in prompts)
    assert {job.prompt[1:3] == list(b"u:") for job in writer.jobs} == {True, False}
    assert all(len(job.prompt) + job.max_tokens <= 100 for job in writer.jobs)
    assert all(
        each[0] == BOS and each[1:3] != list(b"u:") for each in invent(9, chat_text(None), Echo(), 100, 0)
    )


@pytest.mark.parametrize("regenerate", [False, True])
def test_given_answers_are_kept_but_held_out_ones_are_the_target_s_greedy_ones(regenerate):
    entries = [PromptEntry(f"p{i}", "", "", "given") for i in range(10)] + [PromptEntry("x" * 99, "", "")]
    plan = Plan(entries, chat_text(), 64, TrainingOptions("dspark", regenerate=regenerate))
    samples = plan.samples(0, len(plan), Echo())
    answers = [bytes(each.tokens[each.start :][:7].clip(max=255).tolist()) for each in samples]
    rest = [b" at 0.0", b" at 0.7"] * 4 if regenerate else [b"given\xff"] * 8
    assert (answers, plan.too_long) == ([b" at 0.0"] * 2 + rest, 1)
    assert [each.is_held_out for each in samples] == [True] * 2 + [False] * 8


@seeded
@given(lengths, st.integers(1, 50), st.integers(1, 200))
def test_every_sample_is_in_one_batch_and_each_draft_finds_its_row(sizes, most, total):
    samples = [Sample.of([0] * prompt, [0] * answer, False) for prompt, answer in sizes]
    batches = grouped(samples, most, total)
    assert sorted(id(each) for batch in batches for each in batch) == sorted(map(id, samples))
    for batch in batches:
        chosen = [range(each.anchors)[::-1][:most] for each in batch]
        assert len(batch) == 1 or len(batch) * max(map(len, chosen)) <= total
        anchors = anchors_at(batch, chosen, 3, torch.device("cpu"))
        rows = [(i, each.start + k) for i, each in enumerate(batch) for k in range(each.anchors)]
        for i, a, k in np.ndindex(anchors.rows.shape):
            position = int(anchors.positions[i, a]) + k
            assert anchors.is_judged[i, a, k] == (position + 1 < len(batch[i].tokens))
            assert not anchors.is_judged[i, a, k] or rows[anchors.rows[i, a, k]] == (i, position)


def test_the_cache_of_states_keeps_to_its_size(target):
    batches = [[Sample.of(tokens(10, seed), tokens(10), False)] for seed in range(5)]
    readings = Readings(teacher_of(target), [0, 1], budget_bytes=25_000)
    first = [readings.of(batch) for batch in batches]
    assert 9_000 < sum(each.nbytes for each in vars(first[0]).values()) < 10_000
    assert [readings.of(batch) is each for batch, each in zip(batches, first, strict=True)] == [True] * 2 + [
        False
    ] * 3


@pytest.mark.parametrize("loss", ["kl", "ce", "mixed", "tv"])
def test_each_loss_is_least_at_its_label(loss):
    logits = torch.tensor([[0.0, 1.0, 2.0]])
    wanted = objective.labels(logits, loss)
    assert float(wanted[0, 2]) == pytest.approx({"ce": 1, "mixed": 0.8326}.get(loss, 0.6652), abs=1e-4)
    guesses = torch.cat([wanted + 1e-9, torch.rand(50, 3, generator=torch.Generator().manual_seed(0))])
    assert objective.distances(guesses.log().log_softmax(-1), wanted, loss).argmin() == 0


def test_calibration_undoes_overconfidence():
    chooser = np.random.default_rng(0)
    logits = torch.tensor(chooser.normal(size=4000))
    outcomes, stated = chooser.random(4000) < logits.sigmoid().numpy(), (2 * logits + 1).sigmoid().tolist()
    fit = validation.calibrate(
        [validation.ValidationRound(1, int(x), 1, [c]) for x, c in zip(outcomes, stated, strict=True)]
    )
    assert (fit.gain, fit.shift) == pytest.approx((0.5, -0.5), abs=0.08)
    assert fit.error_after < 0.025 and fit.error_before > 0.1
