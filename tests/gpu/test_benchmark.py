import importlib
import re
from pathlib import Path

import pytest
from tiers import in_tiers

from specc.ir.limits import BatchLimits

TARGET = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TARGET |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
HYBRID = TARGET | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 16}
# Each section's precisions here, and how many figures with a range it then prints.
SECTIONS = {"one_sequence": (["bf16"], 7), "formats": (["bf16", "Q4_K"], 13), "mtp": (["int4"], 4)}
SECTIONS |= {"batches": (["bf16"], 6), "prefill": (["bf16"], 3)}


@pytest.mark.parametrize("section", in_tiers(SECTIONS, [], ["one_sequence"]))
def test_the_gpu_benchmark_runs_at_a_tiny_size(emulator, monkeypatch, capsys, tmp_path, section):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    benchmark, programs = map(importlib.import_module, ("gpu", "gpu_programs"))
    drafter = {"dflash_config": {"mask_token_id": 0, "target_layer_ids": [0]}}
    sizes = programs.Sizes(TARGET, drafter, BatchLimits(2, 64), cached=2, block=2)
    if section == "mtp":
        sizes = programs.Sizes(HYBRID, None, BatchLimits(2, 64), 2, 3, "qwen3_5_text")
    names, figures = SECTIONS[section]
    programs.compile_all(sizes, recipes := {x: programs.Recipe(x) for x in names}, "sm_90", tmp_path)
    benchmark.SECTIONS[section][0](sizes, recipes, tmp_path, "cpu", repeats=1)
    assert len(re.findall(r"\d \(\d+\.\d+ to \d+\.\d+\)", capsys.readouterr().out)) == figures
