import importlib
import re
from pathlib import Path


def test_the_gpu_benchmark_runs_at_a_tiny_size(emulator, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    benchmark = importlib.import_module("gpu")
    sizes = {
        "vocab_size": 50,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "head_dim": 8,
    }
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    drafter = {"dflash_config": {"mask_token_id": 0, "target_layer_ids": [0]}}
    benchmark.run(sizes, drafter, "tvm", device="cpu", cached=2, repeats=1)
    report = capsys.readouterr().out
    assert report.startswith("Random weights; 5 tokens a DFlash round by force")
    assert len(re.findall(r"\d \(-?\d+\.\d+ to -?\d+\.\d+\)", report)) == 12
