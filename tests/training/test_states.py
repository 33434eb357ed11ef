"""The states that the engine keeps as it writes, and the folder that holds them."""

from contextlib import closing

import numpy as np
import pytest
import torch
from kit import tiny, tokens
from tiers import in_tiers
from training_kit import teacher_of

from specc.training.batches import Readings
from specc.training.corpus import Sample
from specc.training.engine_writer import EngineWriter
from specc.training.states import StateStore
from specc.training.writers import WritingJob


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("family", in_tiers(["Llama", "GPT2"]))
def test_the_engine_keeps_what_a_pass_of_the_target_gives(family, tmp_path):
    teacher = teacher_of(tiny(family))
    store = StateStore(tmp_path, "target", [0, 1], 1e9)
    # More rows and more prompts than a round holds, so that prompts are read in chunks, among answers.
    jobs = [
        WritingJob(tokens(length, length), 2 + length % 7, length % 2, True) for length in range(1, 120, 6)
    ]
    jobs += [WritingJob([1, 2], 5, 0.0), WritingJob([3, 4], 6, 0.0, True)]
    with closing(EngineWriter(teacher, 160, store)) as writer:
        samples = [
            Sample.of(job.prompt, ids, False) for job, ids in zip(jobs, writer.write(jobs, 0), strict=True)
        ]
    assert [store.get(each.tokens, each.start) is not None for each in samples] == [x.is_answer for x in jobs]
    for sample in samples[:-2] + samples[-1:]:
        kept, read = store.get(sample.tokens, sample.start), Readings(teacher, [0, 1], 0).of([sample])
        torch.testing.assert_close(kept.taps[:-1], read.taps[0, :-1], atol=1e-3, rtol=0)
        torch.testing.assert_close(kept.finals, read.finals, atol=1e-3, rtol=0)
        assert kept.picks.equal(read.picks) and kept.taps.shape == read.taps[0].shape


def test_the_folder_keeps_to_its_size_and_changes_no_reading(target, tmp_path):
    teacher, batch = teacher_of(target), [Sample.of(tokens(6 + i, i), tokens(10), False) for i in range(6)]

    def read(budget, taps=(0, 1), name="target"):
        return vars(Readings(teacher, taps, 0, StateStore(tmp_path, name, taps, budget)).of(batch))

    expected = read(0)
    assert bytes_in(tmp_path) == 0
    for budget in (40_000, 40_000, 20_000):
        torch.testing.assert_close(read(budget), expected, atol=0, rtol=0)
        assert budget - 12_000 < bytes_in(tmp_path) <= budget
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    torch.testing.assert_close(read(1e6), expected, atol=0, rtol=0)
    assert read(1e6, taps=(1,))["taps"].equal(expected["taps"][..., 48:])
    assert len(list(tmp_path.iterdir())) == len(batch)
    assert StateStore(tmp_path, "another", (1,), 1e6).get(np.array(batch[0].tokens), batch[0].start) is None


def test_a_folder_that_cannot_be_written_costs_only_time(target, tmp_path):
    (blocked := tmp_path / "states").write_text("a file")
    teacher, batch = teacher_of(target), [Sample.of(tokens(6), tokens(10), False)]
    found = Readings(teacher, [1], 0, StateStore(blocked, "target", [1], 1e6)).of(batch)
    assert found.finals.equal(Readings(teacher, [1], 0).of(batch).finals)
