import pytest
import torch
from kit import tiny
from training_kit import prompt_file, samples_in, trained

import specc
from specc.training.options import KINDS

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU"),
    pytest.mark.filterwarnings("ignore:only .* of first drafts"),
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_drafter_trained_on_a_gpu_is_accepted_there(kind, tmp_path):
    target, output = tiny(num_hidden_layers=3, initializer_range=0.06), tmp_path / "drafter"
    options = {"kind": kind, "steps": 150, "temperature": 0, "batch": 128, "device": "cuda"}
    options |= {"writer": "specc" if kind == "dspark" else "transformers"}
    trained(target, output, prompts=[prompt_file(tmp_path / "prompts.jsonl", 15)], **options)
    prompts = [each.tokens[: each.start].tolist() for each in samples_in(output, False)]
    with specc.compile(target, draft=output, device="cuda") as model:
        results = model.generate(prompts, max_tokens=20, draft_tokens=3)
    assert sum(len(each.stats.rounds) for each in results) < 7 * len(prompts)
