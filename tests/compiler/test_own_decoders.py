"""Models that the compiler has never heard of."""

import decoders
import pytest
import torch
from decoders import POSITIONS, Decoder, export, split_heads
from kit import greedy, tokens
from tiers import in_tiers

import specc


@pytest.mark.parametrize(
    "name", in_tiers(["Decoder", "Sinusoidal", "Windowed", "ComplexRotary", "Stock"], ["Windowed"])
)
@pytest.mark.filterwarnings("error:Casting complex values")
def test_an_archive_generates_what_its_module_does(name, tmp_path):
    module = getattr(decoders, name)()
    with specc.compile(export(module, tmp_path / "model.pt")) as model:
        assert model.artifact.manifest["target"]["layers"] == 2
        for prompt in (tokens(1), tokens(40)):
            assert model.generate(prompt, max_tokens=25).token_ids == greedy(module, prompt, 25)


def test_the_context_of_a_module_is_the_size_of_its_tables():
    module = Decoder(layers=1).train()
    with specc.compile(module, backend="torch") as model:
        assert module.training
        assert model.artifact.manifest["options"]["context"] == POSITIONS
        result = model.generate(tokens(POSITIONS - 5), max_tokens=50, draft_tokens=7)
        assert result.token_ids == greedy(module.eval(), tokens(POSITIONS - 5), 5)
    with pytest.raises(specc.SpeccError, match=f"only {POSITIONS} positions; give a smaller --context"):
        specc.compile(module, context=POSITIONS + 1)


def test_an_archive_takes_its_context_from_its_range_and_end_ids_from_options(tmp_path):
    module = decoders.Sinusoidal(layers=1)
    archive = export(module, tmp_path / "model.pt", torch.export.Dim("length", min=2, max=50))
    expected = greedy(module, [3, 4], 1)
    with specc.compile(archive, end_ids=expected, backend="torch") as model:
        assert model.artifact.manifest["options"]["context"] == 50
        result = model.generate([3, 4])
        assert (result.token_ids, result.finish_reason) == (expected, "stop")


class LastOnly(Decoder):
    """As nanoGPT at inference."""

    def forward(self, ids):
        x = self.embed(ids)
        mixed = self.attend(*map(split_heads, self.qkv[0](x).chunk(3, -1)))
        x = x + mixed.transpose(1, 2).flatten(2)
        return self.head(self.norms[0](x[:, [-1], :])), None


def test_a_model_may_return_the_last_position_alone(tmp_path):
    source, prompt = LastOnly(layers=1), tokens(9)
    path = export(source, tmp_path / "model.pt", torch.export.Dim("length", max=POSITIONS - 1))
    with specc.compile(path, backend="torch") as model:
        assert model.generate(prompt, max_tokens=20).token_ids == greedy(
            lambda ids: source(ids)[0], prompt, 20
        )
