"""The configs of released targets capture, fuse and plan their memory, with no weights."""

import pytest
from kit import SHARED
from tiers import beyond_ci

import specc
from specc.codegen.plan.layout import bytes_of, lay_out
from specc.codegen.plan.memory import plan_memory
from specc.compiler.pipeline import build_program
from specc.compiler.settings import Settings
from specc.drafters.ngram import Ngram
from specc.frontend.sources.architecture import resolve_architecture
from specc.frontend.sources.config import read_config
from specc.frontend.sources.load import load_source
from specc.frontend.sources.stand_ins import stand_in

CONFIGS = sorted((SHARED / "models" / "configs").glob("*"))
REFUSED = {"DeepSeek-V4-Flash": "compressor mixes positions", "Kimi-K3": "transformers .* does not know"}


def planned(folder):
    model = stand_in(*resolve_architecture(read_config(folder), folder.name))
    program = build_program(load_source(model), Ngram(), Settings(weights="bf16", context=2000))
    return model, program


@beyond_ci
@pytest.mark.parametrize("folder", CONFIGS, ids=[each.name for each in CONFIGS])
def test_a_released_config_is_planned(folder):
    if folder.name in REFUSED:
        with pytest.raises(specc.SpeccError, match=REFUSED[folder.name]):
            planned(folder)
        return
    model, program = planned(folder)
    text_model = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    weights = sum(bytes_of(each.type) for each in program.weights().values())
    assert weights == pytest.approx(2 * sum(each.numel() for each in text_model), rel=0.03)
    assert plan_memory(program.entries["round"], lay_out(program)).end < 0.08 * weights
