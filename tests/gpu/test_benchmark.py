import importlib
import re
from pathlib import Path

import pytest

from specc.ir.limits import BatchLimits


@pytest.mark.slow
def test_the_gpu_benchmark_runs_at_a_tiny_size(emulator, monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    benchmark, programs = map(importlib.import_module, ("gpu", "gpu_programs"))
    target = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    target |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    drafter = {"dflash_config": {"mask_token_id": 0, "target_layer_ids": [0]}}
    sizes = programs.Sizes(target, drafter, BatchLimits(2, 64), cached=2, block=2)
    monkeypatch.setattr(benchmark, "RECIPES", {"bf16": programs.Recipe()})
    programs.compile_all(sizes, benchmark.RECIPES, "sm_90", tmp_path)
    benchmark.one_sequence(sizes, tmp_path, "cpu", repeats=1)
    assert len(re.findall(r"\d \(\d+\.\d+ to \d+\.\d+\)", capsys.readouterr().out)) == 7
