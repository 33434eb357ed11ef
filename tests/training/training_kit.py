"""Short runs on tiny targets."""

import json

import torch
from kit import tokens
from safetensors.torch import load_file

from specc.drafters.reading import read_released
from specc.frontend.sources.load import load_source
from specc.training.corpus import Sample
from specc.training.drafting import Texts, draft
from specc.training.options import TrainingOptions
from specc.training.ranks import Ranks
from specc.training.run import teacher_for, train

QUICK = {"writer": "transformers", "answer_tokens": 20, "batch": 64, "block": 3, "device": "cpu"}


def trained(target, output, reporter=None, **options):
    defaults = QUICK | ({"block": None} if "init" in options else {"kind": "dspark"})
    defaults |= {"steps": 2} | ({} if "prompts" in options else {"invent": 10})
    return train(target, output, TrainingOptions(**defaults | options), reporter)


def prompt_file(path, count):
    path.write_text("".join(json.dumps({"ids": tokens(4 + i % 3, seed=i)}) + "\n" for i in range(count)))
    return path


def samples_in(folder, held_out):
    lines = (line for path in sorted(folder.glob("run/corpus/*")) for line in path.read_text().splitlines())
    return [each for each in (Sample.of(**json.loads(x)) for x in lines) if each.is_held_out == held_out]


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def assert_same_weights(first, second):
    torch.testing.assert_close(weights_in(first), weights_in(second), rtol=0, atol=0)


def teacher_of(target):
    return teacher_for(load_source(target), Ranks(torch.device("cpu")))


@torch.no_grad()
def drafts_of(folder, teacher, texts, anchors):
    """Training's pass, in float32, with the drafter that is stored there."""
    drafter, texts = read_released(folder), torch.tensor(texts)
    taps = drafter.choose_taps(teacher.layers)
    states = teacher.read(texts, taps)[0].chunk(len(taps), -1)
    return draft(drafter, Texts(texts, states, torch.tensor(anchors), teacher.embedding, teacher.head))
