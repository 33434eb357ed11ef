"""Released sizes capture, fuse and plan their memory, with no weights."""

import os
from pathlib import Path

import pytest
from kit import SHARED

from specc.codegen.plan.layout import bytes_of, lay_out
from specc.codegen.plan.memory import plan_memory
from specc.compiler.compilation import SharedWork
from specc.compiler.pipeline import build_program
from specc.compiler.settings import Settings
from specc.drafters.formats.config import Config
from specc.drafters.formats.recognise import reader_for, skeleton
from specc.frontend.sources.config import read_config
from specc.frontend.sources.load import load_source
from specc.frontend.sources.stand_ins import stand_in_model, with_stand_ins

CONFIGS = SHARED / "drafters" / "configs"
pytestmark = pytest.mark.skipif(not CONFIGS.is_dir(), reason="the released configs are not here")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(("size", "parameters"), [("4b", 4.02e9), ("8b", 8.19e9)])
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
