"""Training for a saved graph, and for targets with experts or recurrent layers."""

from contextlib import closing

import pytest
import torch
from decoders import Decoder, export
from drafter_kit import draft_logits, observed
from kit import block, rounds_of, tiny, tokens
from prequantized import NIBBLES, random_matrix, with_weights
from test_assistant import gemma
from test_mtp import TARGETS
from tiers import beyond_ci
from training_kit import drafts_of, teacher_of, trained, weights_in

from specc import SpeccError
from specc.ir.codes import stored_dtype
from specc.ir.lazy import read
from specc.training.writers import TransformersWriter


class Capped(Decoder):
    def forward(self, ids):
        return 3 * torch.tanh(super().forward(ids) / 3)


@pytest.mark.slow
@torch.no_grad()
def test_a_saved_graph_gives_its_states_and_logits(tmp_path):
    module, texts, seen = Capped(), torch.tensor([tokens(70), tokens(70, 1)]), []
    with closing(teacher_of(export(module, tmp_path / "model.pt"))) as teacher:
        taps, finals = teacher.read(texts, [1])
        with pytest.raises(SpeccError, match="use --writer specc"):
            TransformersWriter(teacher, 70)
    module.norms[1].register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    logits, ids = module(texts)[0, :-1], torch.tensor([3, 50])
    assert (teacher.layers, teacher.context) == (2, 70)
    torch.testing.assert_close(taps[:, :-1], seen[0][:, :-1], atol=1e-3, rtol=0)
    torch.testing.assert_close(teacher.logits(finals[0, :-1], None, ids), logits[:, ids], atol=1e-3, rtol=0)
    assert teacher.picks(finals[0, :-1]).equal(logits.argmax(-1))


@pytest.mark.slow
def test_a_quantized_target_teaches_what_its_values_do_and_keeps_its_codes(tmp_path):
    target = with_weights(tiny(hidden_size=64), lambda _, values: random_matrix(NIBBLES, *values.shape))
    widened = tiny(hidden_size=64)
    widened.load_state_dict({name: read(each) for name, each in target.state_dict().items()})
    for model, name in ((target, "codes"), (widened, "values")):
        trained(model, tmp_path / name, kind="dflash")
    found, expected = (weights_in(tmp_path / name) for name in ("codes", "values"))
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0.01, check_dtype=False)
    assert stored_dtype(target.lm_head.weight.detach()) == NIBBLES.name


@pytest.mark.slow
@beyond_ci
@pytest.mark.parametrize("kind", ["model.pt", "gemma", "deepseek", "qwen hybrid with experts"])
def test_the_artifact_drafts_what_training_does(kind, tmp_path, no_probe):
    if kind == "model.pt":
        target = export(Decoder(), tmp_path / kind)
    else:
        target = gemma() if kind == "gemma" else tiny(TARGETS[kind][0], **TARGETS[kind][1])
    trained(target, tmp_path / "drafter", kind="dflash", writer="specc", steps=4)
    with observed(target, tmp_path / "drafter", tmp_path / "out", backend="torch") as model:
        text = tokens(20) + model.generate(tokens(20), max_tokens=2).token_ids
        rounds_of(model).run([block(text, 0, 20, [0], scored=1, draft_steps=3)])
        with closing(teacher_of(target)) as teacher:
            expected = drafts_of(tmp_path / "drafter", teacher, [text], [[20]]).logits[0, 0]
        torch.testing.assert_close(torch.from_numpy(draft_logits(model, 3)[0]), expected, atol=1e-3, rtol=0)
