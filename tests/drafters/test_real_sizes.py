"""Released sizes capture, fuse and plan their memory, with no weights."""

import os
from pathlib import Path

import pytest
from kit import SHARED
from tiers import beyond_ci

from specc.codegen.plan.layout import bytes_of, lay_out
from specc.codegen.plan.memory import plan_memory
from specc.compiler.compilation import SharedWork
from specc.compiler.pipeline import build_program
from specc.compiler.settings import Settings
from specc.drafters.formats.config import Config
from specc.drafters.formats.recognise import reader_for, skeleton
from specc.drafters.reading import stand_in_drafter
from specc.frontend.sources.architecture import resolve_architecture
from specc.frontend.sources.config import read_config
from specc.frontend.sources.load import load_source
from specc.frontend.sources.stand_ins import stand_in, stand_in_model, with_stand_ins

CONFIGS = SHARED / "drafters" / "configs"
pytestmark = pytest.mark.skipif(not CONFIGS.is_dir(), reason="the released configs are not here")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    ("size", "parameters"), [pytest.param("4b", 4.02e9, marks=beyond_ci), ("8b", 8.19e9)]
)
@pytest.mark.slow
def test_qwen3_with_each_drafter(size, parameters):
    before = resident_bytes()
    source = load_source(stand_in_model(CONFIGS / f"qwen3_{size}"))
    shared = SharedWork()
    for algorithm, layers in (("dflash", 5), ("dspark", 5), ("eagle3", 1)):
        config = Config(algorithm, read_config(CONFIGS / f"{algorithm}_qwen3_{size}"))
        drafter = with_stand_ins(skeleton(reader_for(config), config, stored=()))
        drafts = drafter.draft_counts()[0]
        settings = Settings(weights="bf16", draft_weights="bf16", context=2048, max_draft_tokens=drafts)
        program = build_program(source, drafter, settings, shared)
        layout = lay_out(program)
        own = sum(each.numel() for each in drafter.parameters())
        weights = sum(bytes_of(each.type) for each in program.weights().values())
        assert (drafter.kind, program.schedules["round"]) == (algorithm, ["round"])
        assert weights == pytest.approx(2 * (parameters + own), rel=0.012)
        assert layout.page_bytes == 32 * ((36 + layers) * 2 * 8 * 128 * 2 + 4)
        assert plan_memory(program.entries["round"], layout).end < 0.08 * weights
    assert resident_bytes() - before < 0.25 * 2 * parameters


@beyond_ci
@pytest.mark.parametrize(("name", "layers"), [("Qwen3.8-27B", 4), ("GLM-5.3", 7)])
def test_a_released_target_with_its_mtp_head(name, layers):
    """Of fewer layers, since only the head is in question."""
    config = read_config(SHARED / "models" / "configs" / name)
    config.pop("quantization_config", None)
    model_class, parsed = resolve_architecture(config, name)
    values = parsed.to_dict()
    shorter = {key: value[:layers] for key, value in values.items() if key.endswith("_types") and value}
    model = stand_in(model_class, type(parsed).from_dict(values | shorter | {"num_hidden_layers": layers}))
    head = stand_in_drafter("mtp", source := load_source(model))
    program = build_program(source, head, Settings(weights="bf16", context=2000, max_draft_tokens=2))
    own = [
        each for key, each in program.weights().items() if key.startswith("draft_") and each.dtype == "int4"
    ]
    expected = sum(each.numel() for each in head.tensors()) + model.lm_head.weight.numel()
    assert sum(each.type.capacity * each.type.width for each in own) == pytest.approx(expected, rel=0.02)
    assert "drafter.cache0" in program.state()
